"""The nose plugin through which the runner leads a pbs_benchpress. It runs on an isolated host.

Each message is one line of JSON on a socket, and is answered by one. So the runner can look at
the host's logs between two tests.
"""

from __future__ import annotations

import inspect
import json
import os
import signal
import socket
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from nose.failure import Failure
from nose.plugins.base import Plugin
from nose.suite import ContextSuite

from pbsreset.testing import ptl_account
from pbsreset.testing.ptl import DropIn
from pbsreset.testing.ptl_runner.results import CHANNEL_VARIABLE, OWN_RESULTS

_PTLS_PREPARATION = {
    ("pbs_testsuite.py", "setUpClass"),
    ("pbs_testsuite.py", "setUp"),
    ("ptl_test_runner.py", "startTest"),
}
_PTLS_CLEAN_UP = {("pbs_testsuite.py", "tearDown")}


class DropInOnNewHost(DropIn):
    _server_is_new = True


class Agent(Plugin):  # type: ignore[misc]
    name = "pbsreset-agent"
    enabled = True

    def options(self, parser: Any, env: Any) -> None:
        """Naming the plugin is the switch."""

    def configure(self, options: Any, conf: Any) -> None:
        channel = socket.socket(fileno=int(os.environ.pop(CHANNEL_VARIABLE)))
        channel.set_inheritable(False)
        self._channel = channel.makefile("rw")
        self._failed_in: set[tuple[str, str]] = set()

    def _say(self, kind: str, **fields: object) -> Any:
        print(json.dumps({"kind": kind, **fields}), file=self._channel, flush=True)
        return json.loads(self._channel.readline())

    def prepareTest(self, everything: Any) -> Callable[[Any], None]:  # noqa: N802
        """Replace the run of all that was loaded with a run of what the runner asks for."""
        classes, unloadable = {}, []
        for suite, tests in _classes(everything):
            if suite.context is Failure:
                unloadable += [f"{one.test.address()[0]}: {one.test.exc_val!r}" for one in tests]
            elif tests:
                classes[suite.context.__name__] = suite, {_name(one): one for one in tests}

        def run(result: Any) -> None:
            found = {
                name: {"file": inspect.getfile(suite.context), "tests": list(tests)}
                for name, (suite, tests) in classes.items()
            }
            self._say("loaded", classes=found, unloadable=unloadable)
            while order := self._say("idle"):
                suite, tests = classes[order["suite"]]
                suite._tests = [tests[name] for name in order["tests"]]
                suite(result)

        return run

    def beforeTest(self, test: Any) -> None:  # noqa: N802
        self._say("begun", test=_name(test))

    def startTest(self, test: Any) -> None:  # noqa: N802
        """PTL has just set its alarm for this test."""
        self._say("limited", seconds=signal.getitimer(signal.ITIMER_REAL)[0])

    def addError(self, test: Any, error: Any) -> None:  # noqa: N802
        self.addFailure(test, error)
        if isinstance(test, ContextSuite) and inspect.isclass(test.context):
            self._end(test.context.__name__, getattr(test.context, "_testMethodName", "<unknown>"))

    def addFailure(self, test: Any, error: Any) -> None:  # noqa: N802
        frames = traceback.extract_tb(error[2])
        self._failed_in |= {(Path(frame.filename).name, frame.name) for frame in frames}

    def afterTest(self, test: Any) -> None:  # noqa: N802
        self._end(type(test.test).__name__, _name(test))

    def _end(self, suite: str, test: str) -> None:
        """Pass on PTL's own record. It has none of a test that a failure threshold left out."""
        path = Path(OWN_RESULTS)
        document = json.loads(path.read_text()) if path.exists() else {"testsuites": {}}
        entry = document.pop("testsuites").get(suite, {"testcases": {}})
        case = entry.pop("testcases").get(test)
        averages = document.pop("avg_measurements", {}).get("testsuites", {}).get(suite, {})
        failed_in, self._failed_in = self._failed_in, set()
        self._say(
            "ended",
            test=test,
            case=case,
            suite=entry,
            head=document,
            averages=averages.get("testcases", {}).get(test, []),
            account=ptl_account.current.take(),
            unprepared=bool(failed_in & _PTLS_PREPARATION),
            uncleaned=bool(failed_in & _PTLS_CLEAN_UP),
        )


def _name(test: Any) -> str:
    return str(test.test._testMethodName)


def _classes(suite: Any) -> Iterator[tuple[Any, list[Any]]]:
    members = list(suite)
    if inspect.isclass(suite.context) and not any(isinstance(m, ContextSuite) for m in members):
        yield suite, members
        return
    for member in members:
        if isinstance(member, ContextSuite):
            yield from _classes(member)
