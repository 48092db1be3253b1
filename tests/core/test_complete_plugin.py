"""A plugin with every capability, written without the toolkit, takes every route."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def run(toy):
    toy.install(
        "complete",
        Path(__file__).with_name("complete.py").read_text(),
        schedulers={"complete": "complete:Complete"},
        strategies={"kill-then-delete": "complete:KillThenDelete"},
    )

    def run(*arguments):
        outcome = toy.run(*arguments, "--json", scheduler="complete")
        assert outcome.code == 0 and not outcome.json.get("warnings"), outcome
        return outcome.json

    return run


@pytest.mark.parametrize("strategy", ["kill-then-delete", "auto", "fast-kill", "wipe"])
def test_jobs_and_their_processes_go(toy, run, strategy):
    secret = os.urandom(8).hex()
    (toy.home / "1.job").write_text(secret)
    (toy.home / "stopped").touch()
    with subprocess.Popen(["sleep", "60"], env={**os.environ, "TOY_JOB": secret}) as job:
        try:
            run("--strategy", strategy, "--canary")
            assert job.poll() == -9
        finally:
            job.kill()
    assert toy.state() == (0, "on") and not (toy.home / "stopped").exists()


@pytest.mark.parametrize("strategy", ["kill-then-delete", "restore"])
def test_a_baseline_comes_back_and_no_log_is_lost(toy, run, strategy):
    run("baseline", "save", "site")
    (toy.home / "scheduling").write_text("sometimes")
    (toy.home / "daemon.log").write_text("a line")

    report = run("--strategy", strategy, "--baseline", "site")

    assert toy.state() == (0, "on")
    (log,) = Path(report["archive"] or toy.home).rglob("daemon.log")
    assert log.read_text() == "a line"


def test_saving_a_baseline_returns_nothing(toy, run):
    program = "import sys, pbsreset; sys.exit(pbsreset.save_baseline('b', scheduler='complete'))"
    run("baseline", "save", "b")
    subprocess.run([sys.executable, "-c", program], env=os.environ | toy.environment, check=True)


def test_jobs_still_go_where_the_installation_can_have_no_baseline(toy, run):
    source = (
        "from complete import Complete\nfrom pbsreset import Refused\n"
        "class Odd(Complete):\n    def configuration(self): raise Refused('it is odd')\n"
    )
    toy.install("odd", source, schedulers={"odd": "odd:Odd"})
    program = "from pbsreset.testing import CleanPbs\n"
    program += "with CleanPbs(scheduler='odd', server='toyserver'): pass"
    done = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | toy.environment, capture_output=True
    )
    assert b"only jobs are reset, and settings stay: it is odd" in done.stderr
    assert (done.returncode, toy.state()) == (0, (0, "on"))
