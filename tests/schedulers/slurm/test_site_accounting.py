"""A slurmdbd that is the machine's own, and that another cluster uses too."""

import pytest

from tests.labs.slurm_site import running_site

pytestmark = [pytest.mark.isolation, pytest.mark.long]
SLURMDBD = "/run/slurmdbd.pid"


@pytest.fixture(scope="module")
def site():
    with running_site() as site:
        site.sacctmgr("add cluster other", "add qos partitions")
        site.sh("echo PartitionName=short Nodes=workers QOS=partitions >>/etc/slurm/slurm.conf")
        site.sh("scontrol reconfigure")
        site.reset("baseline", "save", "site")
        yield site


def rows_of(site, cluster):
    return site.sacctmgr(f"show association cluster={cluster}")


def test_the_other_clusters_rows_stay(site):
    ours = rows_of(site, "site")
    site.sacctmgr(
        "add qos theirs,ours Priority=3",
        "add account both cluster=site,other",
        "add account alone cluster=other qos=theirs",
        "add user bob account=both cluster=site,other",
        "add user alice account=alone cluster=other",
        "modify account both cluster=site set qos=ours,theirs",
        "modify account both cluster=other set MaxJobs=2",
        "modify user bob set AdminLevel=Operator",
    )
    theirs = rows_of(site, "other")

    drift = site.reset("--baseline", "site")["drift"]

    assert "association both bob: added" in drift and "alone" not in str(drift)
    assert (rows_of(site, "site"), rows_of(site, "other")) == (ours, theirs)
    assert site.sacctmgr("show qos ours,theirs format=name,priority") == "theirs|3\n"
    assert site.sacctmgr("show user bob format=admin") == "Operator\n"


def test_the_other_clusters_name_in_slurm_conf_does_not_lead_to_its_rows(site):
    site.sacctmgr("add account kept cluster=other")
    before = site.accounts()
    site.sh("sed -i s/ClusterName=site/ClusterName=other/ /etc/slurm/slurm.conf")

    site.reset("--baseline", "site")

    assert site.accounts() == before


@pytest.mark.parametrize("strategy", ["fast-kill", "restore"])
def test_a_qos_that_a_partition_needs_is_back_before_slurmctld_starts(site, strategy):
    site.sh("scontrol delete partitionname=short")
    site.sacctmgr("delete qos partitions")

    site.reset("--baseline", "site", "--strategy", strategy)

    assert "QoS=partitions" in site.sh("scontrol show partition short")


def test_a_baseline_without_accounts_leaves_them_alone(site):
    """As the first release saved and exported them."""
    site.reset("baseline", "export", "site", "/run/file")
    site.sh(r"sed -i '/^\[qos /,$d' /run/file")
    site.reset("baseline", "import", "old", "/run/file")
    site.sacctmgr("add account newer cluster=site")
    before = site.accounts()

    report = site.reset("--baseline", "old")

    assert site.accounts() == before and "has no accounts" in str(report["warnings"])


@pytest.mark.parametrize("signal", ["KILL", "STOP"])
@pytest.mark.parametrize("route", ["--preserve-state", "--baseline=site", "--no-preserve-state"])
def test_a_dead_or_frozen_slurmdbd_is_brought_back(site, signal, route):
    site.keep_busy()
    site.sh(f"kill -{signal} $(cat {SLURMDBD})")
    status = site.pbsreset("status")
    assert status.returncode and "slurmdbd: " in status.stdout

    site.reset(route)

    site.until("echo N | sacctmgr show runawayjobs | grep 'No runaway jobs'")
    site.assert_empty_and_usable()


def test_job_numbers_go_past_the_databases_after_they_had_started_again(site):
    # sacct lists a job that was never eligible only if it is asked for by number.
    jobs = [*site.keep_busy(), site.submit("--begin=now+1day"), site.submit("--hold")]
    site.reset()
    site.kill("/run/slurmctld.pid")
    site.sh("rm -r /var/spool/slurm/state/*")

    site.reset("--strategy", "wipe")

    assert site.submit("--hold") > max(jobs)


def test_only_the_runaways_of_dropped_jobs_are_ended(site):
    def wipe_without_slurmctld():
        jobs = site.keep_busy()
        # It has neither a script nor a step, so only job_state tells of it.
        site.start("timeout 60 salloc --no-shell --uid=alice --job-name=bare &")
        site.until("grep -q bare /var/spool/slurm/state/job_state")
        site.kill("/run/slurmctld.pid")
        return jobs[0], str(site.reset("--strategy", "wipe")["warnings"])

    first, warnings = wipe_without_slurmctld()
    assert "sacct shows them as completed" in warnings
    site.assert_empty_and_usable()

    aged = "time_end=0, state=1, time_submit=time_submit-3600"
    site.sh(f"mariadb slurm_acct_db -e 'UPDATE site_job_table SET {aged} WHERE id_job={first}'")
    _, warnings = wipe_without_slurmctld()

    assert site.sh(f"sacct -nXPj {first} -o state,end") == "RUNNING|Unknown\n"
    assert f"of 1 from before this reset, such as job {first}" in warnings


def test_a_database_that_is_down_is_not_healthy(site):
    site.kill("/run/mysqld/pid")

    outcome = site.pbsreset("--timeout", "30")

    assert outcome.returncode == 1 and "its database may be down" in outcome.stderr
