"""Keeps the time that pbsreset takes apart from the tests' own."""

from __future__ import annotations

import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any

import pytest


class Clock:
    """A plugin that follows pytest-timeout's timer, where that is installed."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._timer: tuple[pytest.Item, Any] | None = None

    @pytest.hookimpl(hookwrapper=True, optionalhook=True)
    def pytest_timeout_set_timer(self, item: pytest.Item, settings: Any) -> Generator[None, Any]:
        self._timer = item, settings
        yield

    @pytest.hookimpl(hookwrapper=True, optionalhook=True)
    def pytest_timeout_cancel_timer(self) -> Generator[None, Any]:
        self._timer = None
        yield

    @contextmanager
    def our_time(self) -> Iterator[None]:
        """Stop the test's timer, and start it anew afterwards. A reset has its own deadline."""
        timer, began = self._timer, time.monotonic()
        if timer:
            timer[0].config.hook.pytest_timeout_cancel_timer(item=timer[0])
        try:
            yield
        finally:
            self.seconds += time.monotonic() - began
            if timer:
                timer[0].config.hook.pytest_timeout_set_timer(item=timer[0], settings=timer[1])
