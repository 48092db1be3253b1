"""Every state and kind of job that OpenPBS has, in one reset for each strategy."""

import os
import pty
import shutil
import signal

import pytest

from pbsreset.testing.contract.lab import wait_until
from pbsreset.testing.contract.witness import Witness
from tests.labs.openpbs import clock

pytestmark = pytest.mark.real("openpbs")

_HOUR = 3600


def start_interactive_job(lab):
    master, terminal = pty.openpty()
    lab.undo.callback(os.close, master)
    qsub = lab.spawn(
        *[lab.bin / "qsub", "-I", "-l", "ncpus=0"],
        user=lab.user,
        stdin=terminal,
        stdout=terminal,
        stderr=terminal,
        start_new_session=True,
    )
    os.close(terminal)
    lab.undo.callback(qsub.wait)
    lab.undo.callback(qsub.kill)
    sleep, screen = lab.sleeper("job/interactive"), b""
    while b"ready" not in screen:
        screen += os.read(master, 4096)
    os.write(master, f"{sleep} & {sleep}\n".encode())
    wait_until(lambda: len(lab.processes("job/interactive")) == 2, "the interactive job")
    return qsub


def load_every_state(lab):
    lab.keep_history()
    lab.wait_for_state(lab.submit("true") + lab.submit("true", array=2), "finished")
    lab.submit(state="queued")
    lab.submit(state="held", array=4)
    lab.submit(flags=["-a", clock(_HOUR)])
    chain = lab.start()
    for kind in ("afterany", "afternotok", "afterok"):
        chain = lab.submit(flags=["-W", f"depend={kind}:{chain[0]}"])
    lab.pbs("qsig", "-s", "suspend", *lab.start())
    lab.start(array=3)
    # One subjob has finished and two run. Two more wait, if this release can limit them.
    text = f'[ "$PBS_ARRAY_INDEX" = 1 ] || exec {lab.sleeper("job/subjob")}'
    limited = {"array": 5, "flags": ["-W", "max_run_subjobs=2"]}
    lab.submit(text, **({"array": 3} if lab.is_before_22_05 else limited))
    wait_until(lambda: len(lab.processes("job/subjob")) == 2, "the subjobs")


def get_a_job_stuck_exiting(lab, pipe):
    """Copying its output to a pipe lasts until somebody reads."""
    os.mkfifo(pipe)
    shutil.chown(pipe, lab.user)
    lab.wait_for_state(lab.submit("echo output", flags=["-o", pipe]), "exiting")


@pytest.mark.parametrize(
    "strategy",
    [
        "qdel",
        "fast-kill",
        *(pytest.param(name, marks=pytest.mark.long) for name in ("wipe", "auto")),
    ],
)
def test_jobs_in_every_state_and_reservations_go(lab, strategy):
    witness = Witness(lab, strategy)
    lab.keep_history()
    lab.set_kill_delay(1)
    configuration = lab.configuration()
    in_reservation = lab.submit(flags=["-q", lab.reserve(10)])
    lab.submit(flags=["-q", lab.reserve(_HOUR)])
    lab.submit(flags=["-q", lab.reserve(2 * _HOUR, "-r", "FREQ=DAILY;COUNT=3")])
    lab.wait_for_state(in_reservation, "running")
    load_every_state(lab)
    qsub = start_interactive_job(lab)
    pipe = lab.scratch / "output"
    get_a_job_stuck_exiting(lab, pipe)
    states = {"queued", "held", "waiting", "running", "suspended", "exiting", "begun", "finished"}
    assert {job.state for job in lab.jobs()} == states
    witness.look()
    # The reservations' queues show in the configuration, and have to go with them.
    witness.configuration = configuration
    reader = lab.spawn("sh", "-c", f"sleep 2; exec cat {pipe}", stdin=None)
    lab.undo.callback(reader.wait)
    lab.undo.callback(reader.kill)

    report = lab.reset("--strategy", strategy)

    lab.assert_empty()
    witness.assert_no_harm(report)
    # On a busy machine, the exiting job has become history by the time the reset counts.
    assert report["reservations_removed"] == 3 and report["history_removed"] in (2, 3)
    wait_until(lambda: qsub.poll() is not None, "qsub -I to end")


def test_auto_escalates_when_a_job_will_not_go(lab):
    witness = Witness(lab, "auto")
    get_a_job_stuck_exiting(lab, lab.scratch / "job" / "output")
    wait_until(lab.processes, "the copy to begin")

    report = witness.reset("--timeout", "40")

    assert report["strategy"] == "fast-kill" and "qdel gave way" in report["reason"]


def test_qdel_does_not_wait_for_the_mom_to_miss_a_child_that_outlived_its_shell(lab):
    config = lab.home / "mom_priv/config"
    before = config.read_text()

    def configure(text):
        config.write_text(text)
        os.kill(lab.daemon_pids()["pbs_mom"], signal.SIGHUP)

    lab.undo.callback(configure, before)
    configure(f"{before}$min_check_poll 900\n$max_check_poll 900\n")
    lab.set_kill_delay(900)
    child = lab.sleeper("job/child")
    text = f"trap 'sleep 0.3; exit' TERM\n{child} &\nwhile :; do wait; done"
    lab.start(text)
    lab.start(text, array=2)
    wait_until(lambda: len(lab.processes("job/child")) == 3, "the traps to be set")

    lab.reset("--strategy", "qdel", "--timeout", "60")

    lab.assert_empty()
