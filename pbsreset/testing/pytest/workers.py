"""What xdist's controller does: it clears up after a crashed worker, and shows late warnings.

Every run with workers loads this, so it stays light.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import pytest

PLACE = "pbsreset_place"
"""On a worker's first report on a shared scheduler: that scheduler's server and home."""
LAST_WORDS = "pbsreset_last_words"
"""In a worker's output: the warnings that came after its last test, and whether one fails it."""


class Controller:
    """The plugin in pytest-xdist's controller process."""

    def __init__(self, session: pytest.Session) -> None:
        self._session = session
        self._places: dict[object, list[str]] = {}
        self._has_failed = False
        self.last_warnings: list[str] = []

    def pytest_runtest_logreport(self, report: Any) -> None:
        if hasattr(report, PLACE):
            self._places[report.node] = getattr(report, PLACE)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: object, error: object) -> None:
        """This comes before the start of the worker that replaces a crashed one."""
        warnings, has_failed = getattr(node, "workeroutput", {}).get(LAST_WORDS, ([], False))
        self.last_warnings += warnings
        self._has_failed |= has_failed
        place = self._places.pop(node, None)
        if error and place and not self._session.config.getoption("pbsreset_keep"):
            self._reset_after_crash(*place)

    def pytest_sessionfinish(self) -> None:
        if self._has_failed:
            fail_run(self._session)

    def _reset_after_crash(self, server: str, home: str) -> None:
        from contextlib import closing

        from pbsreset.errors import Message, PbsResetError, Refused, worded
        from pbsreset.testing.pytest.settings import Settings, as_setting
        from pbsreset.testing.session import Session

        lines: list[str] = []
        try:
            config = Settings.read(self._session.config).session_config()
            with closing(Session(replace(config, follows_crash=True), lines.append)) as session:
                if ((site := session.site()).server, str(site.home)) != (server, home):
                    raise Refused(f"its tests had chosen another scheduler, with home {home}")
                session.begin()
                report = session.reset().report
                session.end()
            lines.append(f"a worker crashed, and the scheduler was reset: {report}")
        except PbsResetError as error:
            lines.append(
                Message("a worker crashed, and the reset after it failed: ", error.message)
            )
        self.last_warnings += [worded(line, as_setting) for line in lines]


def fail_run(session: pytest.Session) -> None:
    session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
