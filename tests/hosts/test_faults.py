"""Another host's MoM is broken, or the host cannot be reached."""

import os
from signal import SIGKILL

import pytest

from pbsreset.testing.contract.lab import wait_until


@pytest.mark.parametrize("signal", ["KILL", "STOP"])
def test_dead_or_frozen_moms_on_other_hosts_are_repaired(cluster, lab, signal):
    cluster.start_spanning_job(*cluster.others[:2])
    for host in cluster.others:
        cluster.sh(host, f"kill -{signal} {cluster.mom_pid(host)}")
    report = lab.reset(*cluster.named)
    for host in cluster.others:
        assert any("pbs_mom" in line and line.endswith(f"on {host}") for line in report["repaired"])
    cluster.assert_empty()
    cluster.assert_each_host_runs_a_job()


def test_a_prefix_replaces_ssh(cluster, lab):
    cluster.start_spanning_job(*cluster.others[:2])
    environment = cluster.without_ssh_to(cluster.sister)
    prefix = f"{lab.run('which', 'ssh').out.strip()} -l root {{host}}"
    lab.reset("--remote-command", prefix, *cluster.named, environment=environment)
    cluster.assert_empty()


@pytest.mark.usefixtures("guarded")
def test_the_other_hosts_are_found_with_the_server_dead(cluster, lab):
    cluster.start_spanning_job(*cluster.others[:2])
    os.kill(lab.daemon_pids()["pbs_server"], SIGKILL)
    wait_until(lambda: "pbs_server" not in lab.daemon_pids(), "the server to die")
    assert lab.pbsreset().code == 3
    lab.reset(*cluster.named)
    cluster.assert_empty()


@pytest.mark.usefixtures("guarded")
def test_hosts_that_only_the_restarted_server_knows_still_raise_the_guard(cluster, lab):
    job = cluster.start_spanning_job(*cluster.others[:2])
    os.kill(lab.daemon_pids()["pbs_server"], SIGKILL)
    wait_until(lambda: "pbs_server" not in lab.daemon_pids(), "the server to die")
    for file in (lab.home / "server_priv/topology").iterdir():
        lab.undo.callback(file.write_bytes, file.read_bytes())
        file.unlink()

    outcome = lab.pbsreset()

    assert outcome.code == 3 and cluster.sister in outcome.err
    assert [one.id for one in lab.jobs()] == [job] and cluster.processes(cluster.sister)
    lab.reset(*cluster.named)


@pytest.mark.parametrize(
    ("strategy", "mom"),
    [
        ("auto", "alive"),
        ("auto", "dead"),
        ("wipe", "dead"),
        pytest.param("wipe", "alive", marks=pytest.mark.long),
    ],
)
def test_an_unreachable_host_is_named_and_a_later_run_finishes(cluster, lab, strategy, mom):
    lost, arguments = cluster.sister, ["--strategy", strategy, *cluster.named]
    cluster.start_spanning_job(cluster.others[0], lost)
    cluster.start_spanning_job(lost, lab.node)
    if mom == "dead":
        cluster.sh(lost, f"kill -KILL {cluster.mom_pid(lost)}")

    outcome = lab.pbsreset(*arguments, "--json", environment=cluster.without_ssh_to(lost))

    assert outcome.code == 1 and not outcome.json["ok"], outcome
    assert list(outcome.json["uninspected_hosts"]) == [lost]
    assert lost in outcome.err and "Connection refused" in outcome.err
    cluster.assert_empty([host for host in cluster.hosts if host != lost])
    assert cluster.processes(lost)
    assert "scheduling = True" in lab.qmgr("print server")

    lab.reset(*arguments)
    cluster.assert_empty()
    cluster.assert_each_host_runs_a_job()


def test_a_full_archive_disk_on_another_host_refuses_the_wipe(cluster, lab):
    archives = lab.scratch / "archives"
    cluster.sh(cluster.sister, f"mkdir {archives} && mount -t tmpfs -o size=4k none {archives}")
    lab.undo.callback(cluster.sh, cluster.sister, f"umount {archives}")
    daemons = lab.daemon_pids(), cluster.mom_pid(cluster.sister)

    outcome = lab.pbsreset("--strategy", "wipe", "--archive-dir", archives, *cluster.named)

    assert outcome.code == 3 and f"on {cluster.sister}, {archives} has no space" in outcome.err
    assert (lab.daemon_pids(), cluster.mom_pid(cluster.sister)) == daemons


def test_without_remote_access_jobs_are_deleted_through_the_server(cluster, lab):
    cluster.start_spanning_job(*cluster.others[:2], escapees=False)
    outcome = lab.pbsreset("--remote-command", "none", *cluster.named, "--json")
    assert outcome.code == 1, outcome
    assert list(outcome.json["uninspected_hosts"]) == sorted(cluster.others)
    assert all(host in outcome.err for host in cluster.others)
    assert lab.jobs() == []
    wait_until(lambda: not any(map(cluster.processes, cluster.hosts)), "the MoMs to end the job")
