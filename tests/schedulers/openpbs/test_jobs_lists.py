"""Requests that name many jobs do not crash the server, though those jobs end meanwhile."""

import pytest

import pbsreset
from pbsreset.schedulers.openpbs import jobs as openpbs_jobs

pytestmark = pytest.mark.openpbs

_DURATIONS = [None, pytest.param("0", marks=pytest.mark.real("openpbs"))]


def reset_while_the_last_job_goes(lab, strategy, last):
    """Somebody else deletes it after it has been listed. Nothing else may change."""
    before, waiting = (lab.daemon_pids(), lab.configuration()), [last]

    def progress(text):
        if text.startswith("deleting") and waiting:
            lab.pbs("qdel", "-Wforce", waiting.pop())

    report = pbsreset.reset(strategy, scheduler="openpbs", progress=progress)

    lab.assert_empty()
    assert (waiting, report.repaired) == ([], ())
    assert (lab.daemon_pids(), lab.configuration()) == before


@pytest.mark.parametrize("duration", _DURATIONS)
@pytest.mark.parametrize(("strategy", "state"), [("qdel", "running"), ("fast-kill", "held")])
def test_the_last_job_of_a_list_may_go(lab, monkeypatch, strategy, state, duration):
    monkeypatch.setattr(openpbs_jobs, "_LISTS_FROM", 1)
    if duration:
        lab.keep_history()
        lab.set_server("job_history_duration", duration)
    jobs = lab.start(count=3) if state == "running" else lab.submit(count=3, state=state)

    reset_while_the_last_job_goes(lab, strategy, jobs[-1])


@pytest.mark.parametrize("history", [False, True])
def test_jobs_that_take_their_dependents_along_may_be_in_lists(lab, monkeypatch, history):
    monkeypatch.setattr(openpbs_jobs, "_LISTS_FROM", 1)
    monkeypatch.setattr(openpbs_jobs, "_IDS_PER_REQUEST", 3)
    if history:
        lab.keep_history()
    for first in (*lab.start(), *lab.submit(state="queued"), *lab.submit(state="held")):
        chain = [first]
        for _ in range(4):
            chain += lab.submit(flags=["-W", f"depend=afterok:{chain[-1]}"])
    lab.submit(array=3, state="queued")

    reset_while_the_last_job_goes(lab, "fast-kill", *lab.submit(state="held"))


@pytest.mark.real("openpbs")
@pytest.mark.parametrize("one_runs", [True, False])
def test_a_runone_group_does_not_crash_the_server(lab, monkeypatch, one_runs):
    monkeypatch.setattr(openpbs_jobs, "_LISTS_FROM", 1)
    daemons = lab.daemon_pids()
    for _ in range(3):
        lab.set_server("scheduling", "False")
        group = lab.submit(state="queued")
        for earlier, state in [
            (0, "running" if one_runs else "queued"),
            (1, "queued"),
            (0, "queued"),
        ]:
            group += lab.submit(state=state, flags=["-W", f"depend=runone:{group[earlier]}"])
        lab.qmgr("set server scheduling=True")
        lab.wait_for_state(group[1:2], "running" if one_runs else "queued")

        report = pbsreset.reset("fast-kill", scheduler="openpbs")

        lab.assert_empty()
        assert (report.repaired, lab.daemon_pids()) == ((), daemons)


@pytest.mark.real("openpbs")
@pytest.mark.parametrize("strategy", ["qdel", "fast-kill"])
def test_the_connections_do_not_grow_with_the_jobs(lab, strategy):
    def connections():
        logs = (lab.home / "server_logs").iterdir()
        return sum(log.read_bytes().count(b";Type 0 request received") for log in logs)

    lab.start(count=10)
    lab.submit(count=30, state="held")
    before = connections()

    lab.reset("--strategy", strategy)

    assert 1 <= connections() - before <= 6
    lab.assert_empty()
