"""A private Slurm as a small copy of a site."""

import random
import re
import sys

import pytest

from pbsreset import Refused
from pbsreset.plugin import SchedulerContext
from pbsreset.plugin.model import Request
from pbsreset.schedulers.slurm.private import site_keys, site_nodes
from pbsreset.schedulers.slurm.private.site import SmallCopy

SITE = """\
ClusterName=campus
SlurmctldHost=head1
SlurmctldHost=head2
SlurmUser=slurm
ProctrackType=proctrack/cgroup
TaskPlugin=task/affinity,task/cgroup
PrologFlags=X11
TopologyPlugin=topology/tree
SelectType=select/cons_res
SelectTypeParameters=CR_Core_Memory
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=db1
AccountingStorageEnforce=associations,qos
AccountingStorageTRES=gres/gpu,ic/ofed
JobSubmitPlugins=lua,vendors
GresTypes=gpu,scratch
Licenses=solver:2
HealthCheckInterval=1
SuspendTime=1
EnforcePartLimits=ALL
Include /etc/campus/slurm/nodes.conf
"""
NODES = """\
NodeName=DEFAULT Sockets=2 CoresPerSocket=32 RealMemory=256000
NodeName=c[001-400] NodeAddr=192.0.2.[1-200],198.51.100.[1-200] Features=milan State=CLOUD
NodeName=g[01-20] Gres=gpu:4,scratch:1T MemSpecLimit=6000
PartitionName=short Nodes=c[001-400] MaxTime=1:00:00 Default=YES AllowQos=quick AllocNodes=login1
PartitionName=gpu Nodes=g[01-20] MaxTime=2-0 QOS=gpus AllowGroups=no-such-group \\
    PriorityTier=5 TRESBillingWeights="CPU=1,GRES/gpu=9,IC/ofed=1"
"""
FILTER = """\
function slurm_job_submit(job, partitions, uid)
    if job.name == "bad" then slurm.log_user("no {{host}}"); return slurm.ERROR end
    return slurm.SUCCESS
end
function slurm_job_modify() return slurm.SUCCESS end
"""
CHECKS = """
sinfo -aho '%R %l %D %c %m %G'
srun -Q -N2 -C milan -L solver printenv SLURMD_NODENAME | sort -u | wc -l
srun -Q -p gpu --gres=gpu:a100:4,scratch:1G printenv CUDA_VISIBLE_DEVICES
for wrong in '-t 2:00:00' '-L solver:3' '-C rome' '-J bad'; do
    sbatch $wrong --wrap true 2>refusal || echo refused
done
grep -o 'no {{host}}' refusal
"$@" baseline diff private
"""
PBSRESET = [sys.executable, "-m", "pbsreset"]


def write_site(folder, lines=""):
    (folder / "slurm.conf").write_text(SITE + lines)
    (folder / "nodes.conf").write_text(NODES)
    (folder / "gres.conf").write_text("NodeName=g[01-20] Name=gpu Type=a100 File=/dev/nvidia[0-3]")
    (folder / "job_submit.lua").write_text(FILTER)
    return folder / "slurm.conf"


def copied(file, **shape):
    return SmallCopy(SchedulerContext(Request()), file, None, shape)


def run_in_copy(lab, baseline, script, *options):
    private = ["private", "--scheduler", "slurm", "--baseline", baseline, *options]
    return lab.run(*PBSRESET, *private, "--", "sh", "-ec", script, "sh", *PBSRESET, user=lab.user)


@pytest.mark.real("slurm")
@pytest.mark.parametrize("options", [["--no-accounting"], pytest.param([], marks=pytest.mark.long)])
def test_a_job_sees_the_sites_rules_and_none_of_its_programs_runs(lab, options):
    program = lab.scratch / "program"
    program.write_text(f"#!/bin/sh\ntouch {lab.scratch}/ran\n")
    program.chmod(0o755)
    lines = "".join(f"{key}={program}\n" for key in [*site_keys.PROGRAMS, "JobCompLoc"])
    file = write_site(lab.scratch, f"{lines}JobCompType=jobcomp/script\n")
    (lab.scratch / "plugstack.conf").write_text(f"required {program}\n")

    outcome = run_in_copy(lab, file, CHECKS, *options)

    assert outcome.out.splitlines() == [
        "short 1:00:00 3 64 256000 (null)",
        "gpu 2-00:00:00 3 64 250000 gpu:a100:4,scratch:1T",
        *("2", "0,1,2,3", *["refused"] * 4, "no {{host}}"),
    ]
    assert not (lab.scratch / "ran").exists()
    for told in ("6 of 420 nodes", "ResumeProgram", "plugstack.conf", "JobSubmitPlugins=vendors"):
        assert told in outcome.err
    assert "JobCompType" in outcome.err


@pytest.mark.real("slurm")
def test_the_shape_options_overrule_an_edited_export(lab):
    file = lab.scratch / "exported"
    lab.run(*lab.command("baseline", "save", "theirs"))
    lab.undo.callback(lab.run, *lab.command("baseline", "delete", "theirs"))
    lab.run(*lab.command("baseline", "export", "theirs", str(file)))
    added = "    | PartitionName=added Nodes=ALL MaxTime=7\n"
    file.write_text(re.sub(r".*PartitionName=debug.*\n", rf"\g<0>{added}", file.read_text()))
    file.chmod(0o644)
    shape = ["--cpus=5", "--nodes=2", "--gpus=1", "--partitions=added,new", "--no-accounting"]

    outcome = run_in_copy(lab, file, "sinfo -aho '%P %l %N %c %G'; srun -QN2 -G2 true", *shape)

    assert outcome.out.splitlines() == [
        "added* 7:00 node[1-2] 5 gpu:1",
        "new infinite node[1-2] 5 gpu:1",
    ]


def test_no_key_that_is_kept_holds_a_host_or_a_path():
    leads_away = re.compile(r".*(host|addr|port|prog(ram)?|log|dir|loc|file|script|pass|user)")
    kept = site_keys.KEPT | site_keys.KEPT_OF_A_NODE | site_keys.KEPT_OF_A_PARTITION
    assert list(filter(leads_away.fullmatch, kept)) == ["exclusiveuser"]


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("=", " = ").replace("\n", " # why\n\n").encode("utf-8-sig"),
        lambda text: b"# caf\xe9\n" + text.encode(),
    ],
)
def test_it_reads_the_same_however_it_was_saved(tmp_path, saved):
    file = write_site(tmp_path)
    file.write_bytes(saved(SITE))
    assert copied(file).nodes == ["c001", "c002", "c003", "g01", "g02", "g03"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("MinJobAg=3", "did you mean MinJobAge"),
        ("PartitionName=p MaxTim=3", "did you mean MaxTime"),
        ("MinJobAge 3", "'MinJobAge 3' is not KEY=VALUE"),
        ("Include gone.conf", "includes gone.conf, which is not there"),
        ("PartitionName=p Nodes=x1", "the node x1, which no line defines"),
        ("NodeName=../x", "no name for a node"),
        ("NodeName=x Gres=gpu:9999", "at most 1,024 GPUs"),
    ],
)
def test_a_mistake_is_named_before_anything_starts(tmp_path, line, message):
    with pytest.raises(Refused, match=message):
        copied(write_site(tmp_path, line))


def test_nodes_that_register_by_themselves_are_made_up(tmp_path):
    file = tmp_path / "slurm.conf"
    file.write_text("MaxNodeCount=9\nNodeSet=big Feature=big\nPartitionName=p Nodes=big")
    assert copied(file).nodes == ["big1", "big2"]


@pytest.mark.parametrize("seed", range(20))
def test_every_kind_of_node_stays_in_every_partition(seed):
    chance = random.Random(seed)
    nodes = {
        f"n{number}": {"cpus": chance.choice("248"), "state": chance.choice(["", "", "DOWN"])}
        for number in range(chance.randrange(1, 600))
    }
    ends = [sorted(chance.choices(range(len(nodes) + 1), k=2)) for _ in range(chance.randrange(6))]
    members = {f"p{number}": list(nodes)[a:b] for number, (a, b) in enumerate(ends)}
    least = {name: chance.randrange(6) for name in members}

    kept = set(site_nodes.chosen(nodes, members, least))

    assert len(kept) <= 64
    for name, listed in members.items():
        usable = [node for node in listed if not nodes[node]["state"]]
        assert {nodes[one]["cpus"] for one in kept & {*usable}} == {
            nodes[one]["cpus"] for one in usable
        }
        assert len(kept & {*listed}) >= min(least[name], len(usable))
