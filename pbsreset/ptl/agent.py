"""The nose plugin through which the runner leads a pbs_benchpress. It runs on an isolated host.

Each message is one line of JSON on a socket, and is answered by one. So the runner can look at
the host's logs between two tests.
"""

from __future__ import annotations

import inspect
import json
import logging
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import SkipTest

from nose.failure import Failure
from nose.plugins.base import Plugin
from nose.suite import ContextSuite

from pbsreset.ptl import account
from pbsreset.ptl.dropin import DropIn
from pbsreset.ptl.results import CHANNEL_VARIABLE, OWN_RESULTS, SET_UP, TEAR_DOWN

_PTLS_PREPARATION = {
    ("pbs_testsuite.py", "setUpClass"),
    ("pbs_testsuite.py", "setUp"),
    ("ptl_test_runner.py", "startTest"),
}
_PTLS_CLEAN_UP = {("pbs_testsuite.py", "tearDown")}
_PTLS_TAG_EXPRESSION = ("ptl_test_tags.py", "eval_in_context")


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

    def afterImport(self, file: str, module: str) -> None:  # noqa: N802
        """Log why an import failed. If -t names a class in it, PTL only calls that unknown."""
        if error := sys.exc_info()[1]:
            logging.error("cannot load %s: %r", file, error)

    def prepareTest(self, everything: Any) -> Callable[[Any], None]:  # noqa: N802
        """Replace the run of all that was loaded with a run of what the runner asks for."""
        classes: dict[str, tuple[Any, dict[str, Any]]] = {}
        unloadable = {}
        for suite, test in _tests(everything):
            if isinstance(test.test, Failure):
                file, module, name = test.test.address() or ("unknown", None, None)
                unloadable[name or file or module] = _verdict(test.test)
            elif inspect.isclass(suite.context):
                classes.setdefault(suite.context.__name__, (suite, {}))[1][_name(test)] = test

        def run(result: Any) -> None:
            found = {
                name: {"file": inspect.getfile(suite.context), "tests": list(tests)}
                for name, (suite, tests) in classes.items()
            }
            self._say("loaded", classes=found, unloadable=unloadable)
            while batch := self._say("idle"):
                suite, tests = classes[batch["suite"]]
                suite._tests = [tests[name] for name in batch["tests"]]
                suite(result)

        return run

    def beforeTest(self, test: Any) -> None:  # noqa: N802
        self._say("begun", test=_name(test))

    def startTest(self, test: Any) -> None:  # noqa: N802
        """PTL has just set its alarm. If the runner has a limit, that takes over after setUp."""
        set_up = test.test.setUp

        def set_up_and_hand_over() -> None:
            # Hand over only once, or a test that calls setUp again would get more time.
            del test.test.setUp
            set_up()
            signal.alarm(0)
            self._say("prepared")

        if self._say("limited", seconds=signal.getitimer(signal.ITIMER_REAL)[0]):
            test.test.setUp = set_up_and_hand_over

    def addError(self, test: Any, error: Any) -> None:  # noqa: N802
        self.addFailure(test, error)
        if isinstance(test, ContextSuite) and inspect.isclass(test.context):
            # Ask nose which fixture it was. PTL's name for it is that of its own that ran last.
            fixture = SET_UP if test.error_context == "setup" else TEAR_DOWN
            ptls_name = getattr(test.context, "_testMethodName", "<unknown>")
            self._end(test.context.__name__, fixture, ptls_name)

    def addFailure(self, test: Any, error: Any) -> None:  # noqa: N802
        if not issubclass(error[0], SkipTest):
            self._failed_in |= _frames(error[2])

    def afterTest(self, test: Any) -> None:  # noqa: N802
        self._end(type(test.test).__name__, _name(test), _name(test))

    def _end(self, suite: str, test: str, ptls_name: str) -> None:
        """Pass on PTL's own record, if it has written one."""
        path = Path(OWN_RESULTS)
        document = json.loads(path.read_text()) if path.exists() else {"testsuites": {}}
        entry = document.pop("testsuites").get(suite, {"testcases": {}})
        case = entry.pop("testcases").get(ptls_name)
        averages = document.pop("avg_measurements", {}).get("testsuites", {}).get(suite, {})
        failed_in, self._failed_in = self._failed_in, set()
        self._say(
            "ended",
            test=test,
            case=case,
            suite=entry,
            head=document,
            averages=averages.get("testcases", {}).get(ptls_name, []),
            account=account.current.take(),
            unprepared=bool(failed_in & _PTLS_PREPARATION),
            uncleaned=bool(failed_in & _PTLS_CLEAN_UP),
        )


def _name(test: Any) -> str:
    return str(test.test._testMethodName)


def _frames(trace: Any) -> set[tuple[str, str]]:
    return {(Path(frame.filename).name, frame.name) for frame in traceback.extract_tb(trace)}


def _tests(suite: Any) -> Iterator[tuple[Any, Any]]:
    """Each test, after the suite that holds it."""
    for member in suite:
        if isinstance(member, ContextSuite):
            yield from _tests(member)
        elif hasattr(member, "test"):
            yield suite, member


def _verdict(failure: Any) -> tuple[str, str]:
    """The status and the reason for a file or class that nose could not load."""
    kind, error = failure.exc_class, failure.exc_val
    if _PTLS_TAG_EXPRESSION in _frames(failure.tb):
        logging.error("--eval-tags raises %r", error)
        sys.exit(1)
    error = error if isinstance(error, BaseException) else kind(error)
    text = "".join(traceback.format_exception(kind, error, failure.tb))
    return "SKIP" if issubclass(kind, SkipTest) else "ERROR", text
