"""A job or reservation that is over an hour old is a sign of production."""

import os
import signal

import pytest

from pbsreset.testing.contract.lab import is_alive, wait_until
from pbsreset.testing.contract.test_guards import on_a_terminal
from tests.labs import unmarked

LONG = pytest.mark.long


def after(lab, minutes):
    lab.command = unmarked.command(lab, minutes)


def assert_refused(lab, *words, what="job"):
    # A zone far from any that a server has, since it must not shift an age.
    outcome = lab.pbsreset(*words, environment={"TZ": "XXX-13"} if not words else None)
    assert outcome.code == 3, outcome
    assert f"production system: {what} " in outcome.err and "over an hour old" in outcome.err
    return outcome.err.split("add --server ")[1].split()[0]


def test_an_old_job_stays_until_the_server_is_named(lab):
    lab.submit(state="held")
    after(lab, 61)

    server = assert_refused(lab)

    assert [job.state for job in lab.jobs()] == ["held"]
    named = lab.pbsreset("--server", server)
    assert named.code == 0 and f"on {lab.scheduler} server {server}" in named.out
    lab.assert_empty()


def test_a_younger_job_is_no_sign(lab):
    lab.submit(state="held")
    after(lab, 50)
    assert lab.pbsreset(environment={"TZ": "XXX-13"}).code == 0
    lab.assert_empty()


def test_a_yes_on_a_terminal_accepts_an_old_job_and_the_flag_does_not(lab):
    lab.submit(state="held")
    after(lab, 61)
    assert on_a_terminal(lab, "--yes")[0] == 3 and lab.jobs()

    code, screen = on_a_terminal(lab, answer=b"y\n")

    assert code == 0 and "over an hour old" in screen.partition("[y/N]")[0]
    lab.assert_empty()


@pytest.mark.needs("arrays", "two_users")
@pytest.mark.thorough
def test_only_the_jobs_in_scope_count(lab):
    lab.submit(state="held", array=3)
    after(lab, 61)

    assert_refused(lab, "--user", lab.user)
    assert lab.pbsreset("--user", lab.other_user).code == 0 and lab.jobs()


@pytest.mark.real("openpbs", "slurm")
def test_an_old_reservation_is_a_sign_before_it_begins(lab):
    if lab.scheduler == "slurm":
        words = ["reservationname=later", "start=now+1day", "duration=60", f"users={lab.user}"]
        lab.scontrol("create", *words, f"nodes={lab.node}")
    else:
        lab.reserve(86400)
    after(lab, 61)
    assert_refused(lab, what="reservation")

    after(lab, 50)
    assert lab.pbsreset().code == 0
    lab.assert_empty()


def kill_server(lab):
    if lab.scheduler == "slurm":
        lab.slurm("scontrol", "shutdown", "slurmctld")
        wait_until(lambda: not lab.pid("slurmctld"), "slurmctld to save its jobs and end")
        return
    daemons = lab.daemon_pids()
    pids = [daemons[name] for name in daemons if name.endswith(("server", "master", "schedd"))]
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, pids)), "the server to die")


@LONG
@pytest.mark.needs("wipe")
def test_a_dead_server_does_not_hide_an_old_job(lab):
    lab.submit(state="held")
    kill_server(lab)
    after(lab, 61)

    assert_refused(lab, "--strategy", "wipe")
    assert_refused(lab, "--strategy", "qdel")

    assert [job.state for job in lab.jobs()] == ["held"]
