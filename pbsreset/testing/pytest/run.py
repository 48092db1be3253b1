"""Drives the test session of one pytest process, from its first conftest.py to its summary."""

from __future__ import annotations

import os
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import pytest

from pbsreset.core.enclosing import switch_environment
from pbsreset.errors import PbsResetError, UsageError, worded
from pbsreset.results import Report, counted
from pbsreset.testing.clean_pbs import CleanPbs
from pbsreset.testing.daemon_logs import Bookmark
from pbsreset.testing.jobs import Outcome
from pbsreset.testing.pytest.clock import Clock
from pbsreset.testing.pytest.options import FIXTURES, asks, is_exempt
from pbsreset.testing.pytest.settings import Settings, as_setting
from pbsreset.testing.pytest.workers import LAST_WORDS, PLACE, fail_run
from pbsreset.testing.session import Session

_BOOKMARK = pytest.StashKey[Bookmark]()
_MOST_HOSTS_NAMED = 10


class FixtureValue(CleanPbs):
    """What the fixtures give a test: a CleanPbs whose session belongs to the run."""

    _wording = staticmethod(as_setting)

    def __init__(self, session: Session | None) -> None:
        self._session = session

    def reset(self, strategy: str | None = None) -> Report:
        if self._session is None:
            raise UsageError("resets are switched off for this test")
        return super().reset(strategy)


class Run:
    """A plugin. It has no property with an effect: pytest 7 and 8 read every attribute of one."""

    def __init__(self, config: pytest.Config) -> None:
        self._config, self._clock = config, Clock()
        config.pluginmanager.register(self._clock)
        self._settings = cache(lambda: Settings.read(config))
        self._is_missing = cache(lambda: self._settings().scheduler_is_missing())
        self._private = ExitStack()
        self._private_folder: Path | None = None
        self._session: Session | None = None
        self._failure: BaseException | None = None
        """Why the session could not begin. Only the tests that ask fail with it."""
        self._has_no_scheduler = False
        self._is_wanted = self._is_tagging = self._was_required = self._has_reset = False
        self.asking_fixtures: set[str] = set()
        """The names of the fixtures that the tests which ask use."""
        self.layer_failures: dict[object, BaseException] = {}
        """Why a live fixture's layer could not be made. The tests that ask fail with it."""
        self.earliest_fixtures: list[str] = []
        """The session fixtures that ran before the beginning, when there was nothing to compare."""
        self.warnings_for_next_reset: list[str] = []
        self._suspects: tuple[str, ...] = ()
        """As of the last reset. They are left alone, and so are no later test's doing."""
        self._place_to_report: list[str] | None = None
        self._account = _new_account()
        self.last_warnings: list[str] = []
        """Those that came too late for any test's report."""

    @property
    def session(self) -> Session | None:
        """None until it has begun."""
        return self._session if self._session and self._session.has_begun else None

    @property
    def is_off(self) -> bool:
        option = self._config.getoption
        is_dry_run = option("setupplan", False)
        return option("pbsreset", None) is False or is_dry_run or self._has_no_scheduler

    # Before the first conftest.py, which may copy the environment or load a client library

    def start_private(self) -> None:
        """Stop pytest if this fails, since what it imports would use the machine's scheduler."""
        from pbsreset.private.owner import PrivateScheduler

        try:
            settings = self._settings()
            if getattr(self._config.known_args_namespace, "pbsreset_keep", False):
                raise UsageError(
                    "a private scheduler goes with its run, so --pbsreset-keep cannot keep it; use "
                    "--pdb, or run pytest in the shell of `pbsreset private`"
                )
            if not settings.private or (settings.missing != "error" and self._is_missing()):
                return
            self._config.add_cleanup(self._private.close)
            with self._clock.our_time():
                private = PrivateScheduler(**settings.private)
                self._private_folder = self._private.enter_context(private).folder
        except PbsResetError as error:
            raise pytest.UsageError(_message(error)) from None
        for warning in private._warnings:
            self.warn(warning)

    def tag_jobs(self) -> None:
        """Start tagging jobs.

        An error is left for `begin` to report: a session fixture may yet provide the server.
        """
        if self._is_tagging:
            return
        with suppress(PbsResetError, pytest.UsageError), self._clock.our_time():
            self._made_session().tag_jobs()
            self._is_tagging = True

    def _made_session(self) -> Session:
        if self._session is None:
            config = self._settings().session_config(self._private_folder)
            self._session = Session(config, self.warn)
            self._config.add_cleanup(self._session.close)
        return self._session

    # The beginning

    def after_collection(self, items: list[pytest.Item]) -> None:
        asking = [item for item in items if asks(item) and not item.get_closest_marker("skip")]
        self.asking_fixtures = {name for one in asking for name in getattr(one, "fixturenames", ())}
        # A worker collects every test, and cannot know whether it will be given one that asks.
        self._is_wanted = bool(asking) and not hasattr(self._config, "workerinput")

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """Before any fixture: those of the session may already use the scheduler."""
        if not asks(item):
            return
        with _plain_failure():
            missing = self._settings().missing
            if missing != "error" and self._is_missing():
                self._has_no_scheduler = True
                if missing == "skip" or FIXTURES.intersection(getattr(item, "fixturenames", ())):
                    pytest.skip("pbsreset: no batch scheduler is installed")
        self._is_wanted = True

    def before_session_fixture(self) -> None:
        if self._is_wanted and not self.is_off:
            self.tag_jobs()
            self.hand_over()

    def begin(self, root: pytest.Session) -> None:
        """Begin the session once, if a test will ask for it. This keeps an error for later."""
        if self.session or self._failure or self.is_off or not self._is_wanted:
            return
        try:
            with self.working():
                session = self._made_session()
                # This comes before the teardown of the session fixtures, which may stop the server.
                root.addfinalizer(self._end)
                session.begin()
                session.hand_over()
                if hasattr(self._config, "workerinput") and not self._private_folder:
                    site = session.site()
                    self._place_to_report = [site.server, str(site.home)]
        except (Exception, pytest.fail.Exception) as error:
            self._failure = error

    def required(self, root: pytest.Session) -> Session:
        """The session, begun if need be. Raises the error that kept it from beginning."""
        if not self._was_required:
            # Try again: a fixture that earlier tests did not use may have provided the server.
            self._failure = None
        self._was_required = self._is_wanted = True
        self.begin(root)
        if self._failure:
            raise self._failure.with_traceback(None)
        assert self.session
        return self.session

    # Each test

    def guard(self, item: pytest.Item) -> CleanPbs:
        """Have the test start clean, and be cleaned up after. May be repeated."""
        if self.is_off or is_exempt(item):
            return FixtureValue(None)
        session = self.required(item.session)
        for failure in self.layer_failures.values():
            raise failure
        if _BOOKMARK not in item.stash:
            with self.working():
                strategy = _marked_strategy(item)
                # A strategy that cannot serve is found out here, and not after the test.
                if strategy or not session.is_clean:
                    self._reset(strategy)
                session.hand_over()
                item.stash[_BOOKMARK] = session.bookmark()
            item.addfinalizer(lambda: self._clean_up(item, session, strategy))
        return FixtureValue(session)

    def hand_over(self) -> None:
        if self._session and self._is_wanted and not self.is_off:
            self._session.hand_over()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self) -> None:
        """Mark the scheduler as dirty here too, since some plugins' tests run without fixtures."""
        self.hand_over()

    def ensure_clean(self) -> None:
        if self.session and not (self.session.is_clean or self.session.is_kept):
            with self.working():
                self._reset(None)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any]:
        report = (yield).get_result()
        bookmark, session = item.stash.get(_BOOKMARK, None), self.session
        if report.failed and session and bookmark:
            # Go without the evidence if it cannot be had: the test's own failure matters more.
            with suppress(PbsResetError), self._clock.our_time():
                for name, lines in session.evidence(bookmark).items():
                    report.sections.append((f"pbsreset: {name}", "\n".join(lines)))
        if report.failed and session and self._config.getoption("pbsreset_keep"):
            if report.when != "teardown":
                session.is_kept = True
                self.warn(f"the scheduler is as {item.nodeid} left it (--pbsreset-keep)")
            elif bookmark and not session.is_kept:
                self.warn(f"{item.nodeid} failed only in its teardown, so the scheduler was reset")
        if self._place_to_report:
            vars(report)[PLACE], self._place_to_report = self._place_to_report, None
        if report.when == "teardown":
            # As plain data on a report, it reaches the summary from a worker too.
            self._account["seconds"], self._clock.seconds = self._clock.seconds, 0.0
            vars(report)["pbsreset"], self._account = self._account, _new_account()
            if bookmark:
                del item.stash[_BOOKMARK]

    def _clean_up(self, item: pytest.Item, session: Session, strategy: str | None) -> None:
        if session.is_kept:
            return
        earlier_suspects = self._suspects
        with self.working():
            with suppress(PbsResetError):  # The test may have stopped the server.
                for line in session.lost_layer_jobs():
                    self.warn(f"{line} since {item.nodeid}")
            report, removed, _ = self._reset(strategy, name_jobs=True)
        suspects = [suspect for suspect in report.suspects if suspect not in earlier_suspects]
        self._account["leaks"] += map(str, [*removed, *report.drift, *report.repaired, *suspects])

    def _reset(self, strategy: str | None, name_jobs: bool = False) -> Outcome:
        assert self.session
        self._account["resets"] += 1
        outcome = self.session.reset(strategy, name_jobs)
        report = outcome.report
        warnings, self.warnings_for_next_reset = self.warnings_for_next_reset, []
        if report.jobs_removed and self.earliest_fixtures and not self._has_reset:
            warnings.append(
                f"the first reset removed {counted(report.jobs_removed, 'job')}; to keep a job of "
                f"the fixture {' or '.join(self.earliest_fixtures)}, submit it in a module fixture "
                "with clean_pbs_module"
            )
        if hosts := sorted(report.uninspected_hosts):
            named = ", ".join(hosts[:_MOST_HOSTS_NAMED]) + ", ..." * bool(hosts[_MOST_HOSTS_NAMED:])
            warnings.append(f"processes and files were not inspected on {named}")
        for warning in (*report.warnings, *warnings):
            self.warn(warning)
        self._suspects, self._has_reset = report.suspects, True
        return outcome

    # The end

    def _end(self) -> None:
        if session := self.session:
            self._account["resets"] += not (session.is_clean or session.is_kept)
            with self.working():
                session.end()

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """After the last fixture's teardown, and while a failure can still be shown."""
        has_failed = False
        try:
            if self._session:
                # A session fixture that provided the server may have taken it away again.
                with suppress(PbsResetError):
                    self._session.remove_earlier_jobs()
                self._session.close()
            self._remove_private()
        except PbsResetError as error:
            self.warn(error.message)
            has_failed = True
            fail_run(session)
        self.last_warnings = self._account["warnings"]
        getattr(self._config, "workeroutput", {})[LAST_WORDS] = self.last_warnings, has_failed

    def _remove_private(self) -> None:
        """Keep its environment, or a suite's last hooks would reach the machine's scheduler."""
        environment = dict(os.environ)
        try:
            self._private.close()
        finally:
            self._config.add_cleanup(switch_environment(environment))

    @contextmanager
    def working(self) -> Iterator[None]:
        with _plain_failure(), self._clock.our_time():
            yield

    def warn(self, text: str) -> None:
        """Keep a warning for the summary.

        Python's own warnings would fail a suite that turns them into errors.
        """
        self._account["warnings"].append(worded(text, as_setting))


def _new_account() -> dict[str, Any]:
    return {"resets": 0, "seconds": 0.0, "leaks": [], "warnings": []}


@contextmanager
def _plain_failure() -> Iterator[None]:
    try:
        yield
    except PbsResetError as error:
        raise pytest.fail.Exception(_message(error), pytrace=False) from None


def _message(error: PbsResetError) -> str:
    return f"pbsreset: {worded(error.message, as_setting)}"


def _marked_strategy(item: pytest.Item) -> str | None:
    marker = item.get_closest_marker("pbsreset")
    if marker is None or (marker.args in ((), (True,)) and not marker.kwargs):
        return None
    given = [*marker.args, *marker.kwargs.values()]
    if len(given) > 1 or set(marker.kwargs) - {"strategy"} or not isinstance(given[0], str):
        raise UsageError('the marker takes one strategy, as in pbsreset(strategy="qdel"), or False')
    return given[0]
