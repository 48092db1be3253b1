"""Healthy means that a job can run, and the canary finds where."""

import os

import pytest

from pbsreset.testing.contract.lab import wait_until

pytestmark = pytest.mark.real("slurm")


def restart_with(lab, text):
    """Start the daemons with this slurm.conf, without waiting for a node that may never work."""
    lab.write(lab.conf.name, text)
    lab.kill("slurmctld", "slurmd")
    return lab.pbsreset("--strategy", "wipe", "--timeout", "20")


def test_a_node_that_slurm_has_rejected_is_unhealthy_until_its_line_is_mended(lab):
    working = lab.conf.read_text()
    node = f"NodeName={lab.node} "
    too_large = working.replace("config_overrides", "").replace(node, f"{node}TmpDisk=999999999 ")

    wipe = restart_with(lab, too_large.replace("SlurmdParameters=\n", ""))

    for outcome in (wipe, lab.pbsreset(), lab.pbsreset("status")):
        assert outcome.code == 1 and "INVALID_REG (Low " in outcome.out + outcome.err

    lab.conf.write_text(working)
    lab.kill("slurmctld", "slurmd")
    lab.reset()
    lab.assert_runs_a_job()


def test_a_node_that_a_failed_epilog_drained_is_undrained_and_an_administrators_is_not(lab):
    lab.configure("Epilog=/bin/false")
    lab.submit("true")
    wait_until(lambda: lab.node_state() == "drained", "the Epilog to fail")
    status = lab.pbsreset("status")
    assert status.code == 1 and "Epilog error" in status.out

    assert "undrained node" in lab.reset()["repaired"][0]
    assert lab.node_state() == "idle"

    lab.scontrol("update", f"nodename={lab.node}", "state=drain", "reason=new disks")
    assert lab.reset()["repaired"] == [] and lab.node_state() == "drained"


@pytest.mark.long
def test_a_cluster_with_no_node_is_unhealthy(lab):
    lines = [line for line in lab.conf.read_text().splitlines() if not line.startswith("NodeName")]
    # The log then names the node that is cut, which must not come back as a dynamic one.
    lab.assert_runs_a_job()

    wipe = restart_with(lab, "\n".join([*lines, "MaxNodeCount=4", ""]))

    for outcome in (wipe, lab.pbsreset("status")):
        assert outcome.code == 1 and "no job can run" in outcome.out + outcome.err


def test_the_canary_finds_a_partition_that_runs_it(lab):
    lab.scontrol("update", "partitionname=debug", "Default=NO", "MinNodes=2")
    outcome = lab.pbsreset("wait", "--canary")
    assert outcome.code == 1 and "with --partition=debug: " in outcome.err

    lab.scontrol("create", "partitionname=short", f"Nodes={lab.node}")
    lab.reset("wait", "--canary")
    lab.assert_empty()


def test_the_canary_finds_a_user_and_an_account_that_the_partition_allows(lab):
    if "slurmdbd" not in (lab.setting("AccountingStorageType") or "") or os.geteuid():
        pytest.skip("needs slurmdbd, and root")
    lab.undo.callback(
        lab.slurm, "sacctmgr", "-i", "delete", "account", "usual,allowed", check=False
    )
    lab.undo.callback(lab.slurm, "sacctmgr", "-i", "delete", "user", "bob", check=False)
    lab.slurm("sacctmgr", "-i", "add", "account", "usual,allowed")
    lab.slurm(
        "sacctmgr", "-i", "add", "user", "bob", "account=usual,allowed", "defaultaccount=usual"
    )
    lab.configure("AccountingStorageEnforce=associations")
    lab.scontrol("update", "partitionname=debug", "AllowAccounts=allowed")

    lab.reset("wait", "--canary", environment={"PBSRESET_CANARY_USER": ""})

    ran = lab.slurm("squeue", "-ah", "-tall", "-o", "%u %a %T")
    assert ran.split() == ["bob", "allowed", "FAILED"]
