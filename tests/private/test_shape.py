"""The options that shape a private scheduler: what they take, and that every front end has them."""

import dataclasses
import inspect
import random

import pytest

from pbsreset import UsageError
from pbsreset.plugin import PrivatePlace
from pbsreset.private import shape
from pbsreset.testing import PrivateScheduler


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        (2, ["node1", "node2"]),
        (" 2 ", ["node1", "node2"]),
        ("nid[00-02]", ["nid00", "nid01", "nid02"]),
        ("login, c[8-9,12]", ["login", "c8", "c9", "c12"]),
        ("a b", ["a", "b"]),
        (["gpu-1", "c[1-2]"], ["gpu-1", "c1", "c2"]),
    ],
)
def test_nodes_are_a_number_or_names(given, wanted):
    assert shape.checked({"nodes": given}) == {"nodes": wanted}


def test_defaults_are_left_out_so_that_every_scheduler_takes_them():
    assert shape.checked({"cpus": None, "gpus": 0, "accounting": True}) == {}


@pytest.mark.parametrize(
    ("name", "given", "said"),
    [
        ("nodes", "0", "from 1 to 256"),
        ("nodes", "-1", "from 1 to 256"),
        ("nodes", True, "from 1 to 256"),
        ("nodes", "", "from 1 to 256 names"),
        ("nodes", "n[1-257]", "from 1 to 256 names"),
        ("nodes", "n[1-999999999999]", "from 1 to 256 names"),
        ("nodes", "n[1-3", "names such as"),
        ("nodes", "n[3-1]", "names such as"),
        ("nodes", "n[a-c]", "names such as"),
        ("nodes", 2.5, "names such as"),
        ("nodes", "2.5", "begin with a letter"),
        ("nodes", "1,2", "begin with a letter"),
        ("nodes", "n1,n[1-2]", "n1 twice"),
        ("nodes", "Default", "meaning of its own"),
        ("nodes", "../up", "letters, digits"),
        ("partitions", "a\nProlog=/bin/false", "letters, digits"),
        ("partitions", "a,a", "a twice"),
        ("gpus", 65, "from 0 to 64"),
        ("cpus", "8", "from 1 to 1024"),
        ("accounting", "false", "True or False"),
    ],
)
def test_a_bad_value_is_named(name, given, said):
    with pytest.raises(UsageError, match=f"^--{name} .*{said}"):
        PrivateScheduler(**{name: given})


def test_any_text_gives_plain_distinct_names_or_a_usage_error():
    chance, accepted = random.Random(1), 0
    for _ in range(5000):
        text = "".join(chance.choices([*"ab01[]-, =\n/#", "[0-2]", "n"], k=chance.randint(1, 6)))
        try:
            names = shape.checked({"nodes": text})["nodes"]
        except UsageError:
            continue
        accepted += 1
        assert not set("".join(names)) & set("[], =\n/#"), text
        assert shape.checked({"nodes": names})["nodes"] == names == list(dict.fromkeys(names))
    assert accepted > 100


def test_each_option_is_an_argument_and_reaches_the_plugin():
    arguments = inspect.signature(PrivateScheduler).parameters
    assert shape.OPTIONS.keys() <= arguments.keys()
    fields = {field.name for field in dataclasses.fields(PrivatePlace)}
    assert shape.OPTIONS.keys() - fields == {"ssh"}, "only the login is the core's to start"
