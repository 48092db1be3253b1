"""Removing jobs from a real Torque: what the contract does not cover."""

import os
import re
import signal
import site

import pytest

from pbsreset.testing.contract.lab import wait_until
from pbsreset.testing.contract.two_users import TwoUsers
from pbsreset.testing.contract.witness import LIVE, everything

pytestmark = pytest.mark.real("torque")


def logins(lab):
    return sum(file.read_text().count("logged in") for file in lab.home.glob("client_logs/*"))


def mailed_jobs(lab):
    logs = "".join(file.read_text(errors="replace") for file in lab.home.glob("server_logs/*"))
    return set(re.findall(r"preparing to send '.' mail for job (\S+)", logs))


@pytest.mark.parametrize("strategy", LIVE)
def test_completed_waiting_and_dependent_jobs_go_over_one_connection(lab, strategy):
    lab.wait_for_state(lab.submit("true") + lab.submit("false", user=lab.other_user), "finished")
    (parent,) = lab.start()
    for kind in ("afterok", "afternotok", "afterany"):
        lab.submit(options=["-W", f"depend={kind}:{parent}"])
    lab.submit(options=["-a", "203701010000"])
    lab.submit(array=3, state="held")
    lab.set_server("scheduling", "False")
    before = logins(lab)

    report = lab.reset("--strategy", strategy)

    # pbs_sched may have logged in for one last cycle.
    assert logins(lab) - before in (1, 2)
    assert (report["jobs_removed"], report["history_removed"]) == (8, 2)
    lab.assert_empty()


@pytest.mark.parametrize("scope", [[], ["--user", "alice"]], ids=["all", "user"])
def test_fast_kill_sends_no_mail_and_leaves_no_output(lab, scope):
    # The path of sendmail is compiled in, so the log has to tell. The signal applies the level.
    lab.set_server("log_level", 2)
    os.kill(lab.daemon_pids()["pbs_server"], signal.SIGUSR1)
    wait_until(lambda: "log_level = 3" in lab.configuration(), "the log level")
    earlier = mailed_jobs(lab)
    spool = set(os.listdir(lab.home / "spool"))
    (parent,) = lab.start(options=["-m", "ae", "-o", lab.scratch / "output"])
    lab.submit(options=["-m", "ae", "-W", f"depend=afterok:{parent}"])
    lab.submit(array=2, state="held", options=["-m", "ae"])
    configuration = lab.configuration()

    lab.reset("--strategy", "fast-kill", *scope)

    lab.assert_empty()
    assert (lab.configuration(), set(os.listdir(lab.home / "spool"))) == (configuration, spool)
    (later,) = lab.submit("true", options=["-m", "e"])
    wait_until(lambda: later in mailed_jobs(lab), "mail to work again", 20)
    assert mailed_jobs(lab) - earlier == {later}


def test_a_jobs_text_cannot_point_at_a_bystander(lab):
    cookie = "A" * 32
    bystander = lab.bystander(environment={"PBS_JOBCOOKIE": cookie})
    forged = (
        f'</Variable_List>\n    <session_id flags="9">{bystander.pid}</session_id>\n'
        f'    <cookie flags="1">{cookie}</cookie>\n    <Job_Owner flags="1">bob@x</Job_Owner>'
    )
    script = lab.script(f"(setsid {lab.sleeper('job/escapee')} &)\nexec {lab.sleep}")
    words = ["-V", "-o", "/dev/null", "-e", "/dev/null", script]
    job = lab.torque("qsub", *words, user=lab.user, environment={"X": forged}).out.strip()
    wait_until(lambda: lab.processes("job/escapee"), "the job to start")
    assert cookie in (lab.home / f"mom_priv/jobs/{job}.JB").read_text()

    lab.reset("--strategy", "fast-kill", "--user", lab.user)

    lab.assert_empty()
    assert bystander.poll() is None


def test_scheduling_that_was_off_stays_off(lab):
    lab.set_server("scheduling", "False")
    lab.submit()
    before = lab.configuration()

    lab.reset()

    assert (lab.jobs(), lab.configuration()) == ([], before)


def test_the_next_reset_puts_back_what_a_killed_one_switched_off(lab):
    lab.start(f"trap '' TERM\nexec {lab.sleep}")
    before = lab.configuration()
    with lab.spawn(*lab.command("--strategy", "qdel")) as reset:
        wait_until(lambda: "scheduling = False" in lab.configuration(), "the pause")
        reset.kill()

    lab.reset("--strategy", "fast-kill")

    assert (lab.jobs(), lab.configuration()) == ([], before)


def test_what_torque_lacks_changes_nothing(lab):
    lab.start()
    before = everything(lab)

    outcome = lab.pbsreset("--strategy", "purge")
    assert outcome.code == 3 and "torque does not support purges" in outcome.err
    assert lab.reset("--only", "reservations", "--strategy", "fast-kill")["jobs_removed"] == 0

    assert everything(lab) == before


def test_the_callers_default_server_is_ignored(lab):
    lab.submit(state="held")
    elsewhere = dict.fromkeys(["PBS_DEFAULT", "PBS_SERVER"], "localhost:1")

    assert lab.reset(environment=elsewhere)["jobs_removed"] == 1


def reset_without_root(lab, *arguments):
    """The system's Python runs it, since the tests' own may live where only root can read."""
    program = f"import runpy, site; site.addsitedir({site.getsitepackages()[0]!r}); "
    program += "runpy.run_module('pbsreset', run_name='__main__')"
    words = lab.command(*arguments, "--user", lab.user, "--json")[3:]
    return lab.run("/usr/bin/python3", "-c", program, *words, user=lab.user, check=False)


@pytest.mark.parametrize("strategy", ["qdel", pytest.param("fast-kill", marks=pytest.mark.long)])
@pytest.mark.parametrize(
    "setting", [("owner_purge", "True"), ("keep_completed", "0"), ("operators", "alice@*")]
)
def test_an_owner_needs_no_root(lab, strategy, setting):
    lab.set_server(*setting)
    users = TwoUsers(lab)

    outcome = reset_without_root(lab, "--strategy", strategy)

    assert (outcome.code, outcome.json["warnings"]) == (0, [])
    users.assert_only_the_others_are_left()


def test_an_owner_who_may_not_purge_is_refused_unless_there_is_nothing_to_do(lab):
    assert reset_without_root(lab).code == 0
    lab.start()
    before = everything(lab)

    for arguments in ([], ["--strategy", "fast-kill"], ["--dry-run"]):
        outcome = reset_without_root(lab, *arguments)
        assert outcome.code == 3 and "owner_purge" in outcome.json["error"]

    assert everything(lab) == before


def test_a_queues_keep_completed_counts_for_its_own_jobs(lab):
    lab.set_server("keep_completed", "0")
    lab.qmgr("set queue parked keep_completed = 300", "unset queue parked keep_completed")
    lab.start()
    assert reset_without_root(lab).code == 0
    lab.submit(state="queued", array=2)
    before = everything(lab)

    outcome = reset_without_root(lab)

    assert outcome.code == 3 and "owner_purge" in outcome.json["error"]
    assert everything(lab) == before


@pytest.mark.thorough
def test_an_owner_needs_no_root_in_a_queue_that_keeps_no_jobs(lab):
    lab.qmgr("set queue batch keep_completed = 0", "unset queue batch keep_completed")
    lab.start()
    lab.submit(state="held")

    assert reset_without_root(lab).code == 0

    assert (lab.processes(), lab.jobs()) == ([], [])
    # The daemons remove their own files last, from folders that only root can watch.
    wait_until(lambda: not lab.leftovers(), "the job files to go")


@pytest.mark.long
def test_fast_kill_does_not_wait_for_an_epilogue(lab):
    lab.write("mom_priv/epilogue", f"#!/bin/sh\n{lab.sleeper('job/epilogue')}\n", 0o500)
    lab.submit("true")
    wait_until(lambda: lab.processes("job/epilogue"), "the epilogue")

    lab.reset("--strategy", "fast-kill", "--timeout", "30")

    lab.assert_empty()


@pytest.mark.long
@pytest.mark.parametrize("scope", [[], ["--user", "alice"]], ids=["all", "user"])
@pytest.mark.parametrize("strategy", LIVE)
def test_subjobs_that_are_not_made_yet_or_ignore_sigterm_go(lab, strategy, scope):
    lab.start(f"trap '' TERM\nexec {lab.sleep}", array=2)
    lab.submit(array=400, state="queued")

    lab.reset("--strategy", strategy, *scope)

    lab.assert_empty()
    lab.assert_runs_a_job()
