"""slurmdbd's rows as sections: how they are read, checked in a file, and turned into commands."""

import random

import pytest

from pbsreset.plugin import Mistake, SchedulerError
from pbsreset.schedulers.slurm.accounts import orders, sections

NEW = {
    "qos normal": {"Description": "normal qos default"},
    "account root": {"Organization": "root", "Description": "default root account"},
    "user root": {"DefaultAccount": "root", "AdminLevel": "Administrator"},
    "association root": {"QOS": "normal"},
    "association root root": {},
}
NO_ANSWERS = dict.fromkeys(sections.KINDS, "")


@pytest.mark.parametrize(
    ("key", "typed", "normal"),
    [
        ("MaxWall", "90", "01:30:00"),
        ("MaxWall", "1:30", "00:02:00"),
        ("MaxWall", "2-3", "2-03:00:00"),
        ("GrpWall", "25:00:00", "1-01:00:00"),
        ("GraceTime", "00:01:30", "90"),
        ("GraceTime", "90", "90"),
        ("PreemptExemptTime", "2:30", "00:02:30"),
        ("GrpTRES", "mem=1.5G, CPU=2K,node=-1", "cpu=2048,mem=1536M"),
        ("UsageFactor", "0.500000", "0.5"),
        ("UsageFactor", "1.0", None),
        ("Priority", "100", "100"),
        ("GrpJobs", "0", "0"),
        ("GrpJobs", "-1", None),
        ("Flags", "NoDecay, DenyOnLimit", "denyonlimit,nodecay"),
        ("Description", "Bob's", "bob`s"),
    ],
)
def test_a_value_has_one_spelling(key, typed, normal):
    checked = sections.checked({"qos Short": {key.upper(): typed}}, NEW)

    assert checked["qos short"].get(key) == normal
    assert sections.checked(checked, NEW) == checked


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"qos a": {"MaxWal": "1"}}, "MaxWal is no setting"),
        ({"qos a": {"MaxWall": "soon"}}, "MaxWall must be a time"),
        ({"qos a": {"GrpTRES": "4"}}, "like cpu=4"),
        ({"qos a": {"Priority": "1 where name=b"}}, "must be a number"),
        ({"user a": {"AdminLevel": "king"}}, "None, Operator or Administrator"),
        ({"account a,b": {}}, "no comma"),
        ({"account": {}}, r"write \[account NAME\]"),
        ({"association a 'b": {}}, "ACCOUNT"),
        ({"qos a": {}, "qos A": {}}, "twice"),
        ({"association a": {"QOS": "+gone"}}, r"no \[qos gone\]"),
        ({"association a": {"Parent": "gone"}}, r"no \[association gone\]"),
        ({"association a": {"Parent": "b"}, "association b": {"Parent": "a"}}, "circle"),
    ],
)
def test_a_mistake_is_named(given, cause):
    with pytest.raises(Mistake, match=cause):
        sections.checked(given, NEW)


def test_an_association_implies_its_account_and_user_and_spares_what_slurm_made():
    checked = sections.checked({"association physics alice": {}}, NEW)

    assert checked == NEW | {
        "association physics alice": {},
        "association physics": {"Parent": "root"},
        "account physics": {"Organization": "physics", "Description": "physics"},
        "user alice": {"DefaultAccount": "physics"},
    }


@pytest.mark.parametrize("seed", range(20))
def test_a_text_cannot_forge_a_row(seed):
    chance = random.Random(seed)
    pieces = ["|", "\n", " ", "x", "forged||o|forged|d|forged\n"]
    texts = {
        f"account a{number}": {
            key: "x" + "".join(chance.choices(pieces, k=6)) for key in sections.TEXTS
        }
        for number in range(4)
    }
    answer = "".join(
        f"{name[8:]}||{one['Organization']}|{name[8:]}|{one['Description']}|{name[8:]}\n"
        for name, one in texts.items()
    )

    assert sections.parse(NO_ANSWERS | {"account": answer}, "here").ours == texts


def test_an_answer_that_cannot_be_read_is_not_taken_for_none():
    with pytest.raises(SchedulerError, match="cannot read this user"):
        sections.parse(NO_ANSWERS | {"user": "something else\n"}, "here")


def random_sections(chance):
    names = [(chance.choice("abc"), chance.choice(["", "u", "v"])) for _ in range(5)]
    given = {sections.association(*one): {"MaxJobs": chance.choice("12")} for one in names}
    return sections.checked(given, NEW)


@pytest.mark.parametrize("seed", range(50))
def test_only_what_is_not_wanted_is_deleted_on_all_clusters(seed):
    chance = random.Random(seed)
    wanted, present = random_sections(chance), random_sections(chance)
    planners = orders.additions, orders.changes, orders.removals

    planned = [words for plan in planners for words in plan(wanted, present, "here")]

    assert not [words for plan in planners for words in plan(wanted, wanted, "here")]
    for verb, kind, *rest in (words for words in planned if "cluster=here" not in words):
        assert (verb, rest[0]) == ("delete", "where")
        names = rest[1].removeprefix("name=").split(",")
        assert {f"{kind} {name}" for name in names} <= present.keys() - wanted.keys()
