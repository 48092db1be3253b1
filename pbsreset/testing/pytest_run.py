"""The resets of one pytest run. Loaded only once a test has asked for them."""

from __future__ import annotations

import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, cast

import pytest

from pbsreset.core.options import Target
from pbsreset.errors import PbsResetError, UsageError
from pbsreset.results import Report, counted
from pbsreset.testing.clean import CleanPbs
from pbsreset.testing.daemon_logs import Bookmark

_BOOKMARK = pytest.StashKey[Bookmark]()


class PytestResets:
    def __init__(self, session: pytest.Session, settings: dict[str, str]) -> None:
        self._session = session
        self._settings = {name: value for name, value in settings.items() if value}
        self._target: Target = {}
        self._state: CleanPbs | PbsResetError | None = None
        self._is_used = self._was_asked = False
        self._is_clean = False
        """Whether nothing has run since the last reset, so that the next test needs none."""
        self._suspects: tuple[str, ...] = ()
        """As of the last reset. They are left alone, and so are no later test's doing."""
        self._account = _new_account()

    def guard(self, item: pytest.Item) -> CleanPbs:
        """Have the test start clean, and be cleaned up after. May be repeated."""
        if isinstance(self._state, PbsResetError) and not self._was_asked:
            # The server may have been started since, by a fixture that earlier tests did not use.
            self._state = None
        self._was_asked = True
        with _plain_failure():
            state = self._opened()
            if isinstance(state, PbsResetError):
                raise state
            if _BOOKMARK in item.stash:
                return state
            strategy = _marked_strategy(item)
            # A strategy that cannot serve is found out here, and not after the test.
            if strategy or not self._is_clean:
                self._reset(state, strategy)
            self._is_used, self._is_clean = True, False
            item.stash[_BOOKMARK] = Bookmark(self._target)
        item.addfinalizer(lambda: self._clean_up(state, strategy))
        return state

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> None:
        # Session fixtures may be what starts the server. All others come after the beginning.
        if fixturedef.scope != "session":
            self._opened()
        self._note_activity(fixturedef)

    def pytest_fixture_post_finalizer(self, fixturedef: pytest.FixtureDef[Any]) -> None:
        self._note_activity(fixturedef)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        bookmark = item.stash.get(_BOOKMARK, None)
        if bookmark is None:
            self._is_clean = False
        elif report.failed:
            with suppress(PbsResetError):  # The test's own failure matters more.
                for name, lines in bookmark.lines_since().items():
                    report.sections.append((f"pbsreset: {name}", "\n".join(lines)))
        if report.when == "teardown":
            # As plain data on a report, it reaches the summary from a worker too.
            vars(report)["pbsreset"], self._account = self._account, _new_account()
            if bookmark:
                del item.stash[_BOOKMARK]
        return report

    def _note_activity(self, fixturedef: pytest.FixtureDef[Any]) -> None:
        if fixturedef.scope != "function":
            self._is_clean = False

    def _opened(self) -> CleanPbs | PbsResetError:
        """An error is kept for the tests that ask. The others are not affected by it."""
        if self._state is None:
            exits = ExitStack()
            try:
                with self._timed():
                    self._state = self._from_settings()
                    exits.enter_context(self._state._remembering(self._warn))
            except PbsResetError as error:
                self._state = error
            else:
                exits.callback(self._end_clean, self._state)
                self._session.addfinalizer(exits.close)
        return self._state

    def _from_settings(self) -> CleanPbs:
        target: dict[str, Any] = dict(self._settings)
        strategy, baseline = target.pop("strategy", "auto"), target.pop("baseline", None)
        if "timeout" in target:
            try:
                target["timeout"] = float(target["timeout"])
            except ValueError:
                raise UsageError(
                    f"pbsreset_timeout takes a number of seconds, not {target['timeout']!r}"
                ) from None
        self._target = cast(Target, target)
        return CleanPbs(strategy, baseline=baseline, **self._target)

    def _clean_up(self, state: CleanPbs, strategy: str | None) -> None:
        earlier_suspects = self._suspects
        with _plain_failure():
            self._account["leaks"] += _leaks(self._reset(state, strategy), earlier_suspects)

    def _end_clean(self, state: CleanPbs) -> None:
        if self._is_used and not self._is_clean:
            with _plain_failure():
                self._reset(state, None)

    def _reset(self, state: CleanPbs, strategy: str | None) -> Report:
        self._is_clean = False
        self._account["resets"] += 1
        with self._timed():
            report = state.reset(strategy)
        self._is_clean, self._suspects = True, report.suspects
        self._account["warnings"] += report.warnings
        return report

    def _warn(self, text: str) -> None:
        """In the summary, where a suite that turns warnings into errors does not trip over it."""
        self._account["warnings"].append(text)

    @contextmanager
    def _timed(self) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            self._account["seconds"] += time.monotonic() - began


def _new_account() -> dict[str, Any]:
    return {"resets": 0, "seconds": 0.0, "leaks": [], "warnings": []}


@contextmanager
def _plain_failure() -> Iterator[None]:
    try:
        yield
    except PbsResetError as error:
        raise pytest.fail.Exception(f"pbsreset: {error}", pytrace=False) from None


def _marked_strategy(item: pytest.Item) -> str | None:
    marker = item.get_closest_marker("pbsreset")
    if marker is None or not (marker.args or marker.kwargs):
        return None
    given = [*marker.args, *marker.kwargs.values()]
    if len(given) > 1 or set(marker.kwargs) - {"strategy"} or not isinstance(given[0], str):
        raise UsageError('the marker takes one strategy, as in pbsreset(strategy="qdel")')
    return given[0]


def _leaks(report: Report, earlier_suspects: tuple[str, ...]) -> list[str]:
    numbers = {
        "job": report.jobs_removed,
        "reservation": report.reservations_removed,
        "process": report.processes_killed,
    }
    things = ", ".join(counted(number, noun) for noun, number in numbers.items() if number)
    suspects = [suspect for suspect in report.suspects if suspect not in earlier_suspects]
    return [line for line in (things, *report.drift, *report.repaired, *suspects) if line]
