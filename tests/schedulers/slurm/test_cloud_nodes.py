"""Nodes that slurm.conf gives no lasting host are a sign of production, and are visited if up."""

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


@LONG
def test_the_jobs_of_a_dynamic_node_are_found(lab):
    """The only slurmd registers itself, so no file names its node."""
    lines = lab.conf.read_text().splitlines(keepends=True)
    kept = [line for line in lines if not line.startswith("NodeName=")]
    lab.write(lab.conf.name, "".join([*kept, "MaxNodeCount=9\n"]))
    lab.kill("slurmctld", "slurmd")
    for name in ("node_state", "node_state.old"):
        (lab.home / name).unlink(missing_ok=True)
    lab.slurm("slurmctld")
    wait_until(lambda: "UP" in lab.slurm("scontrol", "ping", check=False), "slurmctld")
    lab.slurm("slurmd", "-Z")
    wait_until(lambda: "idle" in lab.slurm("sinfo", "-h"), "the node to register")
    lab.start()

    assert lab.reset("--strategy", "fast-kill")["processes_killed"]
    lab.assert_empty()
