"""What a private Slurm takes from another's baseline, with no Slurm installed."""

import os
import re

import pytest

from pbsreset.plugin import Mistake
from pbsreset.schedulers.slurm import confinement
from pbsreset.schedulers.slurm.onhost.conf import Conf

HOST = os.uname().nodename.partition(".")[0]
OWN = f"SlurmdPort=7000\nStateSaveLocation=/own\nNodeName={HOST} NodeAddr=127.0.0.1 CPUs=4\n"
FOREIGN = [
    "NodeName=far[1-4] CPUs=8",
    "NodeName=localhost NodeAddr=far1",
    "NodeName=DEFAULT Port=6818",
    "AccountingStorageType=accounting_storage/slurmdbd",
    "AccountingStorageExternalHost=far",
    "JobCompType=jobcomp/filetxt",
    "JobCompType=jobcomp/mysql JobCompLoc=jobs",
    "JobCompLoc=/var/log/jobs",
    'MinJobAge=2 slurmschedlogfile = "/var/log/sched"',
    "PlugStackConfig=/etc/slurm/plugstack.conf",
    "Include /etc/slurm/nodes.conf",
    "INCLUDE ../nodes.conf",
    "BackupController=far",
    "MinJobAge=2 StateSaveLocation=/var/spool/slurm",
]


@pytest.fixture
def own(tmp_path):
    (tmp_path / "slurm.conf").write_text(OWN)
    return Conf(str(tmp_path / "slurm.conf"))


@pytest.mark.parametrize("name", ["slurm.conf", "included.txt"])
@pytest.mark.parametrize("line", FOREIGN)
def test_a_line_that_leads_to_another_cluster_is_quoted(own, name, line):
    with pytest.raises(Mistake, match=re.escape(repr(line))):
        confinement.check(own, {f"file h {name}": {"content": f"{OWN}  {line} # why\r\n"}})


@pytest.mark.parametrize(
    ("name", "values"), [("/etc/slurm/nodes.conf", {}), ("slurm.conf", {"link": "/etc/slurm.conf"})]
)
def test_it_has_no_file_outside_its_folder(own, name, values):
    with pytest.raises(Mistake, match="outside its folder"):
        confinement.check(own, {f"file h {name}": values})


def test_its_node_is_given_no_other_hosts_address(own):
    with pytest.raises(Mistake, match="NodeAddr=far1"):
        confinement.check(own, {f"node {HOST}": {"State": "UP", "NodeAddr": "far1"}})


def test_what_stays_inside_is_taken_as_it_is(own):
    harmless = (
        "AccountingStorageType=accounting_storage/none\n#JobCompLoc=/var/log/jobs\nInclude more\n"
        f"JobCompType=jobcomp/filetxt\nJobCompLoc={own.folder}/state/jobs\nNodeName=DEFAULT CPUs=2"
    )
    wanted = {
        "file h slurm.conf": {"content": OWN + harmless},
        "file h gres.conf": {"content": "NodeName=far1 Name=gpu"},
    }
    assert confinement.check(own, wanted) == wanted
