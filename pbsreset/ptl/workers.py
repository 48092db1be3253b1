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
from pbsreset.ptl import benchpress
from pbsreset.ptl.account import Account
from pbsreset.ptl.benchpress import START_SECONDS, Benchpress, BenchpressLost, RunConfig, Stopped
from pbsreset.ptl.folder import Folder, TestLogs
from pbsreset.ptl.results import (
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
class Batch:
    suite: str
    tests: list[str]
    """Those that have no verdict yet."""


def longest_first(chosen: Sequence[Test], times: Mapping[str, float]) -> list[Batch]:
    """A test that has never run counts as a usual one."""
    usual = statistics.median(times.values() or [1.0])
    batches: dict[str, Batch] = {}
    for suite, test in chosen:
        batches.setdefault(suite, Batch(suite, [])).tests.append(test)
    return sorted(
        batches.values(),
        key=lambda batch: -sum(times.get(f"{batch.suite}.{test}", usual) for test in batch.tests),
    )


class SharedState:
    """What the workers share: the queue and the results."""

    def __init__(
        self, results: Results, folder: Folder, on_verdict: Callable[[Test, Results], None]
    ) -> None:
        self.results, self.folder, self.account = results, folder, Account()
        self.queue = deque(longest_first(results.chosen, folder.times))
        self.given_up: list[str] = []
        """The classes whose other tests were left out, since too many had failed."""
        self.lock = threading.Lock()
        self._on_verdict = on_verdict

    def take(self) -> Batch | None:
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
            self._on_verdict(test, results)


class Worker:
    def __init__(
        self, config: RunConfig, shared: SharedState, choice: Sequence[str], timeout: float | None
    ) -> None:
        self._config, self._shared, self._choice, self._timeout = config, shared, choice, timeout
        self._batch: Batch | None = None
        self._is_used = False

    def work(self) -> None:
        """Until the queue is empty. Raises Stopped if the run is ended before that."""
        self._batch = self._shared.take()
        while self._batch:
            log = self._shared.folder.new_host_log()
            with benchpress.running(self._config, self._choice, log) as process:
                self._use(process, log)
            if not (self._batch and self._batch.tests):
                self._batch = self._shared.take()

    def _use(self, process: Benchpress, log: Path) -> None:
        """Run classes until none is left, or this host cannot be trusted any more."""
        try:
            process.receive(START_SECONDS)
            process.answer()
            process.receive(START_SECONDS)
        except BenchpressLost:
            raise ResetFailed(f"pbs_benchpress did not start; see {log}") from None
        self._is_used = False
        logs = TestLogs(process.host, log)
        while self._batch and self._run(self._batch, process, logs):
            self._batch = self._shared.take()

    def _run(self, batch: Batch, process: Benchpress, logs: TestLogs) -> bool:
        """Whether the host is fit for another class. It is not after a failure."""
        logs.begin()
        process.answer(asdict(batch))
        for_fixture = max(_FIXTURE_SECONDS, self._timeout or 0)
        test, began, seconds, is_fit = SET_UP, time.time(), for_fixture, True
        while True:
            try:
                message = process.receive(began + seconds - time.time())
            except BenchpressLost as lost:
                if test == SET_UP and self._is_used:
                    return False  # The cause may be an earlier test, so try a new host first.
                case = own_case("TIMEDOUT" if lost.is_late else "ERROR", str(lost), began)
                self._record(batch, {"test": test, "case": case}, logs)
                return False
            if message["kind"] == "idle":
                # Drop any of which PTL wrote no record. They count as not run.
                batch.tests.clear()
                return is_fit
            if message["kind"] == "begun":
                if not batch.tests:
                    return False  # The class has reached its failure threshold.
                test, began = message["test"], time.time()
            elif message["kind"] == "limited":
                seconds = time.time() - began + message["seconds"] + _GRACE_SECONDS
            elif message["kind"] == "prepared":
                seconds = time.time() - began + (self._timeout or 0)
            elif message["case"]:
                if message["unprepared"] and self._is_used:
                    # An earlier test has wrecked the host, and this one gets a fresh start.
                    return False
                is_fit &= self._record(batch, message, logs)
                if message["unprepared"] or message["uncleaned"]:
                    return False
                test, began, seconds = TEAR_DOWN, time.time(), for_fixture
            process.answer(self._timeout if message["kind"] == "limited" else None)

    def _record(self, batch: Batch, ended: Mapping[str, Any], logs: TestLogs) -> bool:
        """Whether the test passed or was skipped."""
        test, status = (batch.suite, ended["test"]), status_of(ended["case"])
        if status in FAILURES:
            logs.keep(self._shared.folder.logs_of(test))
        logs.begin()
        self._shared.record(test, ended)
        self._is_used = True
        if test[1] == SET_UP and status == "SKIP":
            for name in batch.tests:
                case = own_case(status, reason_of(ended["case"]), time.time())
                self._shared.record((batch.suite, name), {"case": case})
        # If a class cannot be set up, none of its tests can run.
        batch.tests = [one for one in batch.tests if one != test[1] and test[1] in batch.tests]
        if status in FAILURES:
            self._apply_thresholds(batch)
        return status not in FAILURES

    def _apply_thresholds(self, batch: Batch) -> None:
        arguments = self._config.arguments
        with self._shared.lock:
            failed = [suite for suite, _ in self._shared.results.failures]
            if len(failed) >= (arguments.most_failures or math.inf):
                raise Stopped
            if batch.tests and failed.count(batch.suite) >= (arguments.most_in_a_class or math.inf):
                batch.tests.clear()
                self._shared.given_up.append(batch.suite)
