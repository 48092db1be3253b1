"""Workers take classes from one queue, each to a host of its own, which they replace as needed."""

from __future__ import annotations

import math
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pbsreset.errors import ResetFailed
from pbsreset.testing.ptl_account import Account
from pbsreset.testing.ptl_runner import benchpress
from pbsreset.testing.ptl_runner.benchpress import START_SECONDS, Benchpress, Lost, Setting, Stopped
from pbsreset.testing.ptl_runner.evidence import Evidence
from pbsreset.testing.ptl_runner.folder import Folder
from pbsreset.testing.ptl_runner.results import (
    FAILURES,
    SET_UP,
    TEAR_DOWN,
    Results,
    Test,
    own_case,
    reason_of,
    status_of,
)

# PTL's least limit for a test. It has none for setUpClass and tearDownClass.
_FIXTURE_SECONDS = 600.0
# PTL's alarm comes first, and the test then has this long to tear down.
_GRACE_SECONDS = 120.0


@dataclass
class Order:
    suite: str
    tests: list[str]
    """Those that have no verdict yet."""


def longest_first(chosen: Sequence[Test], times: Mapping[str, float]) -> list[Order]:
    """A test that has never run counts as a usual one."""
    usual = statistics.median(times.values() or [1.0])
    orders: dict[str, Order] = {}
    for suite, test in chosen:
        orders.setdefault(suite, Order(suite, [])).tests.append(test)
    return sorted(
        orders.values(),
        key=lambda order: -sum(times.get(f"{order.suite}.{test}", usual) for test in order.tests),
    )


class Board:
    """What the workers share: the queue and the results."""

    def __init__(
        self, results: Results, folder: Folder, tell: Callable[[Test, Results], None]
    ) -> None:
        self.results, self.folder, self.account = results, folder, Account()
        self.queue = deque(longest_first(results.chosen, folder.times))
        self.given_up: list[str] = []
        """The classes whose other tests were left out, since too many had failed."""
        self.lock = threading.Lock()
        self._tell = tell

    def take(self) -> Order | None:
        with self.lock:
            return self.queue.popleft() if self.queue else None

    def record(self, test: Test, ended: Mapping[str, Any]) -> None:
        with self.lock:
            results = self.results
            results.cases[test], results.averages[test] = ended["case"], ended.get("averages", [])
            if ended.get("suite"):
                results.suites[test[0]] = ended["suite"]
            head = ended.get("head", {})
            added = {**results.head.get("additional_data", {}), **head.get("additional_data", {})}
            results.head = {**results.head, **head, "additional_data": added}
            self.account.add(ended.get("account", {}))
            results.run["account"] = asdict(self.account)
            self.folder.write(results)
            self._tell(test, results)


class Worker:
    def __init__(
        self, setting: Setting, board: Board, choice: Sequence[str], timeout: float | None
    ) -> None:
        self._setting, self._board, self._choice, self._timeout = setting, board, choice, timeout
        self._order: Order | None = None
        self._is_used = False

    def work(self) -> None:
        """Until the queue is empty. Raises Stopped if the run is ended before that."""
        self._order = self._board.take()
        while self._order:
            log = self._board.folder.new_host_log()
            with benchpress.running(self._setting, self._choice, log) as press:
                self._use(press, log)
            if not (self._order and self._order.tests):
                self._order = self._board.take()

    def _use(self, press: Benchpress, log: Path) -> None:
        """Run classes until none is left, or this host cannot be trusted any more."""
        try:
            press.hear(START_SECONDS)
            press.answer()
            press.hear(START_SECONDS)
        except Lost:
            raise ResetFailed(f"pbs_benchpress did not start; see {log}") from None
        self._is_used = False
        evidence = Evidence(press.host, log)
        while self._order and self._run(self._order, press, evidence):
            self._order = self._board.take()

    def _run(self, order: Order, press: Benchpress, evidence: Evidence) -> bool:
        """Whether the host is fit for another class. It is not after a failure."""
        evidence.begin()
        press.answer(asdict(order))
        for_fixture = max(_FIXTURE_SECONDS, self._timeout or 0)
        test, began, seconds, is_fit = SET_UP, time.time(), for_fixture, True
        while True:
            try:
                heard = press.hear(began + seconds - time.time())
            except Lost as lost:
                if test == SET_UP and self._is_used:
                    return False  # The cause may be an earlier test, so try a new host first.
                case = own_case("TIMEDOUT" if lost.is_late else "ERROR", str(lost), began)
                self._record(order, {"test": test, "case": case}, evidence)
                return False
            if heard["kind"] == "idle":
                # Drop any of which PTL wrote no record. They count as not run.
                order.tests.clear()
                return is_fit
            if heard["kind"] == "begun":
                if not order.tests:
                    return False  # The class has reached its failure threshold.
                test, began = heard["test"], time.time()
            elif heard["kind"] == "limited":
                seconds = time.time() - began + heard["seconds"] + _GRACE_SECONDS
            elif heard["kind"] == "prepared":
                seconds = time.time() - began + (self._timeout or 0)
            elif heard["case"]:
                if heard["unprepared"] and self._is_used:
                    # An earlier test has wrecked the host, and this one gets a fresh start.
                    return False
                is_fit &= self._record(order, heard, evidence)
                if heard["unprepared"] or heard["uncleaned"]:
                    return False
                test, began, seconds = TEAR_DOWN, time.time(), for_fixture
            press.answer(self._timeout if heard["kind"] == "limited" else None)

    def _record(self, order: Order, ended: Mapping[str, Any], evidence: Evidence) -> bool:
        """Whether the test passed or was skipped."""
        test, status = (order.suite, ended["test"]), status_of(ended["case"])
        if status in FAILURES:
            evidence.keep(self._board.folder.logs_of(test))
        evidence.begin()
        self._board.record(test, ended)
        self._is_used = True
        if test[1] == SET_UP and status == "SKIP":
            for name in order.tests:
                case = own_case(status, reason_of(ended["case"]), time.time())
                self._board.record((order.suite, name), {"case": case})
        # If a class cannot be set up, none of its tests can run.
        order.tests = [one for one in order.tests if one != test[1] and test[1] in order.tests]
        if status in FAILURES:
            self._apply_thresholds(order)
        return status not in FAILURES

    def _apply_thresholds(self, order: Order) -> None:
        arguments = self._setting.arguments
        with self._board.lock:
            failed = [suite for suite, _ in self._board.results.failures]
            if len(failed) >= (arguments.most_failures or math.inf):
                raise Stopped
            if order.tests and failed.count(order.suite) >= (arguments.most_in_a_class or math.inf):
                order.tests.clear()
                self._board.given_up.append(order.suite)
