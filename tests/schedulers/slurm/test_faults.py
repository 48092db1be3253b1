"""Daemons that die or freeze, state that is damaged, and resets that are killed."""

import os
import signal

import pytest

import pbsreset
from pbsreset.schedulers.slurm.cluster import SlurmCluster
from pbsreset.testing.contract.lab import wait_until
from pbsreset.testing.contract.witness import Witness, files_under, whole_lines
from tests.faults.test_interruptions import SIGNAL_AT_STEP

pytestmark = pytest.mark.real("slurm")
LONG = pytest.mark.long

# The real command, killed as soon as slurmctld has been stopped.
KILLED_WHILE_STOPPED = """
import os, sys
from pbsreset.cli import main
from pbsreset.schedulers.slurm.onhost import state
state.forget_jobs = lambda *arguments: os.kill(os.getpid(), 9)
main.main(sys.argv[1:])
"""


def load(lab):
    lab.submit(state="held")
    lab.start(f"(setsid {lab.sleep} &); (env -i {lab.sleep} &); exec {lab.sleep}", count=2)
    wait_until(lambda: len(lab.processes()) >= 6, "the orphans")


def freeze(lab, daemon):
    os.kill(lab.pid(daemon), signal.SIGSTOP)


FAULTS = {
    "slurmctld-dead": lambda lab: lab.kill("slurmctld"),
    "slurmd-dead": lambda lab: lab.kill("slurmd"),
    "both-dead": lambda lab: lab.kill("slurmctld", "slurmd"),
    "slurmctld-frozen": lambda lab: freeze(lab, "slurmctld"),
    "slurmd-frozen": lambda lab: freeze(lab, "slurmd"),
    "slurmstepd-frozen": lambda lab: lab.stepds()[0].suspend(),
}
_QUICK = ("slurmctld-dead", "slurmd-frozen")


@pytest.mark.parametrize(
    ("fault", "strategy"),
    [
        pytest.param(
            fault, strategy, marks=[] if strategy == "auto" and fault in _QUICK else [LONG]
        )
        for fault in FAULTS
        for strategy in ("auto", "fast-kill", "purge", "wipe")
    ],
)
def test_a_reset_gets_past_a_faulty_daemon(lab, fault, strategy):
    configuration, bystander = lab.configuration(), lab.bystander()
    load(lab)
    FAULTS[fault](lab)
    if "slurmstepd" not in fault:
        status = lab.pbsreset("status")
        assert status.code == 1 and ("not running" in status.out or "frozen" in status.out)

    lab.reset("--strategy", strategy)

    lab.assert_empty()
    assert (lab.configuration(), len(lab.running()), bystander.poll()) == (configuration, 2, None)
    lab.assert_runs_a_job()


def test_a_job_whose_slurmstepd_has_died_goes(lab):
    lab.start(f"(setsid {lab.sleep} &); exec {lab.sleep}")
    lab.stepds()[0].kill()

    lab.reset("--strategy", "qdel")

    lab.assert_empty()


def lose_the_order_to_end_a_job(lab):
    """slurmd dies with slurmctld's order unread. The job then stays completing for a minute."""
    [job] = lab.start(f"exec {lab.sleep}")
    freeze(lab, "slurmd")
    lab.slurm("scancel", job)
    lab.kill_processes(f"{lab.scratch}/job/")
    wait_until(lambda: not lab.stepds(), "the job's step to end")
    lab.kill("slurmd")
    assert [one.state for one in lab.jobs()] == ["exiting"]


@pytest.mark.parametrize(
    "strategy", ["auto", *(pytest.param(one, marks=LONG) for one in ("qdel", "fast-kill"))]
)
def test_a_job_goes_whose_slurmd_died_as_it_ended(lab, strategy):
    lab.change_configuration()
    configuration = lab.configuration()
    lose_the_order_to_end_a_job(lab)

    lab.reset("--strategy", strategy, "--timeout", "30")

    lab.assert_empty()
    assert (lab.configuration(), lab.node_state()) == (configuration, "idle")
    lab.assert_runs_a_job()


@LONG
def test_a_reset_that_may_not_restart_slurmctld_names_what_such_a_job_waits_for(lab):
    lose_the_order_to_end_a_job(lab)
    controller = lab.pid("slurmctld")

    # Slurm itself does not repeat the order within KillWait and twice MessageTimeout.
    outcome = lab.pbsreset("--user", lab.user, "--timeout", "12")

    assert outcome.code == 1 and "missed the order to end it" in outcome.err, outcome
    assert lab.pid("slurmctld") == controller


def test_damaged_state_is_named_by_a_plain_reset_and_cured_by_a_wipe(lab):
    load(lab)
    lab.kill("slurmctld")
    (lab.home / "job_state").write_bytes(b"\0\0\0\x11PROTO")
    (lab.home / "job_state.old").unlink(missing_ok=True)

    outcome = lab.pbsreset()
    assert outcome.code == 1 and "job state" in outcome.err

    lab.reset("--no-preserve-state")
    lab.assert_empty()
    lab.assert_runs_a_job()


def give_up_on_the_node(lab):
    lab.scontrol("update", f"nodename={lab.node}", "state=down", "reason=Not responding")


def test_a_node_that_slurm_gave_up_on_is_a_problem_and_is_resumed(lab):
    give_up_on_the_node(lab)
    assert lab.pbsreset("status").code == 1

    assert "resumed node" in lab.reset()["repaired"][0]
    lab.assert_runs_a_job()


@LONG
def test_a_node_that_comes_back_just_before_it_is_resumed_fails_no_reset(lab, monkeypatch):
    give_up_on_the_node(lab)
    scontrol = SlurmCluster.scontrol

    def come_too_late(cluster, *words):
        if "State=RESUME" in words:
            lab.scontrol(*words)
        return scontrol(cluster, *words)

    monkeypatch.setattr(SlurmCluster, "scontrol", come_too_late)

    pbsreset.reset("qdel")

    lab.assert_runs_a_job()


def test_a_reset_that_is_killed_with_slurmctld_stopped_is_finished_by_the_next(lab):
    witness = Witness(lab, "auto")
    load(lab)
    witness.look()
    python, _, _, *words = lab.command()

    assert lab.run(python, "-c", KILLED_WHILE_STOPPED, *words, check=False).code == -9
    assert lab.pid("slurmctld") is None
    lab.reset()

    lab.assert_empty()
    witness.assert_nothing_lost()


@LONG
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["TERM", "KILL"])
@pytest.mark.parametrize("strategy", ["fast-kill", "purge", "wipe"])
def test_a_signal_at_every_step(lab, strategy, number):
    archives = lab.scratch / "archives"
    if strategy != "wipe":
        lab.change_configuration()
    configuration, route = lab.configuration(), ["--strategy", strategy, "--archive-dir", archives]
    python, _, _, *words = lab.command(*route)
    lab.submit(state="held")
    for step in lab.reset(*route, "--dry-run")["steps"]:
        load(lab)
        lines = whole_lines(lab.log_files())

        outcome = lab.run(python, "-c", SIGNAL_AT_STEP, int(number), step, *words, check=False)

        assert outcome.code == (-9 if number == signal.SIGKILL else 1), (step, outcome)
        if number == signal.SIGTERM and strategy != "wipe":
            assert lab.configuration() == configuration, step
        lab.reset(*route)
        lab.assert_empty()
        assert lab.configuration() == configuration, step
        assert lines - whole_lines([*lab.log_files(), *files_under(archives)]) == set()
