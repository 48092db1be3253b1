"""What runs below a private toy scheduler reaches it, and no other, without the environment."""

import os
import sys

import pytest

from pbsreset.plugin.model import ISOLATION_MARKER
from tests.private.test_runner import machine  # noqa: F401

# ruff: noqa: F811

on_a_real_machine = pytest.mark.skipif(
    os.path.exists(ISOLATION_MARKER), reason="on an isolated host, every scheduler is private"
)


def test_only_the_variables_that_steer_its_clients_are_dropped(machine):
    names = ["TOY_SERVER", "TOY_JOB_ID", "TOY_SERVER_UNDER_TEST"]
    done = machine.private("--", "printenv", *names, **{name: name for name in names})
    assert done.out == "TOY_SERVER_UNDER_TEST\n"


def test_its_commands_find_it_with_only_the_path_unless_another_is_named(machine):
    toystat = machine.site / "toystat"
    toystat.write_text('#!/bin/sh\necho "$TOY_HOME" "$@"\n')
    toystat.chmod(0o755)
    script = 'echo $TOY_HOME; env -i PATH="$PATH" toystat "a  b"; TOY_HOME=/named toystat'
    done = machine.private("--", "sh", "-c", script, PATH=f"{machine.site}:{os.environ['PATH']}")
    home, *seen = done.out.splitlines()
    assert seen == [f"{home} a  b", "/named"]


@pytest.mark.parametrize(
    "losing",
    [
        'env -i PYTHONPATH="$PYTHONPATH" PATH="$PATH"',
        # As sudo does, this also resets the limit that holds the tag.
        'prlimit --locks=unlimited env -i PYTHONPATH="$PYTHONPATH"',
    ],
)
def test_a_reset_finds_it_without_the_environment(machine, losing):
    script = f"touch $TOY_HOME/9.job; {losing} {sys.executable} -m pbsreset --json; exit"
    done = machine.private("--", "sh", "-c", script)
    assert (done.code, done.json["jobs_removed"], machine.state()) == (0, 1, (3, "on"))


@on_a_real_machine
@pytest.mark.parametrize(("naming", "code", "jobs"), [([], 3, 3), (["--server=toyserver"], 0, 0)])
def test_below_it_another_is_reset_only_if_named(machine, naming, code, jobs):
    astray = ["env", f"TOY_HOME={machine.home}", sys.executable, "-m", "pbsreset", *naming]
    done = machine.private("--", *astray)
    assert (done.code, machine.state()[0]) == (code, jobs), done


@on_a_real_machine
def test_what_outlives_it_does_not_reset_the_machines(machine):
    path = machine.private("--", "printenv", "PATH").out.strip()
    done = machine.run(environment={"PATH": path})
    assert (done.code, machine.state()) == (3, (3, "on")) and "has ended" in done.err
