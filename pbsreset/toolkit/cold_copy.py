"""Packs a home into one tar file, and unpacks it again."""

from collections.abc import Sequence
from pathlib import Path

from pbsreset.plugin import SchedulerContext

# tar exits with this when a daemon wrote to a folder meanwhile, which does no harm.
_CHANGED_MEANWHILE = 1


def add(context: SchedulerContext, file: Path, folder: str, left_out: Sequence[str]) -> None:
    """Append the folder's content to the file, but for what matches these glob patterns."""
    tar = ["tar", "--anchored", "--no-wildcards-match-slash", "--append", "--file", str(file)]
    excluded = [f"--exclude=./{pattern}" for pattern in left_out]
    result = context.command(*tar, *excluded, "-C", folder, ".", check=False)
    if result.code not in (0, _CHANGED_MEANWHILE):
        raise OSError(f"could not copy the home: {result.err.strip()}")


def unpack(context: SchedulerContext, file: Path, folder: str) -> None:
    context.command("tar", "--extract", "--same-permissions", "--file", file, "-C", folder)
