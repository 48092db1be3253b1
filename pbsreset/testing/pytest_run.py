"""The resets of one pytest run. Loaded only once a test has asked for them."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest

from pbsreset.errors import PbsResetError, UsageError
from pbsreset.results import Report, counted
from pbsreset.testing.clean import CleanPbs
from pbsreset.testing.daemon_logs import Bookmark
from pbsreset.testing.known_state import KnownState
from pbsreset.testing.pytest_clock import Clock
from pbsreset.testing.pytest_layers import Layers
from pbsreset.testing.pytest_plugin import FIXTURES, asks
from pbsreset.testing.pytest_settings import Settings, in_terms_of_settings
from pbsreset.testing.pytest_workers import CLAIM, LAST_WORDS, fail_run

_BOOKMARK = pytest.StashKey[Bookmark]()
_MOST_HOSTS_NAMED = 10


class _SwitchedOff(CleanPbs):
    def reset(self, strategy: str | None = None) -> Report:
        raise UsageError("resets are switched off for this test")


class PytestResets:
    """A plugin. No property may have an effect: pytest 7 and 8 read every attribute of a plugin."""

    switched_off = _SwitchedOff()
    """The value of a fixture in a test that gets no resets."""

    def __init__(self, session: pytest.Session) -> None:
        self._session, self._config = session, session.config
        self._clock = Clock()
        self.layers = Layers(self)
        for plugin in (self._clock, self.layers):
            self._config.pluginmanager.register(plugin)
        self._is_wanted = False
        is_dry_run = self._config.getoption("setupplan", False)
        self.is_off = self._config.getoption("pbsreset") is False or is_dry_run
        self.is_clean = False
        """Whether nothing has run since the last reset, so that the next test needs none."""
        self.state: KnownState | None = None
        self.last_warnings: list[str] = []
        """Those that came too late for any test's report."""
        self._private = ExitStack()
        self._private_failure: Exception | None = None
        self._private_folder: Path | None = None
        self._opened: CleanPbs | BaseException | None = None
        self._is_used = self._was_asked = self._is_kept = self._has_looked_early = False
        self._suspects: tuple[str, ...] = ()
        """As of the last reset. They are left alone, and so are no later test's doing."""
        self._early: KnownState | None = None
        """With the own scope, the state from before the session's fixtures."""
        self._claim: list[list[str]] | None = None
        """What the next report is to tell xdist's controller."""
        self._account = _new_account()

    def before_collection(self) -> None:
        """Start the private scheduler. A test module may run its commands as it is imported."""
        try:
            if self._settings.missing == "error" or not self._settings.scheduler_is_missing:
                self._start_private()
        except (PbsResetError, pytest.UsageError) as error:
            self._private_failure = error

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> pytest.CollectReport | None:
        """Import no test if the private scheduler failed, since it would use the machine's own."""
        if self._private_failure is None:
            return None
        message = _message(self._private_failure)
        return pytest.CollectReport(collector.nodeid, "failed", message, None)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        """Remove the private scheduler while a failure to do so can still be shown."""
        has_failed = False
        try:
            self._private.close()
        except PbsResetError as error:
            self._warn(str(error))
            has_failed = True
            fail_run(self._session)
        self.last_warnings = self._account["warnings"]
        getattr(self._config, "workeroutput", {})[LAST_WORDS] = self.last_warnings, has_failed

    def after_collection(self) -> None:
        asking = list(filter(asks, self._session.items))
        self.layers.watch_fixtures_of(asking)
        # A worker collects every test, and cannot know whether it will be given one that asks.
        is_worker = hasattr(self._config, "workerinput")
        self._is_wanted = not is_worker and bool(asking)

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """Before any fixture: those of the session may already use the scheduler."""
        if not asks(item):
            return
        with _plain_failure():
            if self._settings.missing != "error" and self._settings.scheduler_is_missing:
                self.is_off = True
                needs_one = FIXTURES.intersection(getattr(item, "fixturenames", ()))
                if needs_one or self._settings.missing == "skip":
                    pytest.skip("pbsreset: no batch scheduler is installed")
        self._is_wanted = True

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any]:
        report = (yield).get_result()
        bookmark = item.stash.get(_BOOKMARK, None)
        if bookmark is None:
            # A test that was skipped before its first fixture has done nothing.
            self.is_clean &= getattr(item, "funcargs", None) == {}
        elif report.failed and self.state:
            # Go without the evidence if it cannot be had: the test's own failure matters more.
            with suppress(PbsResetError), self._clock.our_time():
                for name, lines in self.state.evidence(bookmark).items():
                    report.sections.append((f"pbsreset: {name}", "\n".join(lines)))
        if report.failed and report.when != "teardown" and self.state and self._settings.keep:
            self._is_kept = True
            self.state.leave_as_it_is()
            self._warn(f"the scheduler is as {item.nodeid} left it (--pbsreset-keep)")
        elif report.failed and bookmark and self._settings.keep and not self._is_kept:
            self._warn(f"{item.nodeid} failed only in its teardown, so the scheduler was reset")
        if self._claim:
            vars(report)[CLAIM], self._claim = self._claim, None
        if report.when == "teardown":
            # As plain data on a report, it reaches the summary from a worker too.
            self._account["seconds"], self._clock.seconds = self._clock.seconds, 0.0
            vars(report)["pbsreset"], self._account = self._account, _new_account()
            if bookmark:
                del item.stash[_BOOKMARK]

    def before_session_fixtures(self) -> None:
        """With the own scope, note the older jobs now, so that these fixtures' go at the end."""
        if self._has_looked_early or self._opened or self.is_off or not self._is_wanted:
            return
        self._has_looked_early, exits = True, ExitStack()
        # Go without if this fails: the fixtures may be what provides the server.
        with suppress(PbsResetError, pytest.UsageError), self._clock.our_time():
            if self._settings.scope == "own":
                early = self._settings.clean_pbs()._state
                exits.enter_context(early.opened(self._warn, self._private_folder))
                exits.callback(self._after_session_fixtures, early)
                self._session.addfinalizer(exits.close)
                self._early = early

    def _after_session_fixtures(self, early: KnownState) -> None:
        # Leave a scheduler alone that the tests did not use, since a fixture chose another.
        if self.state and self.state.first_place == early.first_place and not self._is_kept:
            with suppress(PbsResetError), self._clock.our_time():
                early.reset()

    def begin(self) -> None:
        """Record the beginning, once. An error is kept for the tests that ask, and for no other."""
        if self._opened or self.is_off or not self._is_wanted:
            return
        exits = ExitStack()
        try:
            with self.working():
                clean = self._settings.clean_pbs()
                exits.enter_context(clean._state.opened(self._warn, self._private_folder))
                if hasattr(self._config, "workerinput") and not self._private_folder:
                    self._note_claim(clean._state)
        except (Exception, pytest.fail.Exception) as error:
            self._opened = error
        else:
            self._opened, self.state = clean, clean._state
            exits.callback(self._end_clean)
            self._session.addfinalizer(exits.close)

    def _note_claim(self, state: KnownState) -> None:
        early = self._early
        outermost = early if early and early.first_place == state.first_place else state
        # Go without if this fails. A crash then leaves the clean-up to the next run.
        with suppress(PbsResetError):
            self._claim = [state.place(), sorted(outermost.older_jobs)]

    def required(self) -> CleanPbs:
        """The open state, for a test or fixture that cannot do without."""
        if self.state is None and not self._was_asked:
            # Try again: a fixture that earlier tests did not use may have provided the server.
            self._opened = None
        self._was_asked = self._is_wanted = True
        self.begin()
        if isinstance(self._opened, BaseException):
            raise self._opened.with_traceback(None)
        assert self._opened
        return self._opened

    def guard(self, item: pytest.Item) -> CleanPbs:
        """Have the test start clean, and be cleaned up after. May be repeated."""
        if self.is_off:
            return self.switched_off
        clean = self.required()
        for failure in self.layers.failures.values():
            raise failure
        if _BOOKMARK not in item.stash:
            with self.working():
                strategy = _marked_strategy(item)
                # A strategy that cannot serve is found out here, and not after the test.
                if strategy or not self.is_clean:
                    self._reset(strategy)
                self.is_clean = False
                item.stash[_BOOKMARK] = clean._state.bookmark()
            item.addfinalizer(lambda: self._clean_up(item, strategy))
        return clean

    def ensure_clean(self) -> None:
        if not (self.is_clean or self._is_kept):
            with self.working():
                self._reset(None)

    @contextmanager
    def working(self) -> Iterator[None]:
        with _plain_failure(), self._clock.our_time():
            yield

    @cached_property
    def _settings(self) -> Settings:
        return Settings(self._config)

    def _start_private(self) -> None:
        from pbsreset.core.enclosing import switch_environment
        from pbsreset.private.owner import PrivateScheduler

        settings = self._settings
        options = {"baseline": settings.baseline, "cpus": settings.cpus, **settings.timeout}
        self._config.add_cleanup(self._private.close)
        with self._clock.our_time():
            private = PrivateScheduler(
                settings.scheduler, sudo=settings.sudo, set_environment=False, **options
            )
            self._private_folder = self._private.enter_context(private).folder
        # Keep the environment past the scheduler's end, or a suite's last hooks would reach the
        # machine's own.
        self._config.add_cleanup(switch_environment(private.environment))
        for warning in private._warnings:
            self._warn(warning)

    def _clean_up(self, item: pytest.Item, strategy: str | None) -> None:
        if self._is_kept:
            return
        earlier_suspects = self._suspects
        with self.working():
            with suppress(PbsResetError):  # The test may have stopped the server.
                for line in self.layers.lost_jobs():
                    self._warn(f"{line} since {item.nodeid}")
            report, named = self._reset(strategy, name_leaks=True)
        suspects = [suspect for suspect in report.suspects if suspect not in earlier_suspects]
        jobs = _counts(report) if named is None else named
        self._account["leaks"] += [*jobs, *report.drift, *report.repaired, *suspects]

    def _end_clean(self) -> None:
        if self._is_used:
            self.ensure_clean()

    def _reset(
        self, strategy: str | None, name_leaks: bool = False
    ) -> tuple[Report, list[str] | None]:
        assert self.state
        self.is_clean = False
        self._account["resets"] += 1
        report, leaks = self.state.reset(strategy, name_leaks)
        self.is_clean, self._is_used, self._suspects = True, True, report.suspects
        for warning in (*report.warnings, *self.layers.warnings_after(report)):
            self._warn(warning)
        if hosts := sorted(report.uninspected_hosts):
            named = ", ".join(hosts[:_MOST_HOSTS_NAMED]) + ", ..." * bool(hosts[_MOST_HOSTS_NAMED:])
            self._warn(f"processes and files were not inspected on {named}")
        return report, leaks

    def _warn(self, text: str) -> None:
        """In the summary, where a suite that turns warnings into errors does not trip over it."""
        self._account["warnings"].append(in_terms_of_settings(text))


def _new_account() -> dict[str, Any]:
    return {"resets": 0, "seconds": 0.0, "leaks": [], "warnings": []}


@contextmanager
def _plain_failure() -> Iterator[None]:
    try:
        yield
    except PbsResetError as error:
        raise pytest.fail.Exception(_message(error), pytrace=False) from None


def _message(error: Exception) -> str:
    return f"pbsreset: {in_terms_of_settings(str(error))}"


def _marked_strategy(item: pytest.Item) -> str | None:
    marker = item.get_closest_marker("pbsreset")
    if marker is None or (marker.args in ((), (True,)) and not marker.kwargs):
        return None
    given = [*marker.args, *marker.kwargs.values()]
    if len(given) > 1 or set(marker.kwargs) - {"strategy"} or not isinstance(given[0], str):
        raise UsageError('the marker takes one strategy, as in pbsreset(strategy="qdel"), or False')
    return given[0]


def _counts(report: Report) -> list[str]:
    numbers = {
        "job": report.jobs_removed,
        "reservation": report.reservations_removed,
        "process": report.processes_killed,
    }
    return [counted(number, noun) for noun, number in numbers.items() if number]
