"""What follows from the text of a slurm.conf, with no Slurm installed."""

import pytest

from pbsreset.schedulers.slurm import definitions, runtime

FILES = {
    "slurm.conf": "ClusterName=Lab\ninclude /etc/slurm/%c/*.conf\nInclude slurm.conf\n",
    "lab/a.conf": "NodeName=DEFAULT Weight=5\r\nnodename=n[1-2] \\\n Feature=big # Gres=gpu:1\n",
    "lab/b.conf": (
        'NodeName=later State=FUTURE\nNodeName=n3 Gres=gpu:2\nDownNodes=n3 Reason="a fan"\n'
        "NodeSet=bigs Feature=big\nPartitionName=a Nodes=bigs Default=yes\n"
        "PartitionName=b Nodes=n3 Default=YES"
    ),
}


def implied(files, known=()):
    lines = definitions.inlined("slurm.conf", files["slurm.conf"], definitions.among(files))
    return definitions.implied(definitions.Definitions(lines), "22.05.8", dict(known))


def test_includes_defaults_and_node_sets_are_followed():
    found = implied(FILES)

    big = {"State": "UP", "Weight": "5", "AvailableFeatures": "big", "ActiveFeatures": "big"}
    assert found["node n1"] == found["node n2"] == big and "node later" not in found
    assert found["node n3"] == {"State": "DOWN", "Weight": "5", "Reason": "a fan", "Gres": "gpu:2"}
    partitions = [found[f"partition {name}"] for name in "ab"]
    assert [(one["Nodes"], one["Default"]) for one in partitions] == [
        ("n1,n2", "NO"),
        ("n3", "YES"),
    ]


def test_a_value_is_spelled_as_slurm_has_shown_it_only_if_it_means_the_same():
    shown = {"Nodes": "n[1-2]", "MaxCPUsPerSocket": "UNLIMITED", "MaxTime": "00:05:00"}

    found = implied(FILES, {"partition a": shown, "partition b": {"Nodes": "n[2-3]"}})

    assert {key: found["partition a"][key] for key in shown} == shown | {"MaxTime": "UNLIMITED"}
    assert found["partition b"]["Nodes"] == "n3"


@pytest.mark.parametrize(
    ("typed", "shown"),
    [
        ("90", "01:30:00"),
        ("1:01", "00:02:00"),
        ("48:00:00", "2-00:00:00"),
        ("2-0", "2-00:00:00"),
        ("1-2:3", "1-02:03:00"),
        ("infinite", "UNLIMITED"),
    ],
)
def test_a_time_limit_is_read_as_slurm_reads_it(typed, shown):
    found = implied({"slurm.conf": f"PartitionName=p MaxTime={typed}"})
    assert found["partition p"]["MaxTime"] == shown


def test_a_section_with_the_other_form_of_a_limit_replaces_that_of_the_file():
    from_file = implied({"slurm.conf": "PartitionName=p DefMemPerNode=9"})["partition p"]
    typed = from_file | {"defmempercpu": "4", "DenyAccounts": "x"}

    shown = definitions.as_shown("partition p", typed, from_file)

    assert (shown["DefMemPerCPU"], shown["DenyAccounts"]) == ("4", "x")
    assert not shown.keys() & {"DefMemPerNode", "AllowAccounts"}


@pytest.mark.parametrize(
    ("key", "wanted", "present"),
    [("Gres", "gpu:2", "gpu:3(S:0)"), ("ExclusiveTopo", None, "YES"), ("Alternate", None, "b")],
)
def test_real_differences_stay(key, wanted, present):
    assert not runtime.means_the_same(key, wanted, present)


@pytest.mark.parametrize(
    ("typed", "shown"),
    [("gpu", "gpu:1(S:0,1)"), ("shard:6", "shard:a:2,shard:b:4"), ("disk:2048", "disk:2K")],
)
def test_gres_are_the_same_however_slurmd_spells_them(typed, shown):
    assert runtime.means_the_same("Gres", typed, shown)
