"""Finds a scheduler's programs on a machine where it may never have been set up."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from pbsreset.errors import Refused


def prefix_of(scheduler: str, landmark: str, first: Iterable[str], last: Iterable[str]) -> Path:
    """The folder that holds `landmark`: one of `first`, above a folder on PATH, or of `last`."""
    above_path = [os.path.dirname(folder.rstrip("/")) for folder in os.get_exec_path()]
    for prefix in filter(os.path.isabs, [*first, *above_path, *last]):
        if os.access(Path(prefix, landmark), os.X_OK):
            return Path(prefix)
    raise Refused(f"{scheduler}'s programs are neither on PATH nor in {' or '.join(last)}")


def path_with(prefix: Path) -> str:
    """PATH, with the prefix's programs ahead of another scheduler's of the same name."""
    path = os.get_exec_path()
    ours = [str(prefix / "bin"), str(prefix / "sbin")]
    # Put a system prefix last: /usr/bin at the front would hide a virtual environment's Python.
    if str(prefix) in ("/", "/usr", "/usr/local"):
        return os.pathsep.join(dict.fromkeys([*path, *ours]))
    return os.pathsep.join(dict.fromkeys([*ours, *path]))
