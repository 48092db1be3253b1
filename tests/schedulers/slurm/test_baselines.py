"""Baselines undo changes to files and by scontrol, live and cold."""

import re
import sys

import pytest

pytestmark = pytest.mark.real("slurm")
ROUTES = [["--strategy", "fast-kill"], ["--strategy", "restore"]]
_LAYERED_SUITE = """
import os
from subprocess import check_output
import pytest

@pytest.fixture(scope="module")
def job(clean_pbs_module):
    return check_output(["sbatch", "--parsable", "--hold", "--wrap", "true"])

def test_edit(job):
    with open(os.environ["SLURM_CONF"], "a") as file:
        file.write("MinJobAge=123\\n")

def test_after(job):
    assert check_output(["squeue", "-ho", "%A"]) == job
"""


@pytest.fixture(autouse=True)
def _own_state_directory(lab):
    (lab.scratch / "state").mkdir(mode=0o700)
    lab.environment["PBSRESET_STATE_DIR"] = str(lab.scratch / "state")


def update_node(lab, *words):
    lab.scontrol("update", f"nodename={lab.node}", *words)


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: route[1])
def test_what_scontrol_changed_is_undone(lab, route):
    lab.scontrol("create", "partitionname=saved", f"nodes={lab.node}", "MaxTime=5", "Hidden=yes")
    update_node(lab, "Weight=3", "Comment=as saved")
    saved = lab.configuration()
    lab.reset("baseline", "save", "b")
    lab.scontrol("delete", "partitionname=saved")
    lab.scontrol("create", "partitionname=new", "Default=YES")
    lab.scontrol("update", "partitionname=debug", "DefaultTime=9", "DenyAccounts=x", "State=DRAIN")
    update_node(lab, "State=DRAIN", "Reason=test", "Weight=8", "AvailableFeatures=f", "Comment=")
    lab.scontrol("setdebugflags", "+steps")
    drift = lab.pbsreset("baseline", "diff", "b").out
    assert "partition saved: removed" in drift and "Weight is '8', was '3'" in drift

    assert lab.reset("--baseline", "b", *route)["warnings"] == []

    assert lab.configuration() == saved
    lab.assert_runs_a_job()


def test_plain_changes_are_undone_with_no_restart(lab):
    update_node(lab, "State=DRAIN", "Reason=kept")
    saved, server = lab.configuration(), lab.pid("slurmctld")
    lab.reset("baseline", "save", "b")
    lab.change_configuration()
    update_node(lab, "State=UNDRAIN")

    lab.reset("--baseline", "b")

    assert (lab.configuration(), lab.pid("slurmctld")) == (saved, server)


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: route[1])
def test_files_and_their_includes_are_put_back_and_into_force(lab, route):
    part = lab.write("part.conf", "MinJobAge=200\n")
    lab.configure("Include part.conf")
    saved = lab.configuration()
    lab.reset("baseline", "save", "b")
    theirs = lab.script("PartitionName=extra Nodes=ALL")
    part.write_text(f"MinJobAge=100\nInclude {theirs}\n")
    lab.write("gres.conf", "")
    lab.scontrol("reconfigure")

    lab.reset("--baseline", "b", *route)

    assert lab.configuration() == saved and theirs.exists()
    lab.assert_runs_a_job()


def test_a_file_that_killed_slurmctld_is_refused_by_a_wipe_and_mended_by_a_baseline(lab):
    saved = lab.configuration()
    lab.reset("baseline", "save", "b")
    lab.write("slurm.conf", lab.conf.read_text() + "NoSuchKey=1\n")
    lab.kill("slurmctld")
    slurmd = lab.pid("slurmd")

    outcome = lab.pbsreset("--strategy", "wipe")
    assert (outcome.code, lab.pid("slurmd")) == (3, slurmd) and "NoSuchKey" in outcome.err

    lab.reset("--baseline", "b")
    assert lab.configuration() == saved


def test_an_exported_baseline_comes_back(lab):
    lab.change_configuration()
    saved, file = lab.configuration(), lab.scratch / "exported"
    lab.reset("baseline", "save", "b")
    lab.reset("baseline", "export", "b", file)
    lab.start_afresh()

    lab.reset("baseline", "import", "again", file)
    lab.reset("--baseline", "again")

    assert lab.configuration() == saved
    assert "SlurmctldPidFile" not in file.read_text()


def exported(lab):
    file = lab.scratch / "exported"
    lab.reset("baseline", "save", "b")
    lab.reset("baseline", "export", "b", file)
    return file


_EDITED = """\
GresTypes=widget
SlurmctldDebug=4
PartitionName=DEFAULT DefaultTime=5 Priority=3
PartitionName=long Nodes={{host}} MaxTime=1-2 DefMemPerCPU=1 DenyQos=All Shared=force Hidden=1
PartitionName=gpu Nodes=ALL MaxTime=90:30 DefMemPerGPU=5 DefCpuPerGPU=1 MaxNodes=infinite
"""


def test_edits_to_the_lines_of_an_exported_slurm_conf_take_effect(lab):
    lab.scontrol("update", "partitionname=debug", "MinNodes=1")
    file = exported(lab)
    text = file.read_text().replace("PartitionName=debug ", "PartitionName=debug MaxTime=30 ")
    text = text.replace("NodeName={{host}} ", "NodeName={{host}} Gres=widget:2 Feature=fast ")
    added = "".join(f"    | {line}\n" for line in _EDITED.splitlines())
    file.write_text(re.sub(r".*PartitionName=parked.*\n", lambda line: added, text))
    lab.write("slurm.conf", lab.conf.read_text())

    lab.reset("baseline", "import", "edited", file)
    lab.reset("--baseline", "edited")

    assert lab.slurm("sinfo", "-aho", "%R %l %G %f").splitlines() == [
        "debug 30:00 widget:2 fast",
        "long 1-02:00:00 widget:2 fast",
        "gpu 1:31:00 widget:2 fast",
    ]
    assert "MinNodes=1" in lab.slurm("scontrol", "show", "partition", "debug")
    lab.scontrol("update", "partitionname=long", "MaxTime=5")
    (difference,) = lab.pbsreset("baseline", "diff", "edited").out.splitlines()
    assert "long" in difference and "MaxTime" in difference


def test_a_continued_line_is_exported_as_one_and_a_faulty_file_is_refused(lab):
    lab.write("slurm.conf", lab.conf.read_text().replace("FirstJobId=", "FirstJobId=\\ # own\n+"))
    lab.configure("MinJobAge=\\\n4343")
    file = exported(lab)
    text = file.read_text()
    assert "| +" not in text and "| 4343" in text
    lab.reset("baseline", "import", "again", file)
    assert lab.pbsreset("baseline", "diff", "again").code == 0

    mistakes = {
        text.replace("MinJobAge=\\", "MinJobAge=1"): "'4343' is not KEY=VALUE",
        "format = 1\n[file {{host}} gres.conf]\n": "there is no [file {{host}} slurm.conf]",
        "format = 1\n[file {{host}} slurm.conf]\n": "there is no node",
    }
    for typed, message in mistakes.items():
        file.write_text(typed)
        outcome = lab.pbsreset("baseline", "import", "bad", file)
        assert outcome.code == 3 and message in outcome.err


@pytest.mark.thorough
@pytest.mark.parametrize("line", ["NoSuchKey=1", "SchedulerType=sched/nope"])
def test_files_that_slurm_cannot_use_are_taken_back(lab, line):
    lab.configure("MinJobAge=4343")
    file = exported(lab)
    file.write_text(file.read_text().replace("MinJobAge=4343", line))
    lab.reset("baseline", "import", "bad", file)
    lab.change_configuration()
    before = lab.configuration()

    outcome = lab.pbsreset("--baseline", "bad")

    assert outcome.code == 1 and "earlier files again" in outcome.err
    assert lab.configuration() == before
    lab.assert_runs_a_job()


def test_a_layers_job_outlasts_the_restart_that_undoes_an_edit(lab):
    saved = lab.configuration()
    (lab.scratch / "test_it.py").write_text(_LAYERED_SUITE)

    lab.run(sys.executable, "-m", "pytest", "-o", "pbsreset_scheduler=slurm", "test_it.py")

    assert lab.configuration() == saved
    lab.assert_empty()
