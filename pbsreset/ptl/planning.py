"""Decides which hosts each test gets, which shard it is in, and which worker runs it when."""

from __future__ import annotations

import re
import statistics
import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pbsreset.errors import UsageError
from pbsreset.private.isolation.checks import MOST_HOSTS
from pbsreset.ptl.results import Test

HOST_NAME = "ptlhost"
"""The server's host. The others have a number after that name, from 1."""
MOST_SHARDS = 10_000
# What a test counts as until there is a time to go by.
_GUESSED_SECONDS = 3.0
# What it costs a worker to begin on a class: on the hosts that it has, and on new ones.
_CLASS_SECONDS, _HOST_SECONDS = 2.0, 8.0
# A class that is more than this part of a shard would make the shards uneven.
_LARGEST_PART = 0.25


@dataclass(frozen=True)
class HostLayout:
    """Which hosts PTL is told have a MoM, and which a pbs_comm. Number 0 has the server."""

    moms: range = range(1)
    comms: tuple[int, ...] = (0,)

    @property
    def count(self) -> int:
        return max(*self.moms, *self.comms) + 1

    def parameters(self, names: Sequence[str]) -> list[str]:
        """For PTL's -p, given the hosts' names."""
        roles = {"moms": tuple(self.moms), "comms": self.comms}
        return [
            f"{role}={':'.join(names[number] for number in numbers)}"
            for role, numbers in roles.items()
            if numbers != (0,)
        ]


def chosen_layout(count: int | None, named: Sequence[str]) -> HostLayout | None:
    """The hosts of every class, if the user has given their number or has named some in -p."""
    names = [HOST_NAME, *(f"{HOST_NAME}{number}" for number in range(1, count or MOST_HOSTS))]
    numbers = {"localhost": 0} | {name: number for number, name in enumerate(names)}
    if unknown := [name for name in named if name not in numbers]:
        there = f"{names[0]} to {names[-1]}" if names[1:] else names[0]
        raise UsageError(
            f"the parameters name the host {unknown[0]!r}, but the tests run on {there}; "
            "leave the hosts out, and each class gets those that it asks for"
        )
    count = count or max((numbers[name] + 1 for name in named), default=0)
    return HostLayout(range(count)) if count else None


@dataclass(frozen=True)
class TestClass:
    """What the agent reports of a class that it has loaded."""

    __test__ = False

    file: str
    tests: list[str]
    """The chosen ones, in PTL's order."""
    requirements: dict[str, dict[str, Any]]
    """The effective @requirements of each test that has any, be it chosen or not."""
    is_divisible: bool
    """Whether its tests may run on different hosts."""
    waits: Mapping[str, float] = field(default_factory=dict)
    """The seconds that a test's text says it waits. They count until it has a time."""

    def layout_for(self, test: str) -> HostLayout:
        """It is the same however few of the class's tests are chosen, so a failure repeats."""
        kind = _kind_of_layout(self.requirements.get(test, {}))
        alike = [
            needs
            for needs in self.requirements.values()
            if _kind_of_layout(needs) == kind and _can_be_met(needs)
        ]
        if not alike:
            return HostLayout()
        first_mom, comms, comm_on_server = kind
        moms = range(first_mom, first_mom + max(1, *(needs.get("num_moms", 1) for needs in alike)))
        # Further comms get hosts of their own, since PTL by default wants none beside a MoM.
        further = range(moms.stop, moms.stop + comms - comm_on_server)
        return HostLayout(moms, (*range(comm_on_server), *further))


def _kind_of_layout(needs: Mapping[str, Any]) -> tuple[int, int, int]:
    """A key that is equal for tests that can share hosts. Extra MoMs do a test no harm."""
    first_mom = int(bool(needs.get("no_mom_on_server")))
    return first_mom, max(1, needs.get("num_comms", 1)), int(not needs.get("no_comm_on_server"))


def _can_be_met(needs: Mapping[str, Any]) -> bool:
    """Whether isolated hosts can meet these requirements. If not, PTL skips the test."""
    is_small = needs.get("num_moms", 1) + needs.get("num_comms", 1) < MOST_HOSTS
    return bool(is_small and max(needs.get("num_servers", 1), needs.get("num_clients", 1)) <= 1)


@dataclass(eq=False)
class Group:
    """The tests of one class that need the same hosts."""

    suite: str
    layout: HostLayout
    is_divisible: bool
    waiting: deque[str] = field(default_factory=deque)
    """The tests that no worker has taken."""
    workers: int = 0
    running: dict[str, float] = field(default_factory=dict)
    """When each test began that is running now."""
    durations: list[float] = field(default_factory=list)
    """Of the tests that have ended in this run."""
    is_given_up: bool = False


class Queue:
    """A worker joins a group, and takes its tests one by one. Callers hold one lock around it."""

    def __init__(
        self,
        chosen: Sequence[Test],
        classes: Mapping[str, TestClass],
        times: Mapping[str, float],
        layout: HostLayout | None = None,
    ) -> None:
        """`layout` is for all tests, in place of what they ask for."""
        self._classes, self._times, self._usual = classes, times, _usual_seconds(times)
        groups: dict[tuple[str, HostLayout], Group] = {}
        for suite, test in chosen:
            key = suite, layout or classes[suite].layout_for(test)
            groups.setdefault(key, Group(*key, classes[suite].is_divisible)).waiting.append(test)
        self.groups = list(groups.values())

    @property
    def most_workers(self) -> int:
        return sum(len(group.waiting) if group.is_divisible else 1 for group in self.groups)

    @property
    def is_exhausted(self) -> bool:
        """Whether `join` will never again have a group for a worker."""
        return not any(map(_is_open, self.groups))

    def put_long_tests_first(self) -> None:
        """In classes that will be spread, so that no long test begins when the others are done."""
        for group in self.groups:
            seconds = dict(zip(group.waiting, self._estimates(group)))
            if group.is_divisible and sum(seconds.values()) > 4 * _HOST_SECONDS:
                group.waiting = deque(sorted(seconds, key=seconds.__getitem__, reverse=True))

    def join(
        self, at_hand: HostLayout | None, only_there: bool = False
    ) -> tuple[Group, str] | None:
        """The group that would otherwise end last, and its next test. None if none needs help now.

        `at_hand` are the hosts that the worker has running.
        """
        gains = {}
        for group in filter(_is_open, self.groups):
            is_at_hand, seconds = group.layout == at_hand, self._estimates(group)
            cost = _CLASS_SECONDS if is_at_hand else _HOST_SECONDS
            if (is_at_hand or not only_there) and sum(seconds) >= cost * group.workers:
                gains[group] = max(sum(seconds) / (group.workers + 1), *seconds) - cost
        if not gains:
            return None
        group = max(gains, key=gains.__getitem__)
        group.workers += 1
        return group, group.waiting.popleft()

    def _estimates(self, group: Group) -> list[float]:
        """For each waiting test. A new one is taken to be no quicker than its class's others."""
        elapsed = [time.monotonic() - began for began in group.running.values()]
        unknown = max([statistics.mean(group.durations or [self._usual]), *elapsed])
        waits = self._classes[group.suite].waits
        return [
            self._times.get(f"{group.suite}.{test}", max(unknown, self._usual + waits.get(test, 0)))
            for test in group.waiting
        ]


def _is_open(group: Group) -> bool:
    return bool(group.waiting) and (group.is_divisible or not group.workers)


def _usual_seconds(times: Mapping[str, float]) -> float:
    return statistics.median(times.values() or [_GUESSED_SECONDS])


def parse_shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
    if not (found and 1 <= int(found[1]) <= int(found[2]) <= MOST_SHARDS):
        raise UsageError(
            f"--shard takes K/N, such as 2/8, with K from 1 to N and N up to {MOST_SHARDS}, "
            f"not {text!r}"
        )
    return int(found[1]), int(found[2])


def shards(
    chosen: Iterable[Test], classes: Mapping[str, TestClass], times: Mapping[str, float], count: int
) -> list[set[Test]]:
    """Parts of about equal time. They depend only on the tests and their times."""
    usual, by_class = _usual_seconds(times), dict[str, list[Test]]()
    for test in sorted(chosen):
        by_class.setdefault(test[0], []).append(test)

    def seconds_of(tests: Sequence[Test]) -> float:
        return sum(
            times.get(f"{suite}.{test}", usual + classes[suite].waits.get(test, 0))
            for suite, test in tests
        )

    largest = _LARGEST_PART * sum(map(seconds_of, by_class.values())) / count
    pieces = []
    for suite, tests in by_class.items():
        is_split = classes[suite].is_divisible and seconds_of(tests) > largest
        pieces += [[test] for test in tests] if is_split else [tests]
    parts, loads = [set[Test]() for _ in range(count)], [0.0] * count
    for piece in sorted(pieces, key=seconds_of, reverse=True):
        lightest = min(range(count), key=lambda number: (loads[number], len(parts[number])))
        parts[lightest].update(piece)
        loads[lightest] += seconds_of(piece)
    return parts
