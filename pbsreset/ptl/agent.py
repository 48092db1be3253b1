"""The nose plugin through which the runner leads a pbs_benchpress. It runs on an isolated host.

Each message is one line of JSON on a socket, and is answered by one. So the runner can look at
the host's logs between two tests.

loaded      Once, with the tests and the imported files. The answer: does a failure keep the host?
idle        Between classes. The answer is the next class.
next        Between a class's tests. The answer is the next test, or none to end the class.
limited     PTL has set its alarm. The answer says whether the runner has its own limit.
prepared    If so, after setUp.
debugging   A test enters pdb. The answer is the terminal's descriptors, or none.
failing     If a failure keeps the host, before tearDown. It gets no answer.
ended       After a test, or a fixture that did not pass.
"""

from __future__ import annotations

import inspect
import json
import linecache
import logging
import os
import pdb
import signal
import socket
import sys
import textwrap
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import SkipTest

from nose.failure import Failure
from nose.plugins.base import Plugin
from nose.suite import ContextSuite
from ptl.utils.pbs_dshutils import TimeOut
from ptl.utils.pbs_testsuite import REQUIREMENTS_KEY, PBSTestSuite
from ptl.utils.plugins import ptl_test_runner

from pbsreset.ptl import account
from pbsreset.ptl.dropin import DropIn, overrides, switched_off
from pbsreset.ptl.results import CHANNEL_VARIABLE, OWN_RESULTS, REVERT_VARIABLE, SET_UP, TEAR_DOWN

_PTLS_PREPARATION = {
    ("pbs_testsuite.py", "setUpClass"),
    ("pbs_testsuite.py", "setUp"),
    ("ptl_test_runner.py", "startTest"),
}
_PTLS_CLEAN_UP = {("pbs_testsuite.py", "tearDown")}
_PTLS_TAG_EXPRESSION = ("ptl_test_tags.py", "eval_in_context")
# Of a test's own frames, a cause shows the first, which is the test's, and so many of the last.
_INNER_FRAMES = 2

_log = logging.getLogger("ptl.pbsreset")


class DropInOnNewHost(DropIn):
    def configure(self, options: Any, conf: Any) -> None:
        super().configure(options, conf)
        self.revert_file = Path(os.environ.pop(REVERT_VARIABLE))


class Agent(Plugin):  # type: ignore[misc]
    name = "pbsreset-agent"
    enabled = True

    def options(self, parser: Any, env: Any) -> None:
        """Add no --with option to nose: naming the plugin in --user-plugins enables it."""

    def configure(self, options: Any, conf: Any) -> None:
        self._socket = socket.socket(fileno=int(os.environ.pop(CHANNEL_VARIABLE)))
        self._socket.set_inheritable(False)
        self._channel = self._socket.makefile("rw")
        self._files: dict[type, str] = {}
        self._modules: set[str] = set()
        self._failed_in: set[tuple[str, str]] = set()
        self._cause: dict[str, Any] | None = None
        self._keeps_host = False
        # PTL would begin by clearing these users' homes, which on a new host are empty.
        ptl_test_runner.PBS_USERS = ()
        self._catch_pdb()

    def _send(self, kind: str, **fields: object) -> None:
        print(json.dumps({"kind": kind, **fields}), file=self._channel, flush=True)

    def _ask(self, kind: str, **fields: object) -> Any:
        self._send(kind, **fields)
        return json.loads(self._channel.readline())

    def _catch_pdb(self) -> None:
        """Every way into the debugger makes a Pdb, which must first get the user's terminal."""
        initialize = pdb.Pdb.__init__

        def on_the_terminal(*given: Any, **named: Any) -> None:
            self._send("debugging")
            if not (terminal := socket.recv_fds(self._socket, 1, 2)[1]):
                raise RuntimeError(
                    "pdb works only when one test runs; choose it with -t CLASS.TEST"
                )
            signal.alarm(0)
            sys.stdout.flush()
            for standard, stream in enumerate(terminal):
                os.dup2(stream, standard)
                os.close(stream)
            sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
            initialize(*given, **named)

        pdb.Pdb.__init__ = on_the_terminal  # type: ignore[method-assign]

    def afterImport(self, file: str, module: str) -> None:  # noqa: N802
        # Note the files now, since nose drops a module when it finds another of the same name.
        files = (getattr(one, "__file__", None) for one in list(sys.modules.values()))
        self._modules |= {one for one in (file, *files) if isinstance(one, str)}
        # Log why an import failed. If -t names a class in it, PTL only calls that unknown.
        if error := sys.exc_info()[1]:
            if isinstance(error, SyntaxError):
                place, why = f"{error.filename}:{error.lineno}", error.msg
            else:
                frames = traceback.extract_tb(error.__traceback__)
                lines = [f":{frame.lineno}" for frame in frames if frame.filename == file]
                place, why = file + "".join(lines[-1:]), str(error)
            logging.error("cannot load %s: %s: %s", place, type(error).__name__, why)

    def wantClass(self, cls: type) -> None:  # noqa: N802
        """Note its file now: a later import may replace its module with one of the same name."""
        self._files[cls] = inspect.getfile(cls)

    def prepareTest(self, everything: Any) -> Callable[[Any], None]:  # noqa: N802
        """Replace the run of all that was loaded with a run of what the runner asks for."""
        classes: dict[str, tuple[Any, dict[str, Any]]] = {}
        unloadable = {}
        for suite, test in _tests(everything):
            if isinstance(test.test, Failure):
                file, module, name = test.test.address() or ("unknown", None, None)
                unloadable[name or file or module] = _load_failure(test.test)
            elif inspect.isclass(suite.context):
                classes.setdefault(suite.context.__name__, (suite, {}))[1][_name(test)] = test

        def run(result: Any) -> None:
            found = {
                name: self._describe(suite.context, list(tests))
                for name, (suite, tests) in classes.items()
            }
            self._keeps_host = self._ask(
                "loaded", classes=found, unloadable=unloadable, modules=sorted(self._modules)
            )
            while name := self._ask("idle"):
                suite, tests = classes[name]
                suite._tests = partial(self._as_asked_for, tests)
                suite(result)

        return run

    def _describe(self, cls: Any, chosen: list[str]) -> dict[str, Any]:
        """The fields of a planning.TestClass."""
        of_class = getattr(cls, REQUIREMENTS_KEY, {})
        requirements = {
            name: needs
            for name in dir(cls)
            if name.startswith("test_")
            and (needs := {**of_class, **getattr(getattr(cls, name), REQUIREMENTS_KEY, {})})
        }
        # A class's own fixtures may be slow. With them, or without a revert, tests may share state.
        has_fixture = overrides(cls, SET_UP) or overrides(cls, TEAR_DOWN)
        return {
            "file": self._files.get(cls) or inspect.getfile(cls),
            "tests": chosen,
            "requirements": requirements,
            "is_divisible": not (has_fixture or switched_off(cls)),
        }

    def _as_asked_for(self, tests: dict[str, Any]) -> Iterator[Any]:
        while name := self._ask("next"):
            yield tests[name]

    def startTest(self, test: Any) -> None:  # noqa: N802
        """PTL has just set its alarm. If the runner has a limit, that takes over after setUp."""
        case = test.test
        set_up = case.setUp

        def set_up_and_hand_over() -> None:
            # Hand over only once, or a test that calls setUp again would get more time.
            del case.setUp
            set_up()
            signal.alarm(0)
            self._ask("prepared")

        if self._ask("limited", seconds=signal.getitimer(signal.ITIMER_REAL)[0]):
            case.setUp = set_up_and_hand_over
        if self._keeps_host:
            case._callTestMethod = partial(self._halt_on_failure, case)

    def _halt_on_failure(self, case: Any, method: Callable[[], None]) -> None:
        """Run a test's method. Plugins may learn of its failure only after tearDown."""
        try:
            method()
        except SkipTest:
            raise
        except Exception as error:
            if not getattr(method, "__unittest_expecting_failure__", False):
                signal.alarm(0)
                self._note_failure(type(case), sys.exc_info())
                status = "FAIL" if isinstance(error, case.failureException) else "ERROR"
                status = "TIMEDOUT" if isinstance(error, TimeOut) else status
                self._ask("failing", status=status, why=traceback.format_exc(), cause=self._cause)
            raise

    def addError(self, test: Any, error: Any) -> None:  # noqa: N802
        self.addFailure(test, error)
        if isinstance(test, ContextSuite) and inspect.isclass(test.context):
            # Ask nose whether setUpClass or tearDownClass failed. PTL's record names whichever of
            # PTL's own fixtures ran last.
            fixture = SET_UP if test.error_context == "setup" else TEAR_DOWN
            ptls_name = getattr(test.context, "_testMethodName", "<unknown>")
            self._end(test.context.__name__, fixture, ptls_name)

    def addFailure(self, test: Any, error: Any) -> None:  # noqa: N802
        if not issubclass(error[0], SkipTest):
            owner = test.context if isinstance(test, ContextSuite) else type(test.test)
            self._note_failure(owner, error)

    def _note_failure(self, owner: Any, error: Any) -> None:
        """PTL would log the traceback only at the end of its run, which never comes."""
        exception = _exception(error[0], error[1])
        _log.error("%s", "".join(traceback.format_exception(error[0], exception, error[2])))
        self._failed_in |= _frames(error[2])
        # If tearDown fails too, the test's own failure is the one to show.
        self._cause = self._cause or _cause(exception, error[2], owner)

    def afterTest(self, test: Any) -> None:  # noqa: N802
        self._end(type(test.test).__name__, _name(test), _name(test))

    def _end(self, suite: str, test: str, ptls_name: str) -> None:
        """Pass on PTL's own record, if it has written one."""
        path = Path(OWN_RESULTS)
        document = json.loads(path.read_text()) if path.exists() else {"testsuites": {}}
        entry = document.pop("testsuites").get(suite, {"testcases": {}})
        case = entry.pop("testcases").get(ptls_name)
        averages = document.pop("avg_measurements", {}).get("testsuites", {}).get(suite, {})
        failed_in, cause = self._failed_in, self._cause
        self._failed_in, self._cause = set(), None
        self._ask(
            "ended",
            test=test,
            case=case,
            cause=cause,
            suite=entry,
            head=document,
            averages=averages.get("testcases", {}).get(ptls_name, []),
            account=account.current.take(),
            set_up_failed=bool(failed_in & _PTLS_PREPARATION),
            tear_down_failed=bool(failed_in & _PTLS_CLEAN_UP),
        )


def _name(test: Any) -> str:
    return str(test.test._testMethodName)


def _frames(trace: Any) -> set[tuple[str, str]]:
    return {(Path(frame.filename).name, frame.name) for frame in traceback.extract_tb(trace)}


def _exception(kind: type[BaseException], value: object) -> BaseException:
    """nose sometimes passes an exception's text in its place."""
    return value if isinstance(value, BaseException) else kind(value)


def _cause(error: BaseException, trace: Any, owner: Any = None) -> dict[str, Any]:
    """The fields of a results.Cause. Its places are in the code of the class `owner`, if any is."""
    bases = set(getattr(owner, "__mro__", ())) - set(PBSTestSuite.__mro__)
    modules, frames = {base.__module__ for base in bases}, traceback.extract_tb(trace)
    in_modules = [
        frame.f_globals.get("__name__") in modules for frame, _ in traceback.walk_tb(trace)
    ]
    own = [frame for frame, is_own in zip(frames, in_modules) if is_own]
    not_ours = [frame for frame in frames if Path(frame.filename).parent != Path(__file__).parent]
    shown = own[:1] + own[1:][-_INNER_FRAMES:] or not_ours[-1:]
    places = []
    # A syntax error names its own place.
    for frame in [] if isinstance(error, SyntaxError) else shown:
        first = frame.lineno or 0
        # Since Python 3.11 a frame also knows where its statement ends.
        lines = linecache.getlines(frame.filename)[first - 1 : getattr(frame, "end_lineno", first)]
        places.append((frame.filename, first, textwrap.dedent("".join(lines)).strip()))
    message = "".join(traceback.format_exception_only(type(error), error)).strip()
    return {"message": message, "places": places}


def _tests(suite: Any) -> Iterator[tuple[Any, Any]]:
    """Each test, after the suite that holds it."""
    for member in suite:
        if isinstance(member, ContextSuite):
            yield from _tests(member)
        elif hasattr(member, "test"):
            yield suite, member


def _load_failure(failure: Any) -> dict[str, Any]:
    """The record of a file or class that nose could not load."""
    kind, error = failure.exc_class, _exception(failure.exc_class, failure.exc_val)
    if _PTLS_TAG_EXPRESSION in _frames(failure.tb):
        logging.error("--eval-tags raises %r", error)
        sys.exit(1)
    return {
        "status": "SKIP" if issubclass(kind, SkipTest) else "ERROR",
        "why": "".join(traceback.format_exception(kind, error, failure.tb)),
        "cause": _cause(error, failure.tb),
    }
