"""Workers take classes from one queue, each to a host of its own, which they replace as needed."""

from __future__ import annotations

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
from pbsreset.testing.ptl_runner.results import FAILURES, Results, Test, own_case, status_of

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
        self.lock = threading.Lock()
        self._tell = tell

    def take(self) -> Order | None:
        with self.lock:
            return self.queue.popleft() if self.queue else None

    def record(self, test: Test, ended: Mapping[str, Any]) -> None:
        with self.lock:
            results = self.results
            results.cases[test], results.averages[test] = ended["case"], ended.get("averages", [])
            unknown = {"module": "", "file": "", "docstring": ""}
            results.suites[test[0]] = ended.get("suite") or results.suites.get(test[0], unknown)
            head = ended.get("head", {})
            added = {**results.head.get("additional_data", {}), **head.get("additional_data", {})}
            results.head = {**results.head, **head, "additional_data": added}
            self.account.add(ended.get("account", {}))
            results.run["account"] = asdict(self.account)
            self.folder.write(results)
            self._tell(test, results)


class Worker:
    def __init__(
        self, setting: Setting, board: Board, files: Sequence[str], timeout: float | None
    ) -> None:
        self._setting, self._board, self._files, self._timeout = setting, board, files, timeout
        self._order: Order | None = None
        self._is_used = False

    def work(self) -> None:
        """Until the queue is empty. Raises Stopped if the run is ended before that."""
        self._order = self._board.take()
        while self._order:
            log = self._board.folder.new_host_log()
            with benchpress.running(self._setting, self._files, log) as press:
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
        test, began, seconds, is_fit = "setUpClass", time.time(), _FIXTURE_SECONDS, True
        while True:
            try:
                heard = press.hear(began + (self._timeout or seconds) - time.time())
            except Lost as lost:
                if test == "setUpClass" and self._is_used:
                    return False  # The cause may be an earlier test, so try a new host first.
                case = own_case("TIMEDOUT" if lost.is_late else "ERROR", str(lost), began)
                self._record(order, {"test": test, "case": case}, evidence)
                return False
            if heard["kind"] == "idle":
                # Any that are left were passed over by PTL's failure threshold.
                order.tests.clear()
                return is_fit
            if heard["kind"] == "begun":
                test, began = heard["test"], time.time()
            elif heard["kind"] == "limited":
                seconds = time.time() - began + heard["seconds"] + _GRACE_SECONDS
            elif heard["case"]:
                if heard["unprepared"] and self._is_used:
                    # An earlier test has wrecked the host, and this one gets a fresh start.
                    return False
                is_fit &= self._record(order, heard, evidence)
                if heard["unprepared"] or heard["uncleaned"]:
                    return False
                test, began, seconds = "tearDownClass", time.time(), _FIXTURE_SECONDS
            press.answer()

    def _record(self, order: Order, ended: Mapping[str, Any], evidence: Evidence) -> bool:
        """Whether the test passed or was skipped."""
        test, results = (order.suite, ended["test"]), self._board.results
        if has_failed := status_of(ended["case"]) in FAILURES:
            evidence.keep(self._board.folder.logs_of(test))
        evidence.begin()
        self._board.record(test, ended)
        self._is_used = True
        # If a class cannot be set up, none of its tests can run.
        order.tests = [one for one in order.tests if one != test[1] and test[1] in order.tests]
        most = self._setting.arguments.most_failures
        with self._board.lock:
            if most and len(results.failures) >= most:
                raise Stopped
        return not has_failed
