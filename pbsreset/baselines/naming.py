"""Tells the name of a saved baseline from the path of an exported file, wherever either will do."""

from __future__ import annotations

import os
import re
from pathlib import Path

from pbsreset.baselines.store import checked_name
from pbsreset.errors import UsageError

_FORMAT_LINE = re.compile(rb"(?im)^\W*format\s*=")
_BYTES_SEARCHED = 1 << 16


def name_or_file(baseline: str | os.PathLike[str], folder: Path = Path()) -> str | Path:
    """A valid name, or the absolute path of a file that exists. A relative one is in `folder`."""
    file = (folder / baseline).absolute()
    if isinstance(baseline, str) and "/" not in baseline and not _looks_exported(file):
        return checked_name(baseline)
    if not os.path.isfile(file):
        raise UsageError(f"there is no baseline file {folder / baseline}")
    return file


def _looks_exported(file: Path) -> bool:
    """A saved baseline may share its name with some other file, such as a script."""
    if not (os.path.isfile(file) and os.access(file, os.R_OK)):
        return False
    with file.open("rb") as content:
        return bool(file.suffix or _FORMAT_LINE.search(content.read(_BYTES_SEARCHED)))
