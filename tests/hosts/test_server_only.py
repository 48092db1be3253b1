"""Several hosts, and no way to reach the others."""

import pytest

from pbsreset.testing.contract.lab import wait_until


@pytest.fixture
def run(cluster, lab):
    """The command with --server-only. Its ssh only leaves a trace, of which there must be none."""
    ssh = lab.scratch / "no-ssh/ssh"
    ssh.parent.mkdir()
    ssh.write_text('#!/bin/sh\ntouch "$0.used"\nexit 255\n')
    ssh.chmod(0o755)
    environment = {"PATH": f"{ssh.parent}:/usr/bin:/bin"}
    environment["PBSRESET_STATE_DIR"] = str(lab.scratch / "state")

    def run(*words, code=0):
        outcome = lab.pbsreset(*words, "--server-only", *cluster.named, environment=environment)
        assert outcome.code == code, outcome
        assert not ssh.with_suffix(".used").exists()
        return outcome

    return run


@pytest.mark.parametrize("strategy", ["qdel", "fast-kill"])
def test_jobs_go_and_the_report_names_the_hosts(cluster, lab, run, strategy):
    cluster.start_spanning_job(*cluster.others[:2], escapees=False)
    cluster.start_spanning_job(lab.node, cluster.sister, escapees=False)
    out = run("--strategy", strategy).out
    assert f"not inspected on {', '.join(sorted(cluster.others))}" in out
    assert lab.jobs() == [] and cluster.processes(lab.node) == []
    wait_until(lambda: not any(map(cluster.processes, cluster.hosts)), "the MoMs to end the jobs")
    cluster.assert_each_host_runs_a_job()


def test_status_and_wait_go_by_the_server(cluster, lab, run):
    for command in ("status", "wait"):
        found = run(command, "--json").json
        assert found["ok"] and sorted(found["uninspected_hosts"]) == sorted(cluster.others)
    cluster.sh(cluster.sister, f"kill -KILL {cluster.mom_pid(cluster.sister)}")
    wait_until(lambda: "down" in cluster.node_state(cluster.sister), "the MoM to be missed")
    assert f"node {cluster.sister}: " in run("status", code=1).out


def test_a_baseline_covers_what_the_server_holds_and_spares_the_other_files(cluster, lab, run):
    file, config = lab.scratch / "file", f"cat {lab.home}/mom_priv/config /etc/pbs.conf"
    lab.qmgr(f"set node {cluster.sister} comment=saved")
    lab.undo.callback(lab.qmgr, f"unset node {cluster.sister} comment")
    before = lab.qmgr("print node @default"), cluster.sh(cluster.sister, config)
    run("baseline", "save", "seen")
    run("baseline", "export", "seen", file)
    lab.qmgr(f"set node {cluster.sister} comment=changed,resources_available.ncpus=9")
    lab.qmgr("create hook late event=execjob_begin")
    run("baseline", "import", "typed", file)
    assert "hook late: added" in run("baseline", "diff", "typed", code=1).out
    assert "cannot be replaced" in run("--strategy", "wipe", code=3).err

    run("--baseline", "typed")

    run("baseline", "diff", "seen")
    state = {"PBSRESET_STATE_DIR": str(lab.scratch / "state")}
    lab.reset("--baseline", "typed", *cluster.named, environment=state)
    warnings = lab.reset("--baseline", "seen", *cluster.named, environment=state)["warnings"]
    assert any(f"has no files of {cluster.sister}" in warning for warning in warnings)
    diff = lab.pbsreset("baseline", "diff", "seen", *cluster.named, environment=state)
    assert diff.code == 1 and f"files on {cluster.sister}: not in the baseline" in diff.out
    assert (lab.qmgr("print node @default"), cluster.sh(cluster.sister, config)) == before
    cluster.assert_each_host_runs_a_job()
