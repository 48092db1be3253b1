"""What status, wait and a reset make of dead daemons, offline nodes and core files."""

import json
import os
import signal
import subprocess

import pytest

from pbsreset.testing.contract.lab import is_alive, wait_until
from pbsreset.testing.contract.witness import everything, whole_lines

pytestmark = pytest.mark.openpbs


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not is_alive(pid), f"process {pid} to die")


@pytest.mark.parametrize(
    "daemon",
    [
        "server",
        *(pytest.param(one, marks=pytest.mark.thorough) for one in ("sched", "comm", "mom")),
    ],
)
def test_status_names_a_dead_daemon_and_shows_its_log(lab, daemon):
    name = f"pbs_{daemon}"
    kill(lab.daemon_pids()[name])

    outcome = lab.pbsreset("status", "--json")

    assert (outcome.code, outcome.json["ok"]) == (1, False)
    problem = next(one for one in outcome.json["problems"] if one["part"] == name)
    shown = {line.encode() for line in problem["log"]}
    assert shown and shown <= whole_lines(lab.home.glob(f"{daemon}_logs/*"))
    assert name not in lab.daemon_pids()
    assert name in " ".join(lab.reset()["repaired"])
    lab.assert_runs_a_job()


@pytest.mark.thorough
def test_status_notices_that_the_datastore_is_down(lab):
    postmaster = int((lab.home / "datastore/postmaster.pid").read_text().split()[0])
    os.kill(postmaster, signal.SIGQUIT)
    wait_until(lambda: not is_alive(postmaster), "the datastore to end")

    outcome = lab.pbsreset("status")

    assert outcome.code == 1 and "datastore" in outcome.out
    lab.reset()
    lab.assert_runs_a_job()


@pytest.mark.thorough
def test_a_daemon_that_pbs_conf_does_not_enable_is_not_missed(lab):
    kill(lab.daemon_pids()["pbs_sched"])

    assert lab.reset("status", environment=lab.conf_with(PBS_START_SCHED=0))["problems"] == []
    assert lab.reset()["repaired"]


def test_wait_blocks_until_healthy_or_names_the_cause(lab):
    scheduler = lab.daemon_pids()["pbs_sched"]
    os.kill(scheduler, signal.SIGSTOP)
    try:
        waiting = lab.spawn(*lab.command("wait", "--timeout", "60"), stdout=subprocess.DEVNULL)
        impatient = lab.pbsreset("wait", "--timeout", "5")
        assert waiting.poll() is None
    finally:
        os.kill(scheduler, signal.SIGCONT)

    assert impatient.code == 1 and "pbs_sched" in impatient.err
    waiting.communicate(timeout=60)
    assert waiting.returncode == 0


def test_a_node_that_is_offline_on_purpose_is_no_failure_and_stays_so(lab):
    lab.start()
    lab.undo.callback(lab.pbs, "pbsnodes", "-r", lab.node)
    lab.pbs("pbsnodes", "-o", lab.node)

    lab.reset("status")
    lab.reset()

    lab.assert_empty()
    assert "state = offline" in lab.pbs("pbsnodes", "-a").out


@pytest.mark.thorough
def test_a_canary_that_cannot_run_fails_and_leaves_nothing(lab):
    lab.undo.callback(lab.pbs, "pbsnodes", "-r", lab.node)
    lab.pbs("pbsnodes", "-o", lab.node)

    outcome = lab.pbsreset("wait", "--canary", "--timeout", "10")

    assert outcome.code == 1 and "canary" in outcome.err
    lab.assert_empty()


@pytest.mark.real("openpbs")
def test_the_canary_is_an_ordinary_users_job_and_leaves_no_history(lab):
    lab.keep_history()
    accounting = lab.home / "server_priv/accounting"
    before, earlier = everything(lab), whole_lines(accounting.iterdir())

    lab.reset("wait", "--canary")

    (ended,) = [line for line in whole_lines(accounting.iterdir()) - earlier if b";E;" in line]
    assert b";user=" in ended and b";user=root " not in ended
    assert everything(lab) == before
    lab.assert_empty()


@pytest.mark.real("openpbs")
def test_the_canary_goes_by_the_schedulers_switch_and_not_the_servers_stale_copy(lab):
    lab.set_server("scheduling", "False")
    lab.qmgr("unset sched scheduling")

    assert lab.reset("wait", "--canary")["ok"]


@pytest.mark.real("openpbs")
def test_scheduling_is_still_on_if_the_server_crashes_after_a_reset(lab):
    lab.start()
    lab.reset("--strategy", "fast-kill")
    kill(lab.daemon_pids()["pbs_server"])

    lab.reset()

    assert "scheduling = True" in lab.qmgr("list server scheduling")


def drop_core_file(lab):
    core = lab.home / "mom_priv/core.4242"
    lab.undo.callback(core.unlink, missing_ok=True)
    core.write_bytes(b"\x7fELF")
    return core


def test_a_core_file_is_unhealthy_until_a_reset_has_reported_it(lab):
    core = drop_core_file(lab)

    outcome = lab.pbsreset("status")

    assert outcome.code == 1 and str(core) in outcome.out
    assert str(core) in " ".join(lab.reset()["warnings"])
    assert lab.reset("status")["problems"] == [] and core.exists()


def test_a_core_file_from_during_the_reset_fails_it(lab):
    signalled, go_on = lab.scratch / "signalled", lab.scratch / "go-on"
    trap = f"trap ': > {signalled}; until [ -e {go_on} ]; do sleep 0.05; done; exit' TERM"
    lab.start(f"{trap}\n{lab.sleeper('job/child')} &\nwhile :; do wait; done")
    wait_until(lambda: lab.processes("job/child"), "the trap to be set")
    reset = lab.spawn(*lab.command("--strategy", "qdel", "--json"), stdout=subprocess.PIPE)
    wait_until(signalled.exists, "the reset to reach the job")

    core = drop_core_file(lab)
    go_on.touch()

    report = json.loads(reset.communicate(timeout=60)[0])
    assert (reset.returncode, report["ok"]) == (1, False) and str(core) in report["error"]
    lab.assert_empty()


@pytest.mark.real("openpbs")
@pytest.mark.parametrize("deleted_before", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_a_scheduler_that_loops_on_a_deleted_job_is_restarted(lab, deleted_before):
    def logged(folder, text):
        return sum(text in line for line in whole_lines(lab.home.glob(f"{folder}/*")))

    lab.require_22_05("such loop")
    lab.hook("no_resuming", "execjob_preresume", "import pbs\npbs.event().reject('no')\n")
    (job,) = lab.start()
    lab.pbs("qsig", "-s", "suspend", job)
    lab.pbs("qsig", "-s", "resume", job)
    wait_until(lambda: logged("sched_logs", f"{job};Failed to run".encode()) > 1, "the loop")
    if deleted_before:
        lab.pbs("qdel", "-Wforce", job)
        problems = lab.pbsreset("status", "--json").json["problems"]
        assert "pbs_sched" in [one["part"] for one in problems]

    assert job in " ".join(lab.reset()["repaired"])

    lab.assert_runs_a_job()
    assert lab.reset()["repaired"] == []
