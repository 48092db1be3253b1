"""A cluster laid out like slurm-docker-cluster: a host for each daemon, and only dynamic nodes."""

import pytest

from tests.labs.slurm_site import REGISTER, running_site

pytestmark = [pytest.mark.isolation, pytest.mark.long]


@pytest.fixture(scope="module")
def site():
    with running_site(workers=2) as site:
        site.reset("baseline", "save", "site")
        yield site


@pytest.fixture(scope="module")
def contained():
    """Each daemon is the one child of an init, so a restart would end its container."""
    with running_site(workers=2, under_init=True) as site:
        site.reset("baseline", "save", "site")
        yield site


def settings(site):
    nodes = site.sh("sinfo -hN -o '%N %P %f %w %E'")
    return nodes, site.sh("scontrol show partition"), site.accounts()


@pytest.mark.parametrize("strategy", ["auto", "qdel", "fast-kill", "purge", "wipe"])
def test_every_strategy_leaves_the_nodes_and_the_history(site, strategy):
    before, jobs = settings(site), site.keep_busy()

    site.reset("--strategy", strategy)

    assert settings(site) == before
    site.assert_empty_and_usable()
    states = site.sh(f"sacct -nPX -o state -j {','.join(map(str, jobs))}").splitlines()
    assert [state.split()[0] for state in states] == ["CANCELLED"] * len(jobs)
    assert site.submit("--hold") > max(jobs)


@pytest.mark.parametrize("strategy", ["auto", "qdel", "fast-kill", "purge", "restore"])
def test_a_return_to_a_baseline_undoes_settings_and_accounts(site, strategy):
    before = settings(site)
    site.sacctmgr("add qos fast", "add account guests qos=fast", "add user alice account=guests")
    site.sacctmgr("modify account physics set MaxJobs=5")
    site.submit("--account=guests --hold")
    site.keep_busy()
    site.sh("scontrol update partitionname=cpu DefaultTime=5 QOS=fast")
    site.sh(f"scontrol update nodename={site.workers[0]} Weight=9 State=DRAIN Reason=test")

    site.reset("--baseline", "site", "--strategy", strategy)

    assert settings(site) == before
    site.assert_empty_and_usable()


def test_a_node_that_a_test_deleted_comes_back(site):
    before = settings(site)
    site.reset()
    site.sh(f"scontrol delete nodename={site.workers[1]}")

    site.reset("--baseline", "site")

    assert settings(site) == before
    site.assert_empty_and_usable()


def test_daemons_that_were_reconfigured_are_still_known(site):
    """From 23.11 they are new processes, which on Debian have other names."""
    before = settings(site)
    site.sh("scontrol reconfigure")
    site.keep_busy()

    assert site.reset("--strategy", "purge")["repaired"] == []

    assert settings(site) == before
    site.assert_empty_and_usable()


def test_a_wipe_finds_the_nodes_of_a_dead_controller(site):
    jobs = site.keep_busy()
    site.until(f"grep -q {site.workers[1]} /var/spool/slurm/state/node_state")
    site.kill("/run/slurmctld.pid")
    site.sh("echo damaged >/var/spool/slurm/state/job_state")

    site.reset("--strategy", "wipe")

    site.assert_empty_and_usable()
    assert site.submit("--hold") > max(jobs)


def test_nodes_out_of_reach_outlast_a_restart_of_the_controller(site):
    before = settings(site)
    site.sh("scontrol update partitionname=cpu DefaultTime=5")

    site.reset("--baseline", "site", "--server-only")

    assert settings(site) == before
    site.assert_empty_and_usable()


def test_without_slurmdbd_a_reset_fails_with_the_cause_and_a_wipe_is_refused(site):
    controller = site.sh("cat /run/slurmctld.pid")
    site.kill("/run/slurmdbd.pid", site.database)
    try:
        wipe = site.pbsreset("--strategy", "wipe")
        assert site.sh("cat /run/slurmctld.pid") == controller
        reset = site.pbsreset("--timeout", "20")
    finally:
        site.start_slurmdbd()

    assert wipe.returncode == 3 and f"slurmdbd: no answer from {site.database}" in wipe.stderr
    assert reset.returncode == 1 and f"slurmdbd: no answer from {site.database}" in reset.stderr


def test_a_node_that_has_joined_since_the_baseline_stays(site):
    site.start(REGISTER)
    site.until(f"sinfo -hn {site.head} | grep idle")
    site.workers = [site.head, *site.workers]
    assert site.pbsreset("baseline", "diff", "site").returncode == 0
    site.sh("scontrol update partitionname=cpu DefaultTime=5")

    site.reset("--baseline", "site")

    site.assert_empty_and_usable()


@pytest.mark.parametrize("strategy", ["auto", "qdel", "fast-kill"])
def test_under_an_init_a_live_route_returns_to_the_baseline(contained, strategy):
    before = settings(contained)
    contained.sacctmgr("add account guests", "add user alice account=guests")
    contained.submit("--account=guests --hold")
    contained.keep_busy()
    contained.sh("scontrol update partitionname=cpu DefaultTime=5")
    contained.sh(f"scontrol update nodename={contained.workers[0]} Weight=9")

    contained.reset("--baseline", "site", "--strategy", strategy)

    assert settings(contained) == before
    contained.assert_empty_and_usable()


@pytest.mark.parametrize("strategy", ["purge", "wipe", "restore"])
def test_under_an_init_a_route_that_restarts_is_refused(contained, strategy):
    jobs = contained.keep_busy()
    baseline = ["--baseline", "site"] if strategy == "restore" else []

    outcome = contained.pbsreset("--strategy", strategy, *baseline)

    assert outcome.returncode == 3, outcome.stderr
    assert len(contained.sh("squeue -h").splitlines()) == len(jobs)
    contained.reset()
    contained.assert_empty_and_usable()
