"""The switch for PTL: pbs_benchpress --user-plugins pbsreset.testing.ptl=DropIn"""

import logging
from contextlib import ExitStack
from typing import Any

from nose.plugins.base import Plugin

from pbsreset.testing import ptl_account
from pbsreset.testing.ptl_python import restore_removed_names
from pbsreset.testing.ptl_shortcuts import installed

__all__ = ["DropIn"]

# pbs_benchpress imports its plugins just before nose first needs these.
restore_removed_names()


class DropIn(Plugin):  # type: ignore[misc]
    """Makes PTL clean up and revert through pbsreset, for the length of a run."""

    name = "pbsreset"
    enabled = True
    _server_is_new = False

    def options(self, parser: Any, env: Any) -> None:
        """Naming the plugin is the switch, so nose's own --with option is left out."""

    def configure(self, options: Any, conf: Any) -> None:
        self._exits = ExitStack()

    def begin(self) -> None:
        self._exits.enter_context(installed(self._server_is_new))

    def finalize(self, result: Any) -> None:
        self._exits.close()
        logging.getLogger("ptl.pbsreset").info(
            "pbsreset: %s", "\n".join(ptl_account.current.lines())
        )
