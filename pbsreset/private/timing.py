"""Decides whether a private scheduler runs with short pauses, and if so gives it the library."""

from __future__ import annotations

import shutil
from pathlib import Path

from pbsreset.plugin import PrivateSetup
from pbsreset.plugin.private import HasKnownPauses
from pbsreset.toolkit.onhost import short_pauses

LIBRARY = Path(__file__).with_name("short_pauses.abi3.so")


def choose(folder: Path, name: str, setup: PrivateSetup, stock_timing: bool) -> str:
    """Returns a line for the log that says which timing it has, and why."""
    if cause := ("as asked" if stock_timing else _obstacle(folder, setup)):
        return f"the private {name} runs at its stock speed, {cause}"
    # Copy it, since the daemons' user may be unable to read the package.
    shutil.copyfile(LIBRARY, folder / short_pauses.FILE)
    return f"the private {name} runs with short pauses"


def _obstacle(folder: Path, setup: PrivateSetup) -> str | None:
    if not isinstance(setup, HasKnownPauses):
        return "since pbsreset knows none of its pauses"
    if not (release := setup.release()).startswith(setup.known_releases):
        return f"since pbsreset does not know the pauses of release {release}"
    if not LIBRARY.exists():
        return "since pbsreset was installed without a C compiler for a 64-bit glibc"
    if set(str(folder)) & set(" :$"):
        return f"since LD_PRELOAD cannot name a file in {folder}"
    return None
