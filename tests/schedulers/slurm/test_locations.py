"""An import keeps this cluster where it is, with no Slurm installed."""

import os

import pytest

from pbsreset.schedulers.slurm import locations
from pbsreset.schedulers.slurm.onhost.conf import Conf
from tests.baselines.test_file_format import exported, file, imported

MAIN, HERE = "file head slurm.conf", os.uname().nodename
LOCAL = [
    "ControlAddr={}",
    "BackupController={0}\nBackupAddr={0}",
    "SlurmctldAddr = {}",
    "MaxJobCount=5 accountingstoragehost={}",
    "JobCompLoc=http://{}:9200/jobs",
]


def conf_of(folder, text):
    (folder / "slurm.conf").write_text(text)
    return Conf(str(folder / "slurm.conf"))


def carried_over(folder, theirs, ours, section=MAIN):
    rules = {"local_lines": {".*": f"(?i){locations.LOCAL_LINE}"}}
    present = {MAIN: file(ours)}
    # Export every line, as the first release did with most of these.
    wanted = imported(exported({MAIN: file(""), section: file(theirs)}), present=present, **rules)
    return locations.kept(conf_of(folder, ours), present, wanted)[section]["content"]


@pytest.mark.parametrize("line", LOCAL)
def test_the_exporters_addresses_stay_behind(tmp_path, line):
    theirs, ours = (f"{line.format(address)}\nMinJobAge=9\n" for address in ("192.0.2.1", "mine"))

    assert sorted(carried_over(tmp_path, theirs, ours).split()) == sorted(ours.split())
    assert carried_over(tmp_path, theirs, ours, "file head more") == "MinJobAge=9\n"


@pytest.mark.parametrize(
    ("theirs", "ours", "wanted"),
    [
        ("n NodeAddr=192.0.2.1 Port=7 CPUs=8", "n", "n CPUs=8"),
        ("n[1-2] CPUs=8", "n[1-2] NodeAddr=a[1-2]", "n[1-2] CPUs=8 NodeAddr=a1,a2"),
        ("x NodeHostname=n NodeAddr=192.0.2.1", "n", "x NodeHostname=n"),
        ("n NodeAddr=a CPUs=8 # why", "n NodeAddr=a", "n NodeAddr=a CPUs=8 # why"),
    ],
)
def test_a_node_keeps_its_address(tmp_path, theirs, ours, wanted):
    texts = (f"NodeName={one}\n" for one in (theirs, ours))
    assert carried_over(tmp_path, *texts) == f"NodeName={wanted}\n"


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("SlurmctldHost={}(192.0.2.1)", "192.0.2.1"),
        ("ControlMachine={}\nControlAddr=192.0.2.1", "192.0.2.1"),
        ("SlurmctldHost={}\nSlurmctldAddr=192.0.2.1", "192.0.2.1"),
        ("SlurmctldHost={}\nControlAddr=192.0.2.1", HERE),
    ],
)
def test_the_controller_is_where_its_address_leads(tmp_path, text, address):
    text = text.format(HERE)
    assert conf_of(tmp_path, text).controller == (HERE, address)
    found = locations.controller_elsewhere({f"file {HERE} slurm.conf": file(text)}, HERE)
    assert found == (None if address == HERE else address)
