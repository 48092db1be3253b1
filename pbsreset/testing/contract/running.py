"""The markers and the `lab` fixture that the contract suite needs from pytest."""

from __future__ import annotations

import signal
from collections.abc import Callable, Iterator

import pytest

from pbsreset.testing.contract.lab import Lab

_MARKERS = [
    "long: takes minutes; runs only with --long",
    "thorough: runs on a real scheduler, but on the stand-in only with --long",
    "needs(*features): needs a lab that has these features",
]


class ContractPlugin:
    def __init__(self, make_lab: Callable[[], Lab], long: bool) -> None:
        self._make_lab = make_lab
        self._long = long

    def pytest_configure(self, config: pytest.Config) -> None:
        # Catch SIGINT again. A shell's background job ignores it, and so would the commands that
        # the tests interrupt.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for marker in _MARKERS:
            config.addinivalue_line("markers", marker)

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        for item in items:
            if item.get_closest_marker("long") and not self._long:
                item.add_marker(pytest.mark.skip(reason="needs --long"))

    @pytest.fixture
    def lab(self, request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> Iterator[Lab]:
        """An empty, healthy scheduler."""
        lab = self._make_lab()
        try:
            for marker in request.node.iter_markers("needs"):
                lab.require(*marker.args)
            lab.open()
            for name, value in lab.environment.items():
                monkeypatch.setenv(name, value)
            yield lab
        finally:
            lab.close()
