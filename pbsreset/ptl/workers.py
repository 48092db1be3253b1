"""Workers take tests from one queue, each to hosts of its own, which they replace as needed."""

from __future__ import annotations

import logging
import math
import select
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from pbsreset.errors import ResetFailed
from pbsreset.ptl import benchpress
from pbsreset.ptl.benchpress import Benchpress, BenchpressLost, RunConfig, Stopped
from pbsreset.ptl.folder import Folder, TestLogs
from pbsreset.ptl.installation import START_SECONDS
from pbsreset.ptl.planning import Group, HostLayout, Queue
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
# How often an idle worker looks for a class to help with, and a busy one for lines to stream.
_POLL_SECONDS = 0.2

_log = logging.getLogger(__name__)


class Listener(Protocol):
    """Whoever shows the run. No two calls overlap."""

    def tests_found(self, origins: Sequence[str]) -> None: ...

    def running(self, tests: Sequence[Test], results: Results) -> None: ...

    def verdict(self, test: Test, results: Results) -> None: ...

    def debugger_opens(self) -> None: ...

    def shell_opens(self, test: Test, results: Results) -> None: ...


class SharedState:
    """What the workers share: the queue and the results. Each method holds the lock."""

    def __init__(
        self,
        config: RunConfig,
        queue: Queue,
        choice: Sequence[str],
        results: Results,
        folder: Folder,
        listener: Listener,
    ) -> None:
        self._config, self._queue, self._results, self._listener = config, queue, results, listener
        self.choice, self.folder = choice, folder
        self.kept: Future[tuple[Test, Benchpress]] = Future()
        """With --keep, the first failure and its host, which stays until `released` is set."""
        self.released = threading.Event()
        self._lock = threading.RLock()

    def join(self, at_hand: HostLayout | None) -> tuple[Group, str] | None:
        """Wait for a group that needs a worker. None once there can be no more."""
        while True:
            with self._lock:
                if (joined := self._queue.join(at_hand)) or self._queue.is_exhausted:
                    return joined
            if select.select([self._config.stop], [], [], _POLL_SECONDS)[0]:
                raise Stopped

    def next_test(self, group: Group) -> str | None:
        """Take the group's next test. If there is none, the worker leaves the group."""
        with self._lock:
            if group.waiting:
                return group.waiting.popleft()
            group.workers -= 1
            return None

    def begin(self, group: Group, test: str) -> None:
        with self._lock:
            group.running[test] = time.monotonic()
            self._show_running()

    def end(self, group: Group, test: str) -> None:
        with self._lock:
            if began := group.running.pop(test, None):
                group.durations.append(time.monotonic() - began)

    def _show_running(self) -> None:
        running = [(group.suite, test) for group in self._queue.groups for test in group.running]
        self._listener.running(running, self._results)

    def record(self, test: Test, ended: Mapping[str, Any]) -> None:
        with self._lock:
            if self.kept.done():
                raise Stopped
            self._results.add(test, ended)
            self.folder.write(self._results)
            self._listener.verdict(test, self._results)
            self._show_running()

    def give_up_class(self, group: Group, test: str, case: dict[str, Any]) -> None:
        """After a setUpClass that did not pass. `test` is the one that the worker had taken."""
        with self._lock:
            if group.workers > 1:
                # Another worker has set the class up, so leave the tests to that one alone.
                group.waiting.appendleft(test)
                group.is_divisible = False
            else:
                for name in [test, *group.waiting] if status_of(case) == "SKIP" else ():
                    skipped = own_case("SKIP", reason_of(case), time.time())
                    self.record((group.suite, name), {"case": skipped})
                group.waiting.clear()
            group.workers -= 1

    def after_failure(self, test: Test, process: Benchpress) -> None:
        """Raises Stopped if that ends the run."""
        arguments = self._config.arguments
        with self._lock:
            if self._config.keep and not self.kept.done():
                self.kept.set_result((test, process))
            else:
                failed = [suite for suite, _ in self._results.failures]
                if self._config.keep or len(failed) >= (arguments.most_failures or math.inf):
                    raise Stopped
                if failed.count(test[0]) >= (arguments.most_in_a_class or math.inf):
                    for group in (one for one in self._queue.groups if one.suite == test[0]):
                        group.is_given_up = True
                        group.waiting.clear()
                return
        self.released.wait()
        raise Stopped

    def allow_debugger(self) -> bool:
        """There is one terminal, so only in a run of one test."""
        with self._lock:
            if is_allowed := len(self._results.chosen) == 1:
                self._listener.debugger_opens()
            return is_allowed


@dataclass(frozen=True)
class Assignment:
    """What the worker that started ahead is given, once the tests are known."""

    shared: SharedState
    group: Group
    test: str


class Worker:
    def __init__(self, config: RunConfig) -> None:
        self._config = config
        self._group: Group | None = None
        self._test: str | None = None
        """The test that it has taken from its group, until that has a verdict."""

    def work_ahead(self, layout: HostLayout, assignment: Future[Assignment | None]) -> None:
        """Start these hosts while the tests are still being loaded, and then work on them."""
        with benchpress.with_pbs(self._config, layout) as process:
            if not (given := assignment.result()):
                return
            self._shared, self._group, self._test = given.shared, given.group, given.test
            self._use(process)
        self.work(given.shared)

    def work(self, shared: SharedState) -> None:
        """Until the queue is empty. Raises Stopped if the run is ended before that."""
        self._shared = shared
        while group := self._group_to_run(None):
            with benchpress.with_pbs(self._config, group.layout) as process:
                self._use(process)

    def _group_to_run(self, at_hand: HostLayout | None) -> Group | None:
        """The present one while it has tests, and then another."""
        if not self._take_test():
            self._group, self._test = self._shared.join(at_hand) or (None, None)
        return self._group

    def _take_test(self) -> str | None:
        if self._group and (self._group.is_given_up or not self._test):
            self._test = self._shared.next_test(self._group)
            self._group = self._group if self._test else None
        return self._test

    def _use(self, process: Benchpress) -> None:
        """Run classes until none is left for these hosts, or they cannot be trusted any more."""
        log = self._shared.folder.new_host_log()
        process.begin_with_agent(self._shared.choice, log, self._config.drop_in)
        self._process, self._has_run_tests = process, False
        with closing(_LogStream(log)) as self._stream:
            try:
                self._receive(time.time() + START_SECONDS)
                process.send(self._config.keep)
                self._receive(time.time() + START_SECONDS)
            except BenchpressLost:
                raise ResetFailed(f"pbs_benchpress did not start; see {log}") from None
            self._logs = TestLogs(process.host, log)
            group = self._group
            while group and group.layout == process.layout and self._run_class(group):
                group = self._group_to_run(process.layout)

    def _receive(self, until: float) -> dict[str, Any]:
        while not self._process.has_message(_POLL_SECONDS) and time.time() < until:
            self._stream.pass_on()
        self._stream.pass_on()
        return self._process.receive(0)

    def _run_class(self, group: Group) -> bool:
        """Whether the hosts are fit for another class. They are not after a failure."""
        self._logs.begin()
        self._process.send(group.suite)
        timeout = self._config.timeout
        for_fixture = max(_FIXTURE_SECONDS, timeout or 0)
        step, began, is_fit, is_debugged = SET_UP, time.time(), True, False
        until = began + for_fixture
        while True:
            try:
                message = self._receive(math.inf if is_debugged else until)
            except BenchpressLost as lost:
                # If setUpClass was lost, the cause may be an earlier test, so try new hosts first.
                if not (step == SET_UP and self._has_run_tests):
                    case = own_case("TIMEDOUT" if lost.is_late else "ERROR", str(lost), began)
                    self._record(group, step, {"case": case})
                return False
            kind = message["kind"]
            answer: str | float | None = None
            if kind == "idle":
                return is_fit
            if kind == "next":
                answer = self._take_test()
                step, began = answer or TEAR_DOWN, time.time()
                until = began + for_fixture
                if answer:
                    self._shared.begin(group, answer)
            elif kind == "limited":
                until, answer = time.time() + message["seconds"] + _GRACE_SECONDS, timeout
            elif kind == "prepared":
                until = time.time() + (timeout or 0)
            elif kind == "debugging":
                is_debugged = self._shared.allow_debugger()
                # pdb prints to stderr, where it cannot spoil the JSON.
                self._process.send_files(*((0, 2) if is_debugged else ()))
                continue
            elif kind == "failing":
                case = own_case(message["status"], message["why"], began)
                self._record(group, step, {"case": case, "cause": message["cause"]})
            elif message["set_up_failed"] and self._has_run_tests:
                # An earlier test has wrecked the hosts, and this one gets a fresh start.
                self._shared.end(group, step)
                return False
            else:
                is_fit &= self._record(group, message["test"], message)
                if message["set_up_failed"] or message["tear_down_failed"]:
                    return False
                step, began, until = TEAR_DOWN, time.time(), time.time() + for_fixture
            self._process.send(answer)

    def _record(self, group: Group, step: str, ended: Mapping[str, Any]) -> bool:
        """Whether the test or fixture did not fail. Without PTL's record it counts as not run."""
        self._shared.end(group, step)
        test, taken = (group.suite, step), self._test
        has_failed = bool(ended["case"]) and status_of(ended["case"]) in FAILURES
        if has_failed:
            self._logs.keep(self._shared.folder.logs_of(test))
        self._logs.begin()
        self._has_run_tests, self._test = True, None
        if ended["case"]:
            self._shared.record(test, ended)
        if step == SET_UP and taken:
            self._shared.give_up_class(group, taken, ended["case"] or own_case("ERROR", "", 0))
            self._group = None
        if has_failed:
            self._shared.after_failure(test, self._process)
        return not has_failed


class _LogStream:
    """With --verbose, passes a host's log on to pbsreset's own, line by line."""

    def __init__(self, log: Path) -> None:
        self._name, self._file, self._rest = log.stem, log.open("rb"), b""

    def close(self) -> None:
        self._file.close()

    def pass_on(self) -> None:
        if _log.isEnabledFor(logging.DEBUG):
            *lines, self._rest = (self._rest + self._file.read()).split(b"\n")
            for line in lines:
                _log.debug("host %s: %s", self._name, line.decode(errors="replace"))
