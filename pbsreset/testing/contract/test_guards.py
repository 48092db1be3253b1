"""Dry runs, the question on a terminal, refusals, and resets that meet."""

import json
import os
import pty
import re
import select
import subprocess

import pytest

from pbsreset.testing.contract.lab import TIME_FACTOR, wait_until
from pbsreset.testing.contract.witness import LIVE, WIPE, everything

_QUESTION = "[y/N]"


def on_a_terminal(lab, *arguments, answer=None):
    """The exit code, and all that the terminal showed."""
    master, terminal = pty.openpty()
    lab.undo.callback(os.close, master)
    lab.undo.callback(os.close, terminal)
    process = lab.spawn(*lab.command(*arguments), stdin=terminal, stdout=terminal, stderr=terminal)
    lab.undo.callback(process.kill)
    screen = bytearray()

    def ended_or_shows(text):
        ended = process.poll() is not None
        while select.select([master], [], [], 0)[0]:
            screen.extend(os.read(master, 4096))
        return ended or (text and text.encode() in screen)

    if answer is not None:
        wait_until(lambda: ended_or_shows(_QUESTION), "the question")
        os.write(master, answer)
    wait_until(lambda: ended_or_shows(None), "pbsreset to end")
    return process.returncode, screen.decode()


@pytest.mark.parametrize(
    "strategy", [*LIVE, pytest.param("wipe", marks=[*WIPE.marks, pytest.mark.long])]
)
def test_a_dry_run_changes_nothing_and_prints_the_real_steps(lab, strategy):
    lab.start()
    lab.submit(state="held")
    before = everything(lab)

    printed = lab.pbsreset("--strategy", strategy, "--dry-run")

    assert printed.code == 0
    assert everything(lab) == before
    steps = re.findall(r"^ +\d+\. (.*)$", printed.out, re.MULTILINE)
    assert steps and steps == lab.reset("--strategy", strategy)["steps"]
    lab.assert_empty()


@pytest.mark.needs("wipe")
@pytest.mark.thorough
def test_a_wipe_that_is_dry_or_declined_changes_nothing(lab):
    lab.start()
    before, archives = everything(lab), lab.scratch / "archives"
    wipe = ["--strategy", "wipe", "--archive-dir", archives]

    assert lab.reset(*wipe, "--dry-run")["steps"]
    code, screen = on_a_terminal(lab, *wipe, answer=b"n\n")

    assert code == 3
    assert "configuration" in screen and str(lab.home) in screen
    assert everything(lab) == before and not archives.exists()


def test_on_a_terminal_only_yes_goes_on(lab):
    lab.start(count=2)
    before = everything(lab)
    for answer in (b"\n", b"\x04"):
        code, screen = on_a_terminal(lab, answer=answer)
        assert code == 3
        assert "2 jobs" in screen.partition(_QUESTION)[0]
    assert everything(lab) == before

    code, screen = on_a_terminal(lab, answer=b"y\n")

    assert code == 0 and "removed 2 jobs" in screen
    lab.assert_empty()


def test_yes_skips_the_question(lab):
    lab.start()

    code, screen = on_a_terminal(lab, "--yes")

    assert code == 0 and _QUESTION not in screen
    lab.assert_empty()


def test_a_script_gets_one_line_and_no_question(lab):
    lab.start()

    outcome = lab.pbsreset()

    assert (outcome.code, lab.own(outcome.err.splitlines())) == (0, [])
    assert re.fullmatch(r"(qdel|fast-kill) .*removed 1 job.*\n", outcome.out)
    lab.assert_empty()


@pytest.mark.thorough
def test_naming_another_server_is_refused(lab):
    lab.start()
    before = everything(lab)

    outcome = lab.pbsreset("--server", "another.invalid", "--json")

    assert (outcome.code, outcome.json["ok"]) == (3, False)
    assert "another.invalid" in outcome.err
    assert everything(lab) == before


def test_two_resets_at_once_take_turns(lab):
    lab.start("trap 'sleep 1; exit' TERM\n" + f"{lab.sleep} &\nwait", count=4)
    configuration, daemons = lab.configuration(), lab.daemon_pids()

    resets = [lab.spawn(*lab.command("--json"), stdout=subprocess.PIPE) for _ in range(2)]
    reports = [json.loads(reset.communicate(timeout=120 * TIME_FACTOR)[0]) for reset in resets]

    assert [reset.returncode for reset in resets] == [0, 0]
    assert sorted(report["jobs_removed"] for report in reports) == [0, 4]
    lab.assert_empty()
    assert (lab.configuration(), lab.daemon_pids()) == (configuration, daemons)
    lab.assert_runs_a_job()
