"""The switch for PTL: pbs_benchpress --user-plugins pbsreset.testing.ptl=DropIn"""

from contextlib import ExitStack
from typing import Any

from nose.plugins.base import Plugin

from pbsreset.testing.ptl_shortcuts import installed

__all__ = ["DropIn"]


class DropIn(Plugin):  # type: ignore[misc]
    """Makes PTL clean up and revert through pbsreset, for the length of a run."""

    name = "pbsreset"
    enabled = True

    def options(self, parser: Any, env: Any) -> None:
        """Naming the plugin is the switch, so nose's own --with option is left out."""

    def configure(self, options: Any, conf: Any) -> None:
        self._exits = ExitStack()

    def begin(self) -> None:
        self._exits.enter_context(installed())

    def finalize(self, result: Any) -> None:
        self._exits.close()
