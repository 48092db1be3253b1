"""Follows what fixtures wider than a test do to the scheduler: it is a layer, or it is undone."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

from pbsreset.results import Report, counted
from pbsreset.testing.clean import CleanPbs
from pbsreset.testing.errands import Snapshot
from pbsreset.testing.known_state import Layer
from pbsreset.testing.pytest_plugin import LAYER_FIXTURES

if TYPE_CHECKING:
    from pbsreset.testing.pytest_run import PytestResets

_REMEDIES = {
    "session": "make it autouse for settings, or a module fixture with clean_pbs_module for jobs",
    "class": "have it ask for clean_pbs_class",
}


class Layers:
    """A plugin. Its hooks never raise, since that would break the fixture for every later test."""

    def __init__(self, run: PytestResets) -> None:
        self._run = run
        self._watched: set[str] = set()
        self._open_scopes = 0
        self._earliest: list[str] = []
        """The session fixtures that ran before the beginning, when there was nothing to compare."""
        self._layers: dict[object, Layer] = {}
        self.failures: dict[object, BaseException] = {}
        """Why a live fixture's layer could not be made. The tests that ask fail with it."""
        self._doomed: list[str] = []
        """A warning for each fixture whose work the next reset undoes."""

    def watch_fixtures_of(self, items: list[pytest.Item]) -> None:
        self._watched = {name for item in items for name in getattr(item, "fixturenames", ())}

    @property
    def are_open(self) -> bool:
        return self._open_scopes > 0

    def scope(self) -> Iterator[CleanPbs]:
        """The life of clean_pbs_module or clean_pbs_class."""
        if self._run.is_off:
            yield self._run.switched_off
            return
        clean = self._run.required()
        self._open_scopes += 1
        yield clean
        self._open_scopes -= 1
        self._run.ensure_clean()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, Any]:
        # Session fixtures may be what starts the server. All others come after the beginning.
        if fixturedef.scope == "session":
            self._run.before_session_fixtures()
            if self._run.state is None and self._is_the_suites_own(fixturedef):
                self._earliest.append(fixturedef.argname)
        else:
            self._run.begin()
        if fixturedef.scope == "function" or fixturedef.argname in LAYER_FIXTURES:
            yield
            return
        is_layer = self.are_open and self._builds_on_a_layer(fixturedef)
        before = self._before(fixturedef, is_layer)
        yield
        self._run.is_clean = False
        if before:
            self._after(fixturedef, is_layer, before)

    def pytest_fixture_post_finalizer(self, fixturedef: pytest.FixtureDef[Any]) -> None:
        if fixturedef.scope != "function" and fixturedef.argname not in LAYER_FIXTURES:
            self._run.is_clean = False
        self.failures.pop(fixturedef, None)
        if (layer := self._layers.pop(fixturedef, None)) and self._run.state:
            self._run.state.layers.remove(layer)

    def lost_jobs(self) -> list[str]:
        """A line for each layer that has lost jobs since the last call. They cannot be put back."""
        with_jobs = [layer for layer in self._layers.values() if layer.jobs]
        if not (with_jobs and self._run.state):
            return []
        present, lines = self._run.state.snapshot().jobs, []
        for layer in with_jobs:
            if lost := ", ".join(sorted(layer.jobs - present)):
                lines.append(f"job {lost} of the fixture {layer.name} has gone")
                layer.jobs &= present
        return lines

    def warnings_after(self, report: Report) -> list[str]:
        """About the fixtures whose work this reset has undone."""
        lines, self._doomed = self._doomed, []
        earliest, self._earliest = " or ".join(self._earliest), []
        if earliest and report.jobs_removed:
            lines.append(
                f"the first reset removed {counted(report.jobs_removed, 'job')}; to keep a job of "
                f"the fixture {earliest}, submit it in a module fixture with clean_pbs_module"
            )
        return lines

    def _is_the_suites_own(self, fixturedef: pytest.FixtureDef[Any]) -> bool:
        is_built_in = fixturedef.func.__module__.startswith(("_pytest.", "xdist."))
        return fixturedef.argname in self._watched and not is_built_in

    def _builds_on_a_layer(self, fixturedef: pytest.FixtureDef[Any]) -> bool:
        names = LAYER_FIXTURES | {layer.name for layer in self._layers.values()}
        return not names.isdisjoint(fixturedef.argnames)

    def _before(self, fixturedef: pytest.FixtureDef[Any], is_layer: bool) -> Snapshot | None:
        state = self._run.state
        if not (state and (is_layer or fixturedef.argname in self._watched)):
            return None
        try:
            if is_layer:
                self._run.ensure_clean()
            with self._run.working():
                return state.snapshot()
        except (Exception, pytest.fail.Exception) as error:
            self.failures.update({fixturedef: error} if is_layer else {})
            return None

    def _after(self, fixturedef: pytest.FixtureDef[Any], is_layer: bool, before: Snapshot) -> None:
        state, name = self._run.state, fixturedef.argname
        assert state
        try:
            with self._run.working():
                if is_layer:
                    self._layers[fixturedef] = state.add_layer(name, before)
                    return
                after = state.snapshot()
        except (Exception, pytest.fail.Exception) as error:
            self.failures.update({fixturedef: error} if is_layer else {})
            return
        if after.configuration != before.configuration or after.jobs - before.jobs:
            remedy = _REMEDIES.get(fixturedef.scope, "have it ask for clean_pbs_module")
            self._doomed.append(f"the work of the fixture {name} was undone; to keep it, {remedy}")
