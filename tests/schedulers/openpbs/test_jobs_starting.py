"""Resets that end the MoM while it is starting one job after another."""

import signal
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import pbsreset
from pbsreset.schedulers.openpbs import jobs
from pbsreset.testing.contract.lab import is_alive, wait_until

pytestmark = pytest.mark.real("openpbs")

# The MoM reports a job's start only after its launch hook.
_LINGER_ONCE = """import os, time
if not os.path.exists("{0}"):
    open("{0}", "w").close()
    time.sleep(100)
"""


@pytest.mark.parametrize("rounds", [2, pytest.param(25, marks=pytest.mark.long)])
@pytest.mark.parametrize("strategy", ["fast-kill", pytest.param("restore", marks=pytest.mark.long)])
def test_a_job_that_begins_in_the_moms_last_moments_goes(lab, monkeypatch, strategy, rounds):
    monkeypatch.setattr(jobs, "_MOM_RESTART_FROM", 1)
    monkeypatch.setenv("PBSRESET_STATE_DIR", str(lab.scratch / "state"))
    pbsreset.save_baseline("saved", cold_copy=strategy == "restore", scheduler="openpbs")
    for _ in range(rounds):
        lab.set_server("scheduling", "False")
        lab.submit(f"(setsid {lab.sleep} &)\nexec {lab.sleep}", count=80)
        lab.qmgr("set server scheduling=True")
        wait_until(lab.processes, "the first job")

        report = pbsreset.reset(strategy, baseline="saved", scheduler="openpbs")

        lab.assert_empty()
        assert lab.own(report.suspects) == []
    lab.assert_runs_a_job()


def test_a_new_mom_may_greet_before_the_jobs_are_deleted(lab, monkeypatch):
    monkeypatch.setattr(jobs, "_MOM_RESTART_FROM", 1)
    lab.have_files_read()
    lab.start(count=5, flags=["-W", "sandbox=PRIVATE"])
    wait_until(lambda: lab.pbs("qstat", "-f").out.count("substate = 42") == 5, "the MoM's report")
    lab.start(array=3)
    lab.start()
    sandboxes = Path(f"~{lab.user}").expanduser()
    assert len(list(sandboxes.glob("pbs.*"))) >= 5
    mom, server = (lab.daemon_pids()[name] for name in ("pbs_mom", "pbs_server"))

    def progress(text):
        if text.startswith("deleting") and "pbs_mom" in lab.daemon_pids():
            wait_until(lambda: "down" not in lab.pbs("pbsnodes", "-a").out, "the greeting")

    pbsreset.reset("fast-kill", scheduler="openpbs", progress=progress, timeout=40)

    lab.assert_empty()
    assert lab.daemon_pids()["pbs_mom"] != mom and lab.daemon_pids()["pbs_server"] == server
    assert list(sandboxes.glob("pbs.*")) == []
    lab.assert_runs_a_job()


@pytest.mark.parametrize("load", [{"count": 3}, {"array": 3}], ids=["jobs", "subjobs"])
@pytest.mark.parametrize("strategy", ["qdel", pytest.param("auto", marks=pytest.mark.long)])
def test_a_starting_job_that_its_mom_has_lost_goes(lab, strategy, load):
    flag = lab.scratch / "lingered"
    lab.hook("linger", "execjob_launch", _LINGER_ONCE.format(flag), alarm=120)
    lab.submit(**load)
    wait_until(flag.exists, "the hook to run")
    mom = psutil.Process(lab.daemon_pids()["pbs_mom"])
    mom.suspend()
    for process in [*mom.children(recursive=True), mom]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    wait_until(lambda: not is_alive(mom.pid), "the MoM to die")
    assert "substate = 41" in lab.pbs("qstat", "-ft").out
    lab.run("find", lab.home / "mom_priv/jobs", lab.home / "aux", "-mindepth", "1", "-delete")
    lab.run(lab.bin.parent / "sbin/pbs_mom")
    wait_until(lambda: "down" not in lab.pbs("pbsnodes", "-a").out, "the new MoM")

    lab.reset("--strategy", strategy, "--timeout", "40")

    lab.assert_empty()


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize(
    "after", ["daemon_control.stop", "jobs.discard_all", "daemon_control.start"]
)
def test_a_plain_reset_finishes_an_interrupted_change_of_moms(lab, after, number):
    lab.have_files_read()
    lab.start(count=3)
    lab.start(array=2)
    configuration = lab.configuration()
    interrupt = f"""if True:
        import os, pbsreset
        from pbsreset.schedulers.openpbs import jobs as pbs_jobs
        from pbsreset.schedulers.openpbs.onhost import jobs
        from pbsreset.toolkit.onhost import daemon_control
        pbs_jobs._MOM_RESTART_FROM, original, signals = 1, {after}, [{int(number)}]
        def then_signal(*arguments, **options):
            original(*arguments, **options)
            if signals:
                os.kill(os.getpid(), signals.pop())
        {after} = then_signal
        pbsreset.reset("fast-kill", scheduler="openpbs")"""
    assert lab.run(lab.command()[0], "-c", interrupt, check=False).code == -number

    lab.reset("--timeout", "40")

    lab.assert_empty()
    assert lab.configuration() == configuration
    lab.assert_runs_a_job()
