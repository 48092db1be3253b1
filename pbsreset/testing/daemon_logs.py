"""Finds what this host's daemons have logged, and its jobs have written, since a given moment."""

import glob
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from pbsreset.core.archive import archive_root
from pbsreset.core.installation import opened
from pbsreset.plugin.model import Request
from pbsreset.plugin.scheduler import JobOutput, Rebuild
from pbsreset.toolkit.onhost import paths

MOST_LINES = 100
_MOST_BYTES = 1 << 20
_LONGEST_LINE = 1000
_MOST_FILES = 20
_DATED = re.compile(r"(_logs|/accounting)/\d{8}$")
_MOST_OUTPUT_LINES = 20
# A file's time comes from a clock that is updated only at each of the kernel's ticks.
_TICK_SECONDS = 0.01
# A file is known again by the bytes before its old end. Its inode would not outlast an archive on
# another file system, and a wipe starts a new file under the same name.
_ANCHOR_BYTES = 256


class Bookmark:
    def __init__(self, request: Request) -> None:
        self._request, self._time = request, time.time() - _TICK_SECONDS
        self._noise: str | None = None
        self._ends: dict[str, tuple[int, bytes]] = {}
        files, self._archives = self._survey()
        for name, path in files:
            with suppress(OSError), paths.reading(str(path), trust_folder=True) as file:
                size = file.seek(0, os.SEEK_END)
                self._ends[name] = size, _bytes_before(file, size)

    def lines_since(self) -> dict[str, list[str]]:
        """The last new lines of each log, by its name in the home."""
        files, archives = self._survey()
        archived = [pair for folder in sorted(archives - self._archives) for pair in _in(folder)]
        # An archive also holds settings and the site's files, which may be secret.
        known = {*self._ends, *(name for name, _ in files)}
        archived = [pair for pair in archived if pair[0] in known or _DATED.search(pair[0])]
        found: dict[str, list[str]] = {}
        for name, path in [*archived, *files]:
            with suppress(OSError), paths.reading(str(path), trust_folder=True) as file:
                if lines := self._new_lines(name, file):
                    found.setdefault(name, []).extend(lines)
        return {name: _last(MOST_LINES, found[name]) for name in sorted(found)[:_MOST_FILES]}

    def output_since(self, outputs: Sequence[JobOutput]) -> dict[str, list[str]]:
        """The last lines of each file that one of these jobs has written to, newest jobs first."""
        found: dict[str, list[str]] = {}
        files = {
            path: output
            for output in outputs
            for pattern in output.patterns
            for path in sorted(glob.glob(pattern))
        }
        for path, output in reversed(files.items()):
            with suppress(OSError), paths.reading(path, trust_folder=True) as file:
                status = os.fstat(file.fileno())
                is_new_output = status.st_uid == output.uid and status.st_mtime >= self._time
                if is_new_output and len(found) < _MOST_FILES and (lines := _lines_from(file, 0)):
                    found[f"job {output.job}, {path}"] = _last(_MOST_OUTPUT_LINES, lines)
        return found

    def _survey(self) -> tuple[list[tuple[str, Path]], set[Path]]:
        """The live logs with their names, and this host's folder in each archive."""
        with opened(self._request) as installation:
            scheduler, here = installation.scheduler, installation.context.hosts.here
            self._noise = getattr(scheduler, "log_noise", None)
            files = scheduler.log_files().get(here, {}) if isinstance(scheduler, Rebuild) else {}
            root = archive_root(installation.site, None)
        archives = set(root.glob(f"*/{here}")) if os.access(root, os.R_OK) else set()
        live = [(name, Path(path)) for path, name in files.items() if os.path.isfile(path)]
        return live, archives

    def _new_lines(self, name: str, file: BinaryIO) -> list[str]:
        old_end, anchor = self._ends.get(name, (0, b""))
        if _bytes_before(file, old_end) != anchor:
            old_end = 0
        lines = _lines_from(file, old_end)
        return [line for line in lines if not (self._noise and re.search(self._noise, line))]


def _lines_from(file: BinaryIO, offset: int) -> list[str]:
    start = file.seek(max(offset, file.seek(0, os.SEEK_END) - _MOST_BYTES))
    text = file.read(_MOST_BYTES)
    if b"\0" in text:  # A core file, or other binary data.
        return []
    lines = text.decode(errors="replace").splitlines()
    if start > offset:
        lines = ["...", *(lines[1:] or lines)]
    return [line[:_LONGEST_LINE] for line in lines]


def _last(count: int, lines: list[str]) -> list[str]:
    return ["...", *lines[-count:]] if len(lines) > count else lines


def _bytes_before(file: BinaryIO, end: int) -> bytes:
    start = file.seek(max(0, end - _ANCHOR_BYTES))
    return file.read(end - start)


def _in(folder: Path) -> Iterator[tuple[str, Path]]:
    return ((str(path.relative_to(folder)), path) for path in folder.rglob("*") if path.is_file())
