"""A slurmdbd that is the machine's own, and that another cluster uses too."""

import re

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


def kill_controller_with_jobs(site):
    jobs = site.keep_busy()
    # It has neither a script nor a step, so only job_state tells of it.
    as_alice = "setpriv --reuid alice --regid alice --init-groups"
    site.start(f"timeout 60 {as_alice} salloc --no-shell --job-name=bare &")
    site.until("grep -q bare /var/spool/slurm/state/job_state")
    site.kill("/run/slurmctld.pid")
    return jobs


def test_the_jobs_of_a_dead_controller_are_ended_as_runaways(site):
    kill_controller_with_jobs(site)

    assert "sacct shows them as completed" in str(site.reset("--strategy", "wipe")["warnings"])

    site.assert_empty_and_usable()


@pytest.fixture(params=["state=1", "state=0, time_eligible=0, time_start=0"], ids=["ran", "held"])
def older_runaway(site, request):
    """Gives a function that fails unless this is the only runaway job, and is as it was."""
    job = site.keep_busy()[0]
    site.reset()

    def sql(statement):
        return site.sh(f"mariadb slurm_acct_db -Ne '{statement} WHERE id_job={job}'")

    def assert_alone_and_unchanged():
        said = site.sh("echo N | sacctmgr -nP show runawayjobs format=ID")
        assert re.findall(r"^\d+", said, re.M) == [str(job)]
        assert sql("SELECT * FROM site_job_table") == row

    sql(f"UPDATE site_job_table SET time_end=0, time_submit=time_submit-3600, {request.param}")
    row = sql("SELECT * FROM site_job_table")
    yield assert_alone_and_unchanged
    sql("UPDATE site_job_table SET time_end=time_submit, state=3")


@pytest.mark.parametrize("route", ["--strategy=wipe", "--strategy=purge", "--baseline=site"])
def test_beside_an_older_runaway_a_dead_controller_ends_its_jobs(site, older_runaway, route):
    jobs = kill_controller_with_jobs(site)
    if route == "--baseline=site":
        site.kill(SLURMDBD)

    assert "runaway" not in str(site.reset(route)["warnings"])

    older_runaway()
    assert site.sh(f"sacct -nXPj {jobs[0]} -o state").startswith("CANCELLED")
    assert site.run("pgrep -u alice -x sleep").stdout == ""


def test_an_older_runaway_is_found_though_the_job_numbers_lie_far_apart(site, older_runaway):
    def renumber(old, new):
        site.sh(f"mariadb slurm_acct_db -e 'UPDATE site_job_table SET id_job={new} WHERE {old}'")

    finished, far = site.keep_busy()[0], 60_000_000
    site.reset()
    renumber(f"id_job={finished}", far)
    kill_controller_with_jobs(site)

    outcome = site.pbsreset("--strategy=wipe", "--timeout=90")

    renumber(f"id_job={far}", finished)
    assert outcome.returncode == 0, outcome.stderr
    older_runaway()


def test_beside_an_older_runaway_the_jobs_stay_if_it_will_not_start(site, older_runaway):
    kill_controller_with_jobs(site)
    state = "/var/spool/slurm/state/job_state"
    site.sh(f"cp -p {state} /run/whole; truncate --size=-9 {state}")

    outcome = site.pbsreset("--strategy", "wipe")

    assert outcome.returncode == 1 and "will not drop the jobs" in outcome.stderr, outcome.stderr
    assert site.sh("pgrep -u alice -x sleep")
    site.sh(f"cp -p /run/whole {state}")
    site.reset("--strategy", "wipe")
    older_runaway()


def test_a_database_that_is_down_is_not_healthy(site):
    site.kill("/run/mysqld/pid")

    outcome = site.pbsreset("--timeout", "30")

    assert outcome.returncode == 1 and "its database may be down" in outcome.stderr
