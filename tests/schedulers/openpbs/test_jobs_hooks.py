"""Hooks, epilogues and mail during a reset."""

import pytest

from pbsreset.testing.contract.lab import is_alive, wait_until
from pbsreset.testing.contract.witness import Witness

pytestmark = pytest.mark.openpbs

_SUBMIT = """
import os, pwd, subprocess, time
def submit():
    become = lambda: os.setuid(pwd.getpwnam("{user}").pw_uid)
    subprocess.run(["{qsub}", "-f", "-h", "--", "/bin/true"], preexec_fn=become, cwd="/")
"""
# Its first run lasts a minute and fights the reset. Later runs do nothing.
_ONE_LONG_RUN = """
if not os.path.exists("{pid_file}"):
    with open("{pid_file}", "w") as file:
        file.write(str(os.getpid()))
    end = time.time() + 60
    while time.time() < end:
        submit()
        subprocess.run(["{qmgr}", "-c", "set server scheduling=True"])
        time.sleep(0.1)
"""


def number(job):
    return int(job.id.partition(".")[0])


@pytest.mark.parametrize(
    "strategy", ["qdel", "fast-kill", pytest.param("wipe", marks=pytest.mark.long)]
)
def test_a_periodic_hook_in_mid_run_is_stopped(lab, strategy):
    witness, pid_file = Witness(lab, strategy), lab.scratch / "hook.pid"
    code = (_SUBMIT + _ONE_LONG_RUN).format(
        qsub=lab.bin / "qsub", user=lab.user, qmgr=lab.bin / "qmgr", pid_file=pid_file
    )
    lab.start(count=3)
    lab.hook("long_run", "periodic", code, freq=1, alarm=90)
    wait_until(lambda: lab.count("held") >= 3, "the hook to submit")

    witness.reset()

    assert not is_alive(int(pid_file.read_text()))
    assert lab.jobs() == []


@pytest.mark.parametrize("strategy", ["qdel", "fast-kill"])
@pytest.mark.thorough
def test_a_periodic_hook_that_keeps_submitting_is_paused_and_resumed(lab, strategy):
    # These take longer to go than the hook's period.
    lab.start(f"trap 'sleep 2; exit' TERM\n{lab.sleep} &\nwait", count=2)
    lab.hook(
        "steady",
        "periodic",
        _SUBMIT.format(qsub=lab.bin / "qsub", user=lab.user) + "submit()\n",
        freq=1,
    )
    wait_until(lambda: lab.count("held") >= 2, "the hook to submit")
    configuration, last = lab.configuration(), max(map(number, lab.jobs()))

    lab.reset("--strategy", strategy)

    assert [job for job in lab.jobs() if number(job) <= last] == []
    assert lab.processes() == []
    assert lab.configuration() == configuration
    wait_until(lab.jobs, "the hook to submit again")
    lab.qmgr("delete hook steady")


@pytest.mark.real("openpbs")
def test_under_qdel_epilogues_and_end_hooks_run_for_every_job(lab):
    record = lab.scratch / "record"
    epilogue = lab.home / "mom_priv/epilogue"
    lab.undo.callback(epilogue.unlink)
    epilogue.write_text(f'#!/bin/sh\necho "epilogue $1" >> {record}\n')
    epilogue.chmod(0o755)
    code = (
        f"import pbs\nwith open('{record}', 'a') as file:\n"
        "    print('end', pbs.event().job.id, file=file)\n"
    )
    lab.hook("at_end", "execjob_end", code)
    jobs = lab.start(count=3)

    lab.reset("--strategy", "qdel")

    expected = {f"{event} {job}" for job in jobs for event in ("epilogue", "end")}
    assert set(record.read_text().splitlines()) == expected
    lab.assert_empty()


@pytest.mark.real("openpbs")
@pytest.mark.parametrize("running", [True, False])
def test_fast_kill_sends_no_mail_and_leaves_mail_working(lab, running):
    lab.require_22_05("mailer")
    mailbox = lab.scratch / "mailbox"
    mailbox.touch()
    lab.qmgr(
        f"set server mailer={lab.script(f'#!/bin/sh{chr(10)}exec cat >> {mailbox}')}",
        undo="set server mailer=/usr/sbin/sendmail",
    )
    if running:
        lab.start(count=3, flags=["-m", "ae"])
        lab.start(array=2, flags=["-m", "aej"])
    chain = lab.submit(state="queued", flags=["-m", "ae"])
    for _ in range(2):
        chain = lab.submit(flags=["-m", "ae", "-W", f"depend=afterok:{chain[0]}"])
    lab.submit(state="held", user=lab.other_user, flags=["-m", "ae"])

    lab.reset("--strategy", "fast-kill")

    (job,) = lab.submit(state="held", flags=["-m", "a"])
    lab.pbs("qdel", job)
    wait_until(lambda: job in mailbox.read_text(), "a mail about an ordinary deletion")
    lines = mailbox.read_text().splitlines()
    assert [line for line in lines if line.startswith("Subject:")] == [f"Subject: PBS JOB {job}"]


def test_scheduling_that_was_off_stays_off(lab):
    lab.start()
    lab.set_server("scheduling", "False")
    configuration = lab.configuration()

    lab.reset()

    lab.assert_empty()
    assert lab.configuration() == configuration
