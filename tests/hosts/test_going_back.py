"""Cold routes and the journal, when the trouble is on another host."""

import shutil
import signal

import pytest

from pbsreset.testing.contract.lab import wait_until
from tests.faults.test_interruptions import SIGNAL_AT_STEP

RESTORE = ["--strategy", "restore", "--baseline", "saved"]


@pytest.fixture
def own_file(cluster, lab, monkeypatch):
    """Reads a file of the site's own in another host's mom_priv. A baseline has been saved."""
    monkeypatch.setenv("PBSRESET_STATE_DIR", str(lab.scratch / "state"))
    path = f"{lab.home}/mom_priv/health-check.sh"
    cluster.sh(cluster.sister, f"echo ours > {path}")
    lab.undo.callback(cluster.sh, cluster.sister, f"rm -f {path}")
    lab.reset("baseline", "save", "saved", *cluster.named)
    return lambda: cluster.sh(cluster.sister, f"cat {path}; ls -A {lab.home} | grep old", False)


@pytest.mark.long
def test_a_named_restore_archives_the_sites_own_file_on_another_host(cluster, lab, own_file):
    archive = lab.reset(*RESTORE, *cluster.named)["archive"]
    kept = f"{archive}/{cluster.sister}/mom_priv/health-check.sh"
    assert own_file() == "" and cluster.sh(cluster.sister, f"cat {kept}") == "ours\n"
    cluster.assert_each_host_runs_a_job()


@pytest.mark.long
def test_all_hosts_go_back_if_one_cannot_build_its_home(cluster, lab, own_file):
    lab.change_configuration()
    habitat, changed = f"{lab.bin.parent}/libexec/pbs_habitat", lab.qmgr("print server")
    cluster.sh(cluster.sister, f"mount --bind /bin/false {habitat}")
    lab.undo.callback(cluster.sh, cluster.sister, f"umount {habitat}")
    outcome = lab.pbsreset(*RESTORE, *cluster.named)
    assert outcome.code == 1 and f"on {cluster.sister}: " in outcome.err
    lab.reset("wait", *cluster.named)
    assert own_file() == "ours\n" and lab.qmgr("print server") == changed
    cluster.assert_each_host_runs_a_job()


@pytest.mark.long
def test_a_host_that_died_during_a_reset_is_forgotten_with_its_node(cluster, lab):
    lost = cluster.sister
    job = cluster.start_spanning_job(lost, lab.node)
    python, _, _, *words = lab.command(*cluster.named)
    step = "delete the jobs and wait for them to end"
    lab.run(python, "-c", SIGNAL_AT_STEP, int(signal.SIGKILL), step, *words, check=False)
    cluster.sh(lost, f"kill -KILL {cluster.mom_pid(lost)}")
    lab.undo.callback(cluster.sh, lost, f"rm -rf {lab.home}/mom_priv/jobs/*")
    lab.pbs("qdel", "-Wforce", job)
    wait_until(lambda: not lab.pbs("qmgr", "-c", f"delete node {lost}", check=False).code, "it")
    lab.undo.callback(lab.qmgr, f"create node {lost}")

    report = lab.reset(*cluster.named, environment=cluster.without_ssh_to(lost))

    assert any(f"{lost} is not in use any more" in line for line in report["warnings"])
    assert not lab.reset("status", *cluster.named)["warnings"]
    assert "scheduling = True" in lab.qmgr("print server")


@pytest.mark.long
def test_a_host_that_missed_going_back_is_taken_back_by_the_next_reset(cluster, lab, own_file):
    lost, config = cluster.sister, f"{lab.home}/mom_priv/config"
    before = cluster.sh(lost, f"cat {config}")
    steps = lab.reset(*RESTORE, *cluster.named, "--dry-run")["steps"]
    step = next(name for name in steps if name.startswith("start"))
    python, _, _, *words = lab.command(*RESTORE, *cluster.named)
    lab.run(python, "-c", SIGNAL_AT_STEP, int(signal.SIGKILL), step, *words, check=False)
    cluster.sh(lost, f"rm {config}")
    # Lose the baseline, so that the next run can only go back.
    shutil.rmtree(lab.scratch / "state/baselines")

    outcome = lab.pbsreset(*cluster.named, environment=cluster.without_ssh_to(lost))
    assert outcome.code == 1 and f"{lost} may be half replaced" in outcome.err

    assert f"{lost} went back to its old home" in lab.reset(*cluster.named)["warnings"]
    assert cluster.sh(lost, f"cat {config}") == before and own_file() == "ours\n"
    cluster.assert_each_host_runs_a_job()


@pytest.mark.long
def test_a_deleted_node_gets_its_place_back_if_every_host_can_be_reached(cluster, lab, own_file):
    def listed():
        return [line for line in lab.pbs("pbsnodes", "-a").out.split("\n") if line[:1].strip()]

    saved = listed()
    assert saved[0] == lab.node
    lab.qmgr(f"delete node {lab.node}")
    lab.reset("--baseline", "saved", "--strategy", "qdel", "--server-only", *cluster.named)
    assert listed() == [*saved[1:], lab.node]

    lab.reset("--baseline", "saved", "--strategy", "qdel", *cluster.named)

    assert listed() == saved
    cluster.assert_each_host_runs_a_job()
