"""A baseline covers slurmdbd's accounts, users, QOS and limits."""

import random
import shutil

import pytest

from pbsreset.testing import PrivateScheduler
from tests.labs.slurm import SlurmLab

pytestmark = pytest.mark.real("slurm")
_SHOWN = [
    "association WOPLimits WithRawQOSLevel format=Account,User,Partition,ParentName,Share,QOS,"
    "DefaultQOS,MaxJobs,MaxSubmit,MaxWall,GrpTRES,GrpTRESMins,MaxTRES,GrpJobs,Priority",
    "qos",
    "user",
    "account WithCoordinators",
]
_LIMITS = [
    *("MaxJobs=3", "MaxJobs=-1", "MaxSubmitJobs=7", "MaxWall=1-02:03", "MaxWall=-1", "GrpJobs=0"),
    *("GrpTRES=cpu=4,mem=1536M", "GrpTRES=node=2", "GrpTRESMins=cpu=5000,mem=4096", "Priority=5"),
    "MaxTRESPerJob=cpu=2048",
]
_OF_A_QOS = [
    *("Flags=DenyOnLimit,NoDecay", "Flags+=NoReserve", "GraceTime=90", "UsageFactor=0.5"),
    *("PreemptMode=requeue", "Preempt=q1", "PreemptExemptTime=2:30", "UsageThreshold=0.25"),
    *("MaxTRESPerUser=cpu=3", "MinTRESPerJob=cpu=1", "MaxJobsAccruePerUser=2", "LimitFactor=2"),
    *("MaxSubmitJobsPerAccount=4", "Description=two | words", "MinPrioThresh=3"),
]
_OF_AN_ASSOCIATION = [
    *("Fairshare=9", "Fairshare=parent", "QOS=q1,q2", "QOS+=q2", "QOS-=normal", "QOS=normal,q1"),
    *("DefaultQOS=q1", "DefaultQOS=normal"),
]


@pytest.fixture(scope="module")
def accounted():
    """One Slurm for all these tests, since the usual lab's has no accounting."""
    with PrivateScheduler("slurm"):
        lab = SlurmLab()
        try:
            if "slurmdbd" not in (lab.setting("AccountingStorageType") or ""):
                pytest.skip("needs slurmdbd and MariaDB")
            lab.reset("baseline", "save", "first")
            yield lab
        finally:
            shutil.rmtree(lab.scratch)


@pytest.fixture
def lab(accounted):
    yield accounted
    accounted.reset("--baseline", "first")


def sacctmgr(lab, *words, check=True):
    return lab.slurm("sacctmgr", "-inP", *words, check=check)


def shown(lab):
    return [sorted(sacctmgr(lab, "show", *words.split()).splitlines()) for words in _SHOWN]


def test_what_a_test_added_is_drift_and_goes(lab):
    before = shown(lab)
    sacctmgr(lab, "add", "qos", "fast", "MaxWall=5")
    sacctmgr(lab, "add", "account", "physics", "QOS=fast")
    sacctmgr(lab, "add", "user", lab.user, "account=physics")
    sacctmgr(lab, "modify", "qos", "normal", "set", "MaxJobsPerUser=1")
    lab.submit(state="held", options=["--account=physics"])

    drift = lab.reset("--baseline", "first")["drift"]

    added = "qos fast", "account physics", f"association physics {lab.user}"
    assert {f"{section}: added" for section in added} < set(drift)
    assert "qos normal: MaxJobsPerUser is '1', was unset" in drift
    assert shown(lab) == before


@pytest.mark.long
def test_accounts_that_were_added_to_a_file_by_hand_are_made(lab):
    file = lab.scratch / "baseline"
    lab.reset("baseline", "export", "first", file)
    added = """
[qos Short]
maxwall = 90
Flags = NoDecay, DenyOnLimit
MaxTRESPerUser = mem=2G, CPU=4

[association physics]
QOS = short,normal

[association optics]
Parent = physics

[association optics carol debug]
MaxJobs = 2
"""
    file.write_text(file.read_text() + added)
    lab.reset("baseline", "import", "edited", file)

    lab.reset("--baseline", "edited")

    qos = sacctmgr(lab, "show", "qos", "short", "format=MaxWall,Flags,MaxTRESPerUser")
    assert qos == "01:30:00|DenyOnLimit,NoDecay|cpu=4,mem=2G\n"
    form = "format=Account,Partition,MaxJobs,QOS"
    assert (
        sacctmgr(lab, "show", "association", "user=carol", form) == "optics|debug|2|normal,short\n"
    )


def random_order(chance):
    """Some are refused, as one for an account that is not there."""
    account, other = chance.sample(["a1", "a2", "a3"], 2)
    user, qos = chance.choice(["u1", "u2"]), chance.choice(["q1", "q2"])
    limit = chance.choice(_LIMITS + _OF_AN_ASSOCIATION)
    return chance.choice(
        [
            ["add", "qos", qos],
            ["add", "account", account, f"parent={chance.choice(['root', other])}"],
            ["add", "user", user, f"account={account}"],
            ["add", "user", user, f"account={account}", "partition=debug"],
            ["add", "coordinator", f"account={account}", f"names={user}"],
            ["modify", "qos", qos, "set", *chance.sample(_LIMITS + _OF_A_QOS, 4)],
            ["modify", "qos", "normal", "set", *chance.sample(_OF_A_QOS, 2)],
            ["modify", "account", chance.choice([account, "root"]), "set", limit],
            ["modify", "account", account, "set", *chance.sample(_LIMITS + _OF_AN_ASSOCIATION, 3)],
            ["modify", "account", account, "set", f"parent={other}"],
            ["modify", "account", account, "set", "Description=a|b", "Organization=x y"],
            ["modify", "user", user, f"account={account}", "set", limit],
            ["modify", "user", user, "set", f"DefaultAccount={account}"],
            ["modify", "user", user, "set", "AdminLevel=Operator"],
            ["delete", "user", user, f"account={account}"],
            ["delete", *chance.choice([("qos", qos), ("account", account), ("user", user)])],
        ]
    )


@pytest.mark.long
@pytest.mark.parametrize("seed", range(6))
def test_any_changes_are_undone_through_an_export(lab, seed):
    chance, first, file = random.Random(seed), shown(lab), lab.scratch / "baseline"
    sacctmgr(lab, "add", "qos", "q1,q2")
    sacctmgr(lab, "add", "account", "a1,a2")
    sacctmgr(lab, "add", "user", "u1", "account=a1")
    for _ in range(25):
        sacctmgr(lab, *random_order(chance), check=False)
    # A user who has lost the default account's association cannot be left without one again.
    for user in sacctmgr(lab, "show", "user", "format=User,DefaultAccount").split():
        if user.endswith("|"):
            sacctmgr(lab, "delete", "user", user[:-1])
    saved = shown(lab)
    lab.reset("baseline", "save", "mixed")
    lab.reset("baseline", "export", "mixed", file)
    lab.reset("baseline", "import", "copy", file)
    for _ in range(25):
        sacctmgr(lab, *random_order(chance), check=False)

    for name, wanted in (("mixed", saved), ("first", first), ("copy", saved)):
        lab.reset("--baseline", name)
        assert shown(lab) == wanted
