"""--user limits a reset to one user's jobs."""

import pytest

from pbsreset.testing.contract.two_users import TwoUsers
from pbsreset.testing.contract.witness import LIVE


@pytest.mark.needs("two_users")
@pytest.mark.parametrize("strategy", LIVE)
def test_another_users_jobs_go_on(lab, strategy):
    users = TwoUsers(lab)

    lab.reset("--strategy", strategy, "--user", lab.user)

    users.assert_only_the_others_are_left()


def test_only_the_named_users_jobs_are_in_scope(lab):
    lab.start()
    jobs, processes = lab.jobs(), lab.processes()

    assert lab.reset("--user", "nobody")["jobs_removed"] == 0
    assert (lab.jobs(), lab.processes()) == (jobs, processes)

    assert lab.reset("--user", lab.user)["jobs_removed"] == 1
    lab.assert_empty()
