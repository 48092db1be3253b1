"""A daemon dies while a job starts or ends, so the others never hear how that went."""

import os
import signal
import subprocess
import time

import psutil
import pytest

from pbsreset.testing.contract.lab import is_alive, wait_until

pytestmark = [pytest.mark.long, pytest.mark.real]
# Enough for the other daemons to send what the frozen one will never read.
_SENDING_SECONDS = 1.5


@pytest.mark.parametrize("event", ["starts", "ends"])
def test_a_reset_removes_a_job_that_was_caught_by_the_death_of_any_daemon(lab, event):
    for daemon in sorted(lab.daemon_pids()):
        pid = lab.daemon_pids()[daemon]
        if event == "ends":
            lab.start()
        else:
            lab.submit()
        os.kill(pid, signal.SIGSTOP)
        if event == "ends":
            lab.kill_processes(lab.tag)
        time.sleep(_SENDING_SECONDS)
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda pid=pid: not is_alive(pid), f"{daemon} to die")

        outcome = lab.pbsreset()

        assert outcome.code == 0, (daemon, outcome.err)
        lab.assert_empty()
    lab.assert_runs_a_job()


@pytest.mark.real("openpbs", "torque")
@pytest.mark.parametrize("strategy", ["auto", "qdel", "fast-kill"])
@pytest.mark.parametrize("is_restarted", [False, True])
def test_what_a_mom_had_received_of_a_job_when_it_died_goes(lab, is_restarted, strategy):
    folder, mom = lab.home / "mom_priv/jobs", lab.daemon_pids()["pbs_mom"]
    command, environment = psutil.Process(mom).cmdline(), psutil.Process(mom).environ()
    os.kill(mom, signal.SIGKILL)
    wait_until(lambda: not is_alive(mom), "the MoM to die")
    (folder / "7.lab.TK").mkdir()
    (folder / "7.lab.SC").write_text("true\n")
    if is_restarted:
        # The old one's threads may hold its lock for a moment.
        wait_until(lambda: not subprocess.call(command, env=environment), "the MoM to start")
        wait_until(lambda: "pbs_mom" in lab.daemon_pids(), "the MoM to be back")

    lab.reset("--strategy", strategy)

    assert os.listdir(folder) == []
    lab.assert_runs_a_job()


@pytest.mark.real("openpbs")
def test_a_half_received_job_in_a_reservation_costs_no_other_job_its_life(lab):
    spared, queue = lab.start(), lab.reserve(3600)
    processes = lab.processes()
    (job,) = lab.submit(flags=["-q", queue])
    mom = lab.daemon_pids()["pbs_mom"]
    os.kill(mom, signal.SIGKILL)
    wait_until(lambda: not is_alive(mom), "the MoM to die")
    (lab.home / f"mom_priv/jobs/{job}.SC").write_text("true\n")

    lab.reset("--only", "reservations")

    assert ([one.id for one in lab.jobs()], lab.processes()) == (spared, processes)
    lab.reset()
    lab.assert_empty()
