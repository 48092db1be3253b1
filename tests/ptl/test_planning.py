"""Which hosts a test gets, which worker takes it, and which shard."""

import random

import pytest

from pbsreset import UsageError
from pbsreset.ptl import arguments, planning
from pbsreset.ptl.planning import HostLayout, Queue, TestClass


def suite(tests, is_divisible=True, **requirements):
    return TestClass("file.py", list(tests), requirements, is_divisible)


def members(classes):
    return [(name, test) for name, one in classes.items() for test in one.tests]


@pytest.mark.parametrize(
    ("needs", "count", "parameters"),
    [
        ({}, 1, []),
        ({"num_moms": 3}, 3, ["moms=a:b:c"]),
        ({"no_mom_on_server": True}, 2, ["moms=b"]),
        ({"num_moms": 2, "num_comms": 2}, 3, ["moms=a:b", "comms=a:c"]),
        ({"no_comm_on_server": True}, 2, ["comms=b"]),
        ({"num_moms": 2, "num_servers": 2}, 1, []),
        ({"num_moms": 10**6}, 1, []),
    ],
)
def test_a_test_gets_the_hosts_that_its_requirements_ask_for(needs, count, parameters):
    layout = suite("x", x=needs).layout_for("x")
    assert (layout.count, layout.parameters("abcd")) == (count, parameters)


def test_a_test_has_the_same_hosts_alone_as_with_its_class():
    needs = {"x": {"num_moms": 2}, "y": {"num_moms": 3}}
    assert suite("x", **needs).layout_for("x") == suite("xy", **needs).layout_for("x")


@pytest.mark.parametrize(
    ("count", "parameters", "hosts"),
    [
        (None, "x=1", None),
        (2, "x=1", 2),
        (None, "moms=ptlhost2:ptlhost@/etc/pbs.conf", 3),
        (4, "x=1, server=ptlhost", 4),
    ],
)
def test_hosts_that_the_user_counts_or_names_are_made(count, parameters, hosts):
    layout = planning.chosen_layout(count, arguments.parse(["-p", parameters]).named_hosts)
    assert (layout and layout.count) == hosts


@pytest.mark.parametrize(("count", "name"), [(None, "node7"), (2, "ptlhost2")])
def test_a_host_that_will_not_exist_is_refused(count, name):
    with pytest.raises(UsageError, match=f"'{name}', but the tests run on ptlhost to"):
        planning.chosen_layout(count, ["ptlhost", name])


def test_no_class_pays_for_anothers_hosts_unless_a_number_is_given():
    classes = {"A": suite("x", x={"num_moms": 3}), "B": suite("x")}
    for given, counts in ((None, [3, 1]), (HostLayout(range(2)), [2, 2])):
        queue = Queue(members(classes), classes, {}, given)
        assert [group.layout.count for group in queue.groups] == counts


@pytest.mark.parametrize(
    ("is_divisible", "seconds", "workers"), [(True, 60, 4), (False, 60, 1), (True, 0.5, 1)]
)
def test_a_class_is_spread_only_if_that_is_safe_and_quicker(is_divisible, seconds, workers):
    classes = {"A": suite("wxyz", is_divisible)}
    queue = Queue(members(classes), classes, {f"A.{test}": seconds for test in "wxyz"})
    assert len(list(iter(lambda: queue.join(None), None))) == workers


def test_the_longest_test_begins_first():
    classes = {"A": suite("xy"), "B": suite("xy")}
    queue = Queue(members(classes), classes, {"A.x": 20, "A.y": 20, "B.x": 1, "B.y": 300})
    queue.put_long_tests_first()
    group, test = queue.join(None)
    assert (group.suite, test) == ("B", "y")


def test_a_test_without_a_time_counts_as_long_as_it_says_it_waits():
    classes = {"A": TestClass("file.py", list("wxyz"), {}, True, {"y": 60, "z": 900})}
    queue = Queue(members(classes), classes, {"A.z": 3})
    queue.put_long_tests_first()
    assert queue.join(None)[1] == "y"
    assert {("A", "y")} in planning.shards(members(classes), classes, {"A.z": 3}, 2)


@pytest.mark.parametrize("seed", range(25))
def test_shards_hold_each_test_once_and_take_about_as_long(seed):
    chance = random.Random(seed)
    classes = {
        f"C{number}": suite(map(str, range(chance.randint(1, 30))), chance.random() < 0.8)
        for number in range(chance.randint(1, 40))
    }
    chosen, count = members(classes), chance.randint(1, 12)
    times = {".".join(test): chance.expovariate(1 / 20) for test in chosen}

    def seconds(tests):
        return sum(times[".".join(test)] for test in tests)

    parts = planning.shards(chosen, classes, times, count)
    assert sorted(test for part in parts for test in part) == sorted(chosen)
    assert parts == planning.shards(chance.sample(chosen, len(chosen)), classes, times, count)
    whole = [members({name: one}) for name, one in classes.items() if not one.is_divisible]
    assert all(any(part >= set(tests) for part in parts) for tests in whole)
    loads = list(map(seconds, parts))
    largest_piece = max(sum(loads) / count / 4, *times.values(), *map(seconds, whole))
    assert max(loads) - min(loads) <= largest_piece + 1e-6


@pytest.mark.parametrize("text", ["0/4", "5/4", "2", "1/0", "a/b", "-1/2", "1/99999", ""])
def test_a_shard_that_does_not_exist_is_refused(text):
    with pytest.raises(UsageError, match="K/N"):
        planning.parse_shard(text)
