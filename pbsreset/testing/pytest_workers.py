"""What xdist's controller does: it clears up after a crashed worker, and shows late warnings.

Every run with workers loads this, so it stays light.
"""

from __future__ import annotations

from typing import Any

import pytest

CLAIM = "pbsreset_claim"
"""On a worker's first report on a shared scheduler: where that is, and the jobs to spare."""
LAST_WORDS = "pbsreset_last_words"
"""In a worker's output: the warnings that came after its last test, and whether one fails it."""


class Controller:
    """A plugin."""

    def __init__(self, session: pytest.Session) -> None:
        self._session = session
        self._claims: dict[object, list[list[str]]] = {}
        self._has_failed = False
        self.last_warnings: list[str] = []

    def pytest_runtest_logreport(self, report: Any) -> None:
        if hasattr(report, CLAIM):
            self._claims[report.node] = getattr(report, CLAIM)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: object, error: object) -> None:
        """This comes before the start of the worker that replaces a crashed one."""
        warnings, has_failed = getattr(node, "workeroutput", {}).get(LAST_WORDS, ([], False))
        self.last_warnings += warnings
        self._has_failed |= has_failed
        claim = self._claims.pop(node, None)
        if error and claim and not self._session.config.getoption("pbsreset_keep"):
            self._reset_after_crash(*claim)

    def pytest_sessionfinish(self) -> None:
        if self._has_failed:
            fail_run(self._session)

    def _reset_after_crash(self, place: list[str], older_jobs: list[str]) -> None:
        from pbsreset.errors import PbsResetError, Refused
        from pbsreset.testing.pytest_settings import Settings, in_terms_of_settings

        lines: list[str] = []
        try:
            state = Settings(self._session.config).clean_pbs()._state
            if state.place() != place:
                raise Refused(f"its tests had chosen another scheduler, with home {place[1]}")
            with state.opened(lines.append, older_jobs=frozenset(older_jobs)):
                lines.append(f"a worker crashed, and the scheduler was reset: {state.reset()[0]}")
        except PbsResetError as error:
            lines.append(f"a worker crashed, and the reset after it failed: {error}")
        self.last_warnings += map(in_terms_of_settings, lines)


def fail_run(session: pytest.Session) -> None:
    session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
