"""Resets by an ordinary user, and other users' reservations."""

import site
import sys

import pytest

from pbsreset.testing.contract.lab import wait_until
from pbsreset.testing.contract.two_users import TwoUsers
from pbsreset.testing.contract.witness import everything

pytestmark = pytest.mark.real("openpbs")

# For a Python that lives where only root can read it: the system's, with the same packages.
_BORROWING = (
    f"import runpy, site; site.addsitedir({site.getsitepackages()[0]!r}); "
    "runpy.run_module('pbsreset', run_name='__main__')"
)


@pytest.fixture
def without_root(lab):
    """Runs pbsreset as `lab.user`."""
    for program in ([sys.executable, "-m", "pbsreset"], ["/usr/bin/python3", "-c", _BORROWING]):
        if lab.run("env", *program, "--version", user=lab.user, check=False).code == 0:
            break
    else:
        pytest.skip(f"{lab.user} can run neither {sys.executable} nor pbsreset in /usr/bin/python3")
    return lambda *arguments: lab.run(
        *program, *arguments, "--scheduler", "openpbs", "--json", user=lab.user, check=False
    )


@pytest.mark.parametrize("strategy", ["qdel", "fast-kill"])
def test_a_user_resets_her_own_jobs(lab, without_root, strategy):
    users = TwoUsers(lab)

    outcome = without_root("--strategy", strategy, "--user", lab.user, "--timeout", "40")

    assert outcome.code == 0, outcome
    users.assert_only_the_others_are_left()


def test_a_user_needs_no_line_in_the_moms_log_for_her_jobs_start(lab, without_root):
    (job,) = lab.start(f"(setsid {lab.sleeper('job/escapee')} &)\nexec {lab.sleep}")
    wait_until(lambda: lab.processes("job/escapee"), "the escape")
    for log in lab.home.glob("mom_logs/*"):
        log.write_text("")
    lab.pbs("qsig", "-s", "CONT", job)

    outcome = without_root("--user", lab.user)

    assert outcome.code == 0, outcome
    assert (lab.processes(), lab.jobs()) == ([], [])
    # The daemons remove their own files last, from folders that only root can watch.
    wait_until(lambda: not lab.leftovers(), "the job files to go")


def test_a_user_may_look_but_not_reset_more(lab, without_root):
    lab.start()
    lab.start(user=lab.other_user)
    before = everything(lab)

    for arguments in ([], ["--user", lab.other_user], ["--strategy", "wipe"]):
        outcome = without_root(*arguments)
        assert outcome.code == 3 and f"--user {lab.user}" in outcome.err
    status = without_root("status")

    assert (status.code, status.json["workload"]["jobs"]) == (0, 2), status
    assert everything(lab) == before


def test_a_users_history_and_reservations_go_and_anothers_stay(lab):
    lab.keep_history()
    mine, theirs = (lab.submit("true", user=user) for user in (lab.user, lab.other_user))
    lab.wait_for_state(mine + theirs, "finished")
    lab.reserve(3600)
    kept = lab.reserve(7200, user=lab.other_user)

    lab.reset("--user", lab.user)

    assert [job.id for job in lab.jobs()] == theirs
    assert [name.partition(".")[0] for name in lab.reservations()] == [kept]
