"""Every strategy covers the other execution hosts."""

import json
from pathlib import Path

import pytest

import pbsreset
from pbsreset.schedulers.openpbs import jobs
from pbsreset.testing.contract.lab import wait_until


def load(cluster):
    """Two jobs, so that both this host and another one lead a job, and a bystander."""
    for first in cluster.hosts[:2]:
        cluster.start_spanning_job(first, cluster.sister)
    return cluster.bystander(cluster.sister)


def assert_reset(cluster, bystander):
    cluster.assert_empty()
    assert cluster.processes(cluster.sister, "bystander") == bystander
    cluster.assert_each_host_runs_a_job()


def mom_config(cluster, host):
    return cluster.sh(host, f"cat {cluster.lab.home}/mom_priv/config")


def change_mom_config(cluster, host):
    file = f"{cluster.lab.home}/mom_priv/config"
    cluster.lab.undo.callback(cluster.sh, host, f"sed -i /changed-by-a-test/d {file}")
    cluster.sh(host, f"echo '$usecp changed-by-a-test:/ /' >> {file}")


@pytest.mark.usefixtures("guarded")
def test_a_cluster_is_refused_until_its_server_is_named(cluster, lab):
    job = cluster.start_spanning_job(*cluster.others[:2])
    outcome = lab.pbsreset()
    assert outcome.code == 3
    assert all(word in outcome.err for word in [*cluster.others, f"--server {lab.node}"])
    assert [(one.id, one.state) for one in lab.jobs()] == [(job, "running")]
    assert lab.reset("status")["job_processes"] >= 4


@pytest.mark.parametrize("strategy", ["qdel", "fast-kill"])
def test_a_live_route_empties_every_host(cluster, lab, strategy):
    bystander = load(cluster)
    moms = [*map(cluster.mom_pid, cluster.hosts)]
    report = lab.reset("--strategy", strategy, *cluster.named)
    assert report["jobs_removed"] == 2
    assert report["processes_killed"] >= 4
    assert_reset(cluster, bystander)
    assert [*map(cluster.mom_pid, cluster.hosts)] == moms


def test_fast_kill_of_many_jobs_replaces_the_mom_of_every_host(cluster, lab, monkeypatch):
    monkeypatch.setattr(jobs, "_MOM_RESTART_FROM", 2)
    bystander = load(cluster)
    earlier = {host: cluster.mom_pid(host) for host in cluster.hosts}

    pbsreset.reset("fast-kill", scheduler="openpbs", server=lab.node)

    assert_reset(cluster, bystander)
    assert [host for host in cluster.hosts if cluster.mom_pid(host) in (None, earlier[host])] == []


def test_purge_empties_every_host_and_starts_its_mom_as_it_ran(cluster, lab):
    def open_files():
        return cluster.sh(cluster.sister, f"grep 'open files' /proc/{mom()}/limits").split()[3:5]

    def mom():
        return cluster.mom_pid(cluster.sister)

    earlier = mom()
    cluster.sh(cluster.sister, f"prlimit --pid {earlier} --nofile=2222:3333")
    bystander = load(cluster)

    lab.reset("--strategy", "purge", *cluster.named)

    assert_reset(cluster, bystander)
    assert mom() != earlier and open_files() == ["2222", "3333"]


@pytest.mark.parametrize("strategy", ["wipe", "restore"])
def test_a_cold_route_covers_every_host_and_keeps_its_logs(cluster, lab, strategy):
    arguments = ["--strategy", strategy, "--archive-dir", lab.scratch / "archives"]
    if strategy == "restore":
        lab.qmgr(f"set node {cluster.sister} comment=saved", f"unset node {cluster.sister} comment")
        lab.reset("baseline", "save", "hosts")
        lab.undo.callback(lab.reset, "baseline", "delete", "hosts")
        arguments += ["--baseline", "hosts"]
    configuration = lab.configuration(), mom_config(cluster, cluster.sister)
    bystander = load(cluster)
    change_mom_config(cluster, cluster.sister)
    logs = {host: cluster.sh(host, f"cat {lab.home}/mom_logs/*") for host in cluster.hosts}

    archive = Path(lab.reset(*arguments, *cluster.named)["archive"])

    assert_reset(cluster, bystander)
    assert mom_config(cluster, cluster.sister) == configuration[1]
    assert strategy == "wipe" or lab.configuration() == configuration[0]
    manifest = json.loads((archive / "manifest.json").read_text())
    assert manifest["complete"] and sorted(manifest["files"]) == sorted(cluster.hosts)
    for host, before in logs.items():
        assert cluster.sh(host, f"cat {archive}/{host}/mom_logs/*").startswith(before)
        last_line = before.splitlines()[-1]
        assert last_line not in cluster.sh(host, f"cat {lab.home}/mom_logs/*")


def test_auto_undoes_a_change_to_another_hosts_mom(cluster, lab):
    lab.reset("baseline", "save", "hosts")
    lab.undo.callback(lab.reset, "baseline", "delete", "hosts")
    saved, server = mom_config(cluster, cluster.sister), lab.daemon_pids()["pbs_server"]
    bystander = load(cluster)
    change_mom_config(cluster, cluster.sister)
    report = lab.reset("--baseline", "hosts", *cluster.named)
    assert any(cluster.sister in line for line in report["drift"])
    assert mom_config(cluster, cluster.sister) == saved
    assert lab.daemon_pids()["pbs_server"] == server
    assert_reset(cluster, bystander)


def test_one_users_reset_spares_the_others_job_on_another_host(cluster, lab):
    kept = cluster.submit([cluster.sister], f"exec {lab.sleep}", lab.other_user)
    spared = wait_until(lambda: cluster.processes(cluster.sister), "the other user's job")
    cluster.start_spanning_job(*cluster.others[:2])
    lab.reset("--user", lab.user, *cluster.named)
    assert [(job.id, job.state) for job in lab.jobs()] == [(kept, "running")]
    assert [pid for host in cluster.hosts for pid in cluster.processes(host)] == spared
