"""A restart of slurmctld keeps what scontrol has set, and puts no edited file into force."""

import re

import pytest

from pbsreset.testing.contract.lab import wait_until

pytestmark = pytest.mark.real("slurm")
LONG = pytest.mark.long


@pytest.fixture(autouse=True)
def _own_state_directory(lab):
    (lab.scratch / "state").mkdir(mode=0o700)
    lab.environment["PBSRESET_STATE_DIR"] = str(lab.scratch / "state")


def shown(lab):
    node = lab.slurm("scontrol", "show", "node")
    return lab.configuration(), re.findall(r"Node(?:Addr|HostName)=\S+", node)


def test_what_scontrol_set_outlasts_a_restart_and_comes_back_with_a_baseline(lab):
    plain, file = shown(lab), lab.scratch / "exported"
    lab.reset("baseline", "save", "plain")
    lab.reset("baseline", "export", "plain", file)
    assert not re.search(r"^Node(Addr|HostName)", file.read_text(), re.M)
    memory = ["DefMemPerCPU=100", "MaxMemPerCPU=200"]
    # Without slurmdbd, 26.05 takes no other name for a QOS than ALL.
    lab.scontrol("update", "partitionname=debug", *memory, "DenyAccounts=x", "DenyQos=ALL")
    lab.scontrol("create", "partitionname=billed", "nodes=ALL", "TRESBillingWeights=CPU=2.0")
    lab.scontrol("update", f"nodename={lab.node}", "NodeAddr=127.0.0.2", "NodeHostName=localhost")
    changed = shown(lab)
    lab.reset("baseline", "save", "changed")
    lab.submit(state="held")

    for words, wanted in [
        ([], changed),
        (["--baseline", "plain"], plain),
        (["--baseline", "changed"], changed),
    ]:
        assert (lab.reset(*words)["warnings"], shown(lab)) == ([], wanted)


@pytest.mark.parametrize(
    ("state", "strategy"),
    [
        ("UP", "qdel"),
        ("DRAIN", "qdel"),
        pytest.param("DOWN", "fast-kill", marks=LONG),
        pytest.param("UP", "purge", marks=LONG),
        pytest.param("DRAIN", "purge", marks=LONG),
        pytest.param("UP", "wipe", marks=LONG),
    ],
)
def test_after_a_restart_a_node_shows_what_only_its_slurmd_knows(lab, state, strategy):
    def reported():
        node = lab.slurm("scontrol", "show", "node")
        return re.findall(
            r"\b(?:Version|Arch|OS)=\S+|(?:Boot|SlurmdStart)Time=2|FreeMem=(?=\d)", node
        )

    if state != "UP":
        lab.scontrol("update", f"nodename={lab.node}", f"State={state}", "Reason=test")
    before, controller = reported(), lab.pid("slurmctld")
    assert len(before) == 6 * len(lab.nodes)
    lab.submit(state="held")

    lab.reset("--strategy", strategy)

    assert reported() == before and lab.pid("slurmctld") != controller


def test_an_edited_companion_stays_out_of_force_until_it_is_read_or_undone(lab):
    def switch():
        return re.search(r"SwitchName=(\w+)", lab.slurm("scontrol", "show", "topology"))[1]

    saved = f"SwitchName=old Nodes={lab.node}\n"
    file = lab.write("topology.conf", saved)
    lab.configure("TopologyPlugin=topology/tree")
    lab.reset("baseline", "save", "b")
    file.write_text(saved.replace("=old", "=new"))
    lab.submit(state="held")

    assert str(file) in lab.reset()["warnings"][0]
    assert switch() == "old"

    lab.scontrol("reconfigure")
    wait_until(lambda: switch() == "new", "the new switch")
    assert (lab.reset()["warnings"], lab.jobs()) == ([], [])

    # The file is as it was saved, but slurmctld has read another.
    file.write_text(saved)
    lab.submit(state="held")
    assert (lab.reset("--baseline", "b")["warnings"], lab.jobs(), switch()) == ([], [], "old")
    assert lab.pbsreset("baseline", "diff", "b").code == 0


def test_a_deleted_include_is_named_and_comes_back_with_a_baseline(lab):
    part = lab.write("part.conf", "MinJobAge=200\n")
    lab.configure("Include part.conf")
    saved = lab.configuration()
    lab.reset("baseline", "save", "b")
    part.unlink()

    outcome = lab.pbsreset()
    assert outcome.code == 1 and f"lacks {part}" in outcome.err

    lab.reset("--baseline", "b")
    assert lab.configuration() == saved


def test_a_slurmd_whose_node_was_in_a_deleted_include_is_restarted(lab):
    lines = lab.conf.read_text().splitlines(keepends=True)
    nodes = "".join(line for line in lines if line.startswith("NodeName"))
    part = lab.write("nodes.conf", nodes)
    lab.write(lab.conf.name, "".join(lines).replace(nodes, "Include nodes.conf\n"))
    lab.start_afresh()
    lab.reset("baseline", "save", "b")
    lab.start()
    slurmd = lab.pid("slurmd")
    part.unlink()

    lab.reset("--baseline", "b")

    assert lab.pid("slurmd") not in (None, slurmd)
    lab.assert_empty()
    lab.assert_runs_a_job()


@LONG
def test_a_baseline_wakes_a_node_that_was_powered_down_on_request(lab):
    lab.configure("SuspendProgram=/bin/true\nResumeProgram=/bin/true\nSuspendTime=1000")
    lab.reset("baseline", "save", "b")
    lab.submit(state="held")
    lab.scontrol("update", f"nodename={lab.node}", "state=power_down")
    wait_until(lambda: "POWERING_DOWN" in lab.slurm("scontrol", "show", "node"), "the power to go")

    assert "Power is 'down on request'" in lab.reset("--baseline", "b")["drift"][0]

    assert lab.node_state() == "idle"
    lab.assert_runs_a_job()
