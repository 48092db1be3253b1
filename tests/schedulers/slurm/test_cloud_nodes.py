"""Nodes that slurm.conf gives no lasting host are a sign of production, and are visited if up."""

import re

import pytest

from pbsreset.testing.contract.lab import wait_until
from tests.labs import unmarked

pytestmark = pytest.mark.real("slurm")
LONG = pytest.mark.long
POWER = "SuspendProgram=/bin/true\nResumeProgram=/bin/true\nSuspendTime=1000\n"


@pytest.mark.parametrize(
    ("lines", "created"),
    [
        (POWER + "NodeName=far[1-70] State=CLOUD", None),
        pytest.param("NodeName=far1 State=FUTURE", None, marks=LONG),
        ("MaxNodeCount=9", "State=FUTURE"),
        pytest.param(POWER + "MaxNodeCount=9", "State=CLOUD", marks=LONG),
    ],
    ids=["cloud", "future", "dynamic", "dynamic-cloud"],
)
def test_a_node_that_is_off_is_a_sign_and_is_not_visited(lab, lines, created):
    lab.configure(lines)
    if created:
        lab.scontrol("create", "nodename=far1", created)
    lab.submit(state="held")
    lab.command = unmarked.command(lab)

    outcome = lab.pbsreset("--remote-command", "none")

    assert outcome.code == 3 and "other execution hosts (far1" in outcome.err
    assert [job.state for job in lab.jobs()] == ["held"]
    assert not lab.reset("--server", lab.node, "--remote-command", "none")["uninspected_hosts"]
    lab.assert_empty()


@pytest.fixture
def dynamic(lab):
    """The only slurmd registers itself, so no file names its node."""
    lines = lab.conf.read_text().splitlines(keepends=True)
    kept = [line for line in lines if not line.startswith("NodeName=")]
    lab.write(lab.conf.name, "".join([*kept, "MaxNodeCount=9\n"]))
    lab.kill("slurmctld", "slurmd")
    for name in ("node_state", "node_state.old"):
        (lab.home / name).unlink(missing_ok=True)
    lab.slurm("slurmctld")
    wait_until(lambda: "UP" in lab.slurm("scontrol", "ping", check=False), "slurmctld")
    lab.slurm("slurmd", "-Z", "--conf", "Feature=cpu Weight=4")
    wait_until(lambda: "idle" in lab.slurm("sinfo", "-h"), "the node to register")


@pytest.fixture
def cloud(lab):
    """The only node is a cloud node that is up. Gives the file that a power-down would make."""
    suspend = lab.write("suspend", f"#!/bin/sh\ntouch {lab.home}/suspended\n", 0o755)
    text = re.sub(r"(?m)^NodeName=.*", r"\g<0> State=CLOUD", lab.conf.read_text())
    lab.write(lab.conf.name, text)
    lab.configure(f"{POWER}SuspendProgram={suspend}\nPrivateData=cloud")
    return lab.home / "suspended"


@pytest.fixture
def baselines(lab):
    (lab.scratch / "state").mkdir(mode=0o700)
    lab.environment["PBSRESET_STATE_DIR"] = str(lab.scratch / "state")


def nodes(lab):
    return lab.slurm("sinfo", "-hN", "-p", "debug", "-o", "%N %T %f %w")


def run_a_job(lab):
    lab.slurm("srun", "--chdir=/", "true", user=lab.user, seconds=60)


@pytest.mark.parametrize(
    "strategy", ["wipe", *(pytest.param(one, marks=LONG) for one in ("fast-kill", "purge"))]
)
def test_a_dynamic_node_loses_its_jobs_and_stays(lab, dynamic, strategy):
    before = nodes(lab)
    lab.start()

    assert lab.reset("--strategy", strategy)["processes_killed"]

    lab.assert_empty()
    assert nodes(lab) == before
    run_a_job(lab)


@LONG
@pytest.mark.parametrize("strategy", ["qdel", "wipe"])
def test_the_dead_slurmd_of_a_dynamic_node_is_started(lab, dynamic, strategy):
    lab.kill("slurmd")

    lab.reset("--strategy", strategy)

    assert " cpu " in nodes(lab)
    run_a_job(lab)


@LONG
@pytest.mark.parametrize("strategy", ["qdel", "restore"])
@pytest.mark.parametrize("kind", ["dynamic", "cloud"])
def test_a_return_to_a_baseline_leaves_the_node_up(lab, baselines, request, kind, strategy):
    suspended, before = request.getfixturevalue(kind), nodes(lab)
    lab.reset("baseline", "save", "up")
    # Only a restart unsets this.
    lab.scontrol("update", "partitionname=debug", "DefaultTime=5")

    lab.reset("--baseline", "up", "--strategy", strategy)

    assert nodes(lab) == before and not (suspended and suspended.exists())
    run_a_job(lab)


@LONG
def test_a_cloud_node_that_has_come_up_is_no_drift(lab, baselines):
    lab.configure(f"{POWER}NodeName=cloud1 NodeAddr=127.0.0.1 Port=1 State=CLOUD")
    lab.reset("baseline", "save", "down")
    lab.scontrol("update", "nodename=cloud1", "State=POWER_UP")
    wait_until(lambda: "POWERING_UP" in lab.slurm("scontrol", "show", "node"), "the power-up")

    assert lab.reset("--baseline", "down")["drift"] == []
    lab.scontrol("update", "partitionname=debug", "DefaultTime=5")
    lab.reset("--baseline", "down")

    assert "POWERING_UP" in lab.slurm("scontrol", "show", "node", "cloud1")


@LONG
@pytest.mark.parametrize("strategy", ["qdel", "restore"])
@pytest.mark.parametrize("state", ["FUTURE", "CLOUD"])
def test_of_the_created_nodes_only_the_baselines_stay(lab, baselines, state, strategy):
    lab.configure(f"{POWER}MaxNodeCount=9\nPrivateData=cloud")
    lab.scontrol("create", "nodename=saved", f"State={state}")
    lab.reset("baseline", "save", "one")
    lab.scontrol("create", "nodename=added", f"State={state}")
    lab.scontrol("update", "partitionname=debug", "DefaultTime=5")

    lab.reset("--baseline", "one", "--strategy", strategy)

    listed = re.findall(r"NodeName=(\S+)", lab.slurm("scontrol", "--future", "show", "node"))
    assert sorted(listed) == sorted([lab.node, "saved"])


@LONG
@pytest.mark.parametrize("strategy", ["auto", "wipe"])
def test_a_dynamic_node_that_died_with_slurmctld_before_it_was_saved_comes_back(
    lab, dynamic, strategy
):
    lab.start()
    lab.kill("slurmctld", "slurmd")
    for file in lab.home.glob("node_state*"):
        file.unlink()

    lab.reset("--strategy", strategy, "--timeout", "60")

    lab.assert_empty()
    lab.assert_runs_a_job()
