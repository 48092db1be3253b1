"""With slurmctld dead, a wipe must still find every host that runs a job."""

import pytest

from tests.labs.slurm_site import REGISTER, running_site

pytestmark = [pytest.mark.isolation, pytest.mark.long]
NODE_STATE = "/var/spool/slurm/state/node_state"


@pytest.fixture
def site():
    """Nothing has told pbsreset of its hosts. slurmdbd's host is free to become a node."""
    with running_site(workers=1) as site:
        yield site


def run_a_job_on(site, node):
    site.until(f"sinfo -hn {node} | grep -w idle")
    site.submit(f"-w {node}")
    site.until("pgrep -u alice -x sleep", node)


def stop_controller(site):
    """It saves its state on SIGTERM."""
    pid = site.sh("cat /run/slurmctld.pid").strip()
    site.sh(f"kill {pid}")
    site.until(f"! test -e /proc/{pid}")


def test_a_cloud_node_that_is_up_is_visited_and_one_that_is_off_is_not(site):
    node, size = site.database, "State=CLOUD Feature=cpu"
    lines = "SuspendProgram=/bin/true ResumeProgram=/bin/true SuspendTime=1000 PrivateData=cloud"
    for host in site.hosts.names:
        added = f"{lines} 'NodeName={node} {size}' 'NodeName=off NodeAddr=127.0.0.9 State=CLOUD'"
        site.sh(f"printf '%s\\n' {added} >>/etc/slurm/slurm.conf", host)
    stop_controller(site)
    site.start("slurmctld")
    site.until("scontrol ping")
    site.start("slurmd", node)
    run_a_job_on(site, node)
    stop_controller(site)
    site.sh(": >/var/log/slurm/slurmctld.log")

    site.reset("--strategy", "wipe")

    site.workers.append(node)
    site.assert_empty_and_usable()


def test_a_dynamic_node_whose_address_is_a_name(site):
    (node,) = site.workers
    site.sh(f"scontrol update nodename={node} NodeAddr={node}")
    run_a_job_on(site, node)
    stop_controller(site)
    site.sh(": >/var/log/slurm/slurmctld.log")

    site.reset("--strategy", "wipe")

    site.assert_empty_and_usable()


def test_a_node_that_joined_after_the_state_was_saved(site):
    site.submit()
    site.until(f"grep -q {site.workers[0]} {NODE_STATE}")
    site.sh(f"cp -p {NODE_STATE} /run/earlier")
    site.start(REGISTER, site.database)
    run_a_job_on(site, site.database)
    site.kill("/run/slurmctld.pid")
    site.sh(f"cp -p /run/earlier {NODE_STATE}")

    site.reset("--strategy", "wipe")

    site.workers.append(site.database)
    site.assert_empty_and_usable()


def test_without_saved_nodes_the_log_tells_and_without_that_a_wipe_is_refused(site):
    (node,) = site.workers
    run_a_job_on(site, node)
    site.kill("/run/slurmctld.pid")
    site.sh(f"rm -f {NODE_STATE}*; mv /var/log/slurm/slurmctld.log /run")

    refusal = site.pbsreset("--strategy", "wipe")

    assert refusal.returncode == 3 and "which nodes" in refusal.stderr, refusal.stderr
    assert site.sh("pgrep -u alice -x sleep", node)
    site.sh("mv /run/slurmctld.log /var/log/slurm")

    site.reset("--strategy", "wipe")

    site.assert_empty_and_usable()


@pytest.mark.parametrize("state", ["saved", "lost"])
def test_a_node_that_was_cut_from_the_file_is_emptied_and_does_not_come_back(site, state):
    node = site.database
    for host in site.hosts.names:
        site.sh(f"echo NodeName={node} Feature=cpu >>/etc/slurm/slurm.conf", host)
    stop_controller(site)
    site.start("slurmctld")
    site.until("scontrol ping")
    site.start("slurmd", node)
    # The log then names a dynamic node too, which must come back.
    for one in (node, *site.workers):
        run_a_job_on(site, one)
    stop_controller(site)
    for host in site.hosts.names:
        site.sh(f"sed -i /^NodeName={node}/d /etc/slurm/slurm.conf", host)
    if state == "lost":
        site.sh(f"rm -f {NODE_STATE}*")
    else:
        site.sh(f"touch -d '1 minute ago' {NODE_STATE}")

    site.reset("--strategy", "wipe")

    assert site.run("pgrep -x slurmd || pgrep -u alice -x sleep", node).stdout == ""
    assert node not in site.sh("sinfo -Nho %N").split()
    site.assert_empty_and_usable()
