"""purge drops any load with the daemons stopped, and keeps the configuration and the logs."""

import os
import re
import signal
from subprocess import DEVNULL

import pytest

import pbsreset
from pbsreset.testing import PrivateScheduler
from pbsreset.testing.contract.lab import wait_until
from pbsreset.testing.contract.witness import Witness, everything
from tests.faults.test_interruptions import SIGNAL_AT_STEP

pytestmark = pytest.mark.openpbs
PURGE = ("--strategy", "purge")


def submit_a_huge_array(lab):
    if lab.real:
        lab.qmgr("set server max_array_size=100000", "set server max_array_size=10000")
    lab.submit(array=30_000, state="queued")


def choice(lab, *arguments, **options):
    return lab.reset("--dry-run", *arguments, **options)["strategy"]


def test_reservations_go_with_their_queues_and_the_side_effects_are_reported(lab):
    witness = Witness(lab, "purge")
    lab.keep_history()
    if lab.real:
        # Before 23.06 there is no such attribute.
        lab.qmgr("unset server resend_term_delay", "set server resend_term_delay=5", check=False)
    witness.look()
    (first,) = lab.start(f"(setsid {lab.sleep} &); exec {lab.sleep}")
    lab.submit(flags=["-q", lab.reserve(3600)])

    # PostgreSQL would refuse to start with these.
    report = lab.reset(*PURGE, environment={"PGDATESTYLE": "bad", "PGCLIENTENCODING": "bad"})

    lab.assert_empty()
    witness.assert_no_harm(report)
    assert (report["jobs_removed"], report["reservations_removed"]) == (2, 1)
    assert (
        "restarts the daemons" in report["warnings"][0] and "job numbers" in report["warnings"][0]
    )
    (later,) = lab.submit(state="held")
    assert int(later.partition(".")[0]) > int(first.partition(".")[0]) + 1


@pytest.mark.real("openpbs")
@pytest.mark.long
@pytest.mark.parametrize("suspended", [False, True])
def test_a_node_keeps_its_settings_and_has_nothing_assigned(lab, suspended):
    reservation = lab.reserve(3, "-l", "place=excl")
    jobs = lab.start(flags=["-q", reservation, "-l", "ncpus=1"])
    if suspended:
        lab.pbs("qsig", "-s", "admin-suspend", *jobs)
    lab.qmgr(f"set node {lab.node} comment=mine", f"unset node {lab.node} comment")
    lab.pbs("pbsnodes", "-o", lab.node)
    lab.undo.callback(lab.pbs, "pbsnodes", "-r", lab.node)

    lab.reset(*PURGE)

    node = lab.pbs("pbsnodes", lab.node).out
    assert re.findall(r" (state|jobs|resv|maintenance_jobs) = (.*)", node) == [("state", "offline")]
    assert "resources_assigned.ncpus = 0" in node and "comment = mine" in node


@pytest.mark.real("openpbs")
def test_auto_purges_for_waiting_subjobs_but_not_for_a_part_and_clients_hear_of_it(lab):
    lab.have_files_read()
    lab.submit(array=2000, state="queued")
    assert choice(lab) == "qdel"
    submit_a_huge_array(lab)

    assert choice(lab) == "purge"
    for part in (["--user", lab.user], ["--only", "jobs"], ["--kill-rate", "5"]):
        assert choice(lab, *part) != "purge"
    assert choice(lab, "--threshold", "50000") == "qdel"
    assert choice(lab, "--timeout", "5") == "qdel"
    # With this many jobs, pbsreset goes by the server's counters.
    lab.submit(count=210, state="held")
    blocking = [lab.bin / "qsub", "-Wblock=true", "-o/dev/null", "-e/dev/null", "-Nblocking"]
    clients = [
        lab.spawn(*blocking, flag, "--", "/bin/sleep", "999", user=lab.user, stdin=DEVNULL)
        for flag in ("-h", "-lncpus=0")
    ]
    for client in clients:
        lab.undo.callback(client.wait)
        lab.undo.callback(client.kill)
    wait_until(lambda: len(lab.pbs("qselect", "-Nblocking").out.split()) == 2, "both jobs")
    wait_until(lambda: lab.pbs("qselect", "-Nblocking", "-sR").out, "one to run")

    assert lab.reset()["strategy"] == "purge"

    lab.assert_empty()
    wait_until(lambda: None not in [one.poll() for one in clients], "the waiting clients to end")


@pytest.mark.standin
def test_it_is_refused_for_a_part(lab):
    lab.submit(state="held")
    before = everything(lab)
    for part in (["--user", lab.user], ["--only", "jobs"], ["--only", "reservations"]):
        outcome = lab.pbsreset(*PURGE, *part)
        assert outcome.code == 3 and "every job" in outcome.err
    assert everything(lab) == before


def kill_at(lab, step):
    python, _, _, *words = lab.command(*PURGE)
    lab.run(python, "-c", SIGNAL_AT_STEP, int(signal.SIGKILL), step, *words, check=False)
    assert lab.daemon_pids() == {}


@pytest.mark.standin
def test_the_next_run_finishes_a_purge_that_was_killed(lab):
    witness = Witness(lab, "auto")
    lab.start()
    witness.look()
    kill_at(lab, "kill the jobs' processes")

    report = lab.reset()

    assert "finishing an interrupted purge" in report["warnings"][0]
    lab.assert_empty()
    witness.assert_nothing_lost()


@pytest.mark.thorough
@pytest.mark.standin
def test_a_run_for_a_part_does_not_finish_it(lab):
    held = lab.submit(state="held")
    kill_at(lab, "drop the stored jobs")

    lab.reset("--only", "reservations")

    assert [job.id for job in lab.jobs()] == held


@pytest.mark.real("openpbs")
def test_a_private_server_is_purged_without_a_doubt_and_the_machines_is_left_alone(lab):
    jobs, daemons = lab.start(), lab.daemon_pids()
    with PrivateScheduler("openpbs"):
        lab.run("qsub", "-h", "--", "/bin/true", user=lab.user, environment=os.environ)
        report = pbsreset.reset("purge")
    assert (report.jobs_removed, report.processes_killed) == (1, 0)
    assert [line for line in report.warnings if "has changed" in line] == []
    assert [job.id for job in lab.jobs()] == jobs and lab.processes()
    assert lab.daemon_pids() == daemons
