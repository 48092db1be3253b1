"""Each strategy empties the scheduler, and harms nothing else."""

import fcntl

import pytest

from pbsreset.testing.contract.awkward import Hopper, start_resisting_jobs
from pbsreset.testing.contract.lab import wait_until
from pbsreset.testing.contract.witness import LIVE, PURGE, STRATEGIES, WIPE, Witness

_LONG, _THOROUGH = pytest.mark.long, pytest.mark.thorough
_SIZES = [(0, 0), (10, 0), (100, 0), (0, 2000)]


def _sized_cases():
    for strategy, feature in [("qdel", ()), ("fast-kill", ("force",)), ("wipe", ("wipe",))]:
        for running, queued in _SIZES:
            marks = [pytest.mark.needs(*feature)]
            if queued or strategy == "wipe":
                marks.append(_LONG)
            elif running:
                marks.append(_THOROUGH)
            yield pytest.param(strategy, running, queued, marks=marks)


@pytest.mark.parametrize(("strategy", "running", "queued"), list(_sized_cases()))
def test_plain_jobs_go(lab, strategy, running, queued):
    witness = Witness(lab, strategy)
    lab.start(count=running)
    lab.submit(count=queued, state="queued")
    assert len(lab.jobs()) == running + queued

    assert witness.reset()["jobs_removed"] == running + queued


@pytest.mark.parametrize("strategy", [*STRATEGIES, PURGE, pytest.param("auto", marks=_LONG)])
def test_awkward_jobs_go(lab, strategy):
    witness = Witness(lab, strategy)
    start_resisting_jobs(lab)
    lab.submit(state="queued")
    lab.submit(state="held", user=lab.other_user)
    if "arrays" in lab.features:
        lab.start(array=3, user=lab.other_user)
        lab.submit(array=3, state="queued")
    hopper = Hopper(lab)

    report = witness.reset()

    hopper.assert_killed()
    assert lab.own(report["suspects"]) == []


@pytest.mark.needs("survivors")
@pytest.mark.parametrize("strategy", [*LIVE, pytest.param("wipe", marks=[*WIPE.marks, _LONG])])
def test_a_process_that_outlived_its_finished_job_goes(lab, strategy):
    witness = Witness(lab, strategy)
    escapee = lab.sleeper("job/escapee")
    lab.submit(f"setsid -w sh -c '{escapee} &' </dev/null >/dev/null 2>&1")
    wait_until(lambda: lab.processes("job/escapee"), "the escapee to start")
    wait_until(lambda: all(job.state == "finished" for job in lab.jobs()), "its job to end")
    assert len(lab.processes()) == 1

    assert witness.reset()["processes_killed"] == 1


@pytest.mark.parametrize("rounds", [1, pytest.param(25, marks=_LONG)])
@pytest.mark.parametrize("strategy", LIVE)
def test_jobs_that_end_during_the_reset_do_not_crash_the_server(lab, strategy, rounds):
    daemons, gate = lab.daemon_pids(), lab.script("")
    for _ in range(rounds):
        with gate.open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            # Once the gate opens, they end one by one for as long as a reset takes.
            lab.start(f"flock -s {gate} true; sleep 0.$(($$ * 37 % 90 + 10))", count=12)
        report = lab.reset("--strategy", strategy)
        lab.assert_empty()
        assert (lab.daemon_pids(), report["repaired"]) == (daemons, [])
    lab.assert_runs_a_job()


def test_qdel_lets_a_job_handle_its_signal(lab):
    farewell = lab.scratch / "farewell"
    trap = f"trap 'sleep 0.3; echo done > {farewell}; exit' TERM"
    # The child may get its signal first, and the shell must not end before it gets its own.
    child = lab.sleeper("job/child")
    lab.start(f"{trap}\n{child} &\nwhile :; do wait; done")
    wait_until(lambda: lab.processes("job/child"), "the trap to be set")

    lab.reset("--strategy", "qdel")

    assert farewell.read_text() == "done\n"
    lab.assert_empty()
