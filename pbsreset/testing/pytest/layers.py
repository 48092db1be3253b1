"""Follows what fixtures wider than a test do to the scheduler: it is a layer, or it is undone."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import Any

import pytest

from pbsreset.testing.clean_pbs import CleanPbs
from pbsreset.testing.pytest.options import LAYER_FIXTURES
from pbsreset.testing.pytest.run import FixtureValue, Run
from pbsreset.testing.session import Layer, Snapshot

_REMEDIES = {
    "session": "have it ask for clean_pbs_session",
    "class": "have it ask for clean_pbs_class",
}


class Layers:
    """A plugin. Its hooks never raise, since that would break the fixture for every later test."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._open_scopes: list[str] = []
        self._layers: dict[object, Layer] = {}

    @property
    def cover_every_test(self) -> bool:
        """Whether a module or class has a layer, so that its tests are reset without asking."""
        return any(scope != "session" for scope in self._open_scopes)

    def scope(self, request: pytest.FixtureRequest) -> Iterator[CleanPbs]:
        """The life of one of LAYER_FIXTURES, whatever its scope."""
        if self._run.is_off:
            yield FixtureValue(None)
            return
        session = self._run.required(request.session)
        self._open_scopes.append(request.scope)
        yield FixtureValue(session)
        self._open_scopes.remove(request.scope)
        self._run.ensure_clean()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> Generator[None, Any]:
        run = self._run
        # Begin pbsreset's session before any narrower fixture. Not before a session fixture, which
        # may be what starts the server.
        if fixturedef.scope == "session":
            run.before_session_fixture()
            if run.session is None and self._is_the_suites_own(fixturedef):
                run.earliest_fixtures.append(fixturedef.argname)
        else:
            run.begin(request.session)
        if not _may_change_the_state(fixturedef):
            yield
            return
        is_layer = bool(self._open_scopes) and self._builds_on_a_layer(fixturedef)
        before = self._before(fixturedef, is_layer)
        run.hand_over()
        outcome = yield
        # Keep nothing of a set-up that failed or was interrupted.
        if before and not outcome.excinfo:
            self._after(fixturedef, is_layer, before)

    def pytest_fixture_post_finalizer(self, fixturedef: pytest.FixtureDef[Any]) -> None:
        session = self._run.session
        if session and _may_change_the_state(fixturedef):
            session.hand_over()
        self._run.layer_failures.pop(fixturedef, None)
        layer = self._layers.pop(fixturedef, None)
        if session and layer in session.layers:
            session.layers.remove(layer)

    def _is_the_suites_own(self, fixturedef: pytest.FixtureDef[Any]) -> bool:
        is_built_in = fixturedef.func.__module__.startswith(("_pytest.", "xdist."))
        return fixturedef.argname in self._run.asking_fixtures and not is_built_in

    def _builds_on_a_layer(self, fixturedef: pytest.FixtureDef[Any]) -> bool:
        names = LAYER_FIXTURES | {layer.name for layer in self._layers.values()}
        return not names.isdisjoint(fixturedef.argnames)

    def _before(self, fixturedef: pytest.FixtureDef[Any], is_layer: bool) -> Snapshot | None:
        run, session = self._run, self._run.session
        if not (session and (is_layer or fixturedef.argname in run.asking_fixtures)):
            return None
        try:
            if is_layer:
                run.ensure_clean()
            with run.working():
                return session.snapshot()
        except (Exception, pytest.fail.Exception) as error:
            run.layer_failures.update({fixturedef: error} if is_layer else {})
            return None

    def _after(self, fixturedef: pytest.FixtureDef[Any], is_layer: bool, before: Snapshot) -> None:
        run, session, name = self._run, self._run.session, fixturedef.argname
        assert session
        try:
            with run.working():
                if is_layer:
                    self._layers[fixturedef] = session.add_layer(name, before)
                    return
                after = session.snapshot()
        except (Exception, pytest.fail.Exception) as error:
            run.layer_failures.update({fixturedef: error} if is_layer else {})
            return
        if after.configuration != before.configuration or after.jobs - before.jobs:
            remedy = _REMEDIES.get(fixturedef.scope, "have it ask for clean_pbs_module")
            warning = f"the work of the fixture {name} was undone; to keep it, {remedy}"
            run.warnings_for_next_reset.append(warning)


def _may_change_the_state(fixturedef: pytest.FixtureDef[Any]) -> bool:
    """A function's fixture is a part of its test, and the layer fixtures themselves do nothing."""
    return fixturedef.scope != "function" and fixturedef.argname not in LAYER_FIXTURES
