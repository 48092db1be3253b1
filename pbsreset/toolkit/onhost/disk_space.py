"""The free space on the disks of this host's homes, and freeing some by cutting jobs' output."""

import os
import stat
import time
from contextlib import suppress
from typing import Iterator, List, Optional, Tuple

from pbsreset.toolkit.onhost import files
from pbsreset.toolkit.onhost.layout import Home, Layout
from pbsreset.toolkit.onhost.processes import user_name

# With less than this, a daemon cannot count on saving a job's state.
_LEAST_BYTES = 1 << 20
# Stop cutting output at this much room, or at files this small.
_AMPLE_BYTES, _LEAST_WORTH_CUTTING = 128 << 20, 64 << 10
_BLOCK_BYTES = 512


def _free(path: str) -> int:
    """What a daemon that is not root can still write there."""
    while not os.path.exists(path):
        path = os.path.dirname(path)
    disk = os.statvfs(path)
    return 0 if disk.f_files and not disk.f_favail else disk.f_bavail * disk.f_frsize


def _sizes(folder: str) -> Iterator[Tuple[int, str]]:
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                path = os.path.join(parent, name)
                yield os.lstat(path).st_blocks * _BLOCK_BYTES, path


def _is_full(home: Home) -> bool:
    with suppress(OSError):
        # A file system of no size, as some network ones claim to be, says nothing about its room.
        return bool(os.statvfs(home.path).f_blocks) and _free(home.path) < _LEAST_BYTES
    return False


def full_disks(layout: Layout) -> List[str]:
    """A line for each home whose disk is full."""
    lines = []
    for home in filter(_is_full, layout.homes):
        size, path = max(_sizes(home.path), default=(0, ""))
        largest = f" (its largest file is {path}, {size >> 20:,} MB)" if size >> 20 else ""
        lines.append(f"no space is left for {home.path}{largest}; make room on that disk")
    return lines


def has_room_for_two(home: Home) -> bool:
    return _free(home.path) >= home.new_bytes


def shortage(layout: Layout) -> Optional[str]:
    """Why a new home would not fit, even in the place of the old one."""
    for home in layout.homes:
        if not has_room_for_two(home):
            room = _free(home.path) + sum(size for size, _ in _sizes(home.path))
            if room < home.new_bytes:
                return (
                    f"there is no space for a new {home.path} ({home.new_bytes >> 20} MB needed, "
                    f"{room >> 20} MB to be had); make room on that disk"
                )
    return None


def cut_output(
    layout: Layout, user: Optional[str], jobs: Optional[List[str]], reset_seconds: float
) -> List[str]:
    """On a full disk, empty killed jobs' largest output files until there is room. Name them.

    A job that had finished before the reset began, `reset_seconds` ago, keeps its output.
    """
    cut, reset_began = [], time.time() - reset_seconds
    for home in filter(_is_full, layout.homes):
        spooled = set(files.matching(home.path, home.job_output))
        for size, path in sorted(_sizes(home.path), reverse=True):
            if size < _LEAST_WORTH_CUTTING or _free(home.path) >= _AMPLE_BYTES:
                break
            job = os.path.splitext(os.path.basename(path))[0]
            is_in_scope = path in spooled and (jobs is None or job in jobs)
            if is_in_scope and _is_of_killed_job(home, path, reset_began) and _truncate(path, user):
                cut.append(path)
    return cut


def _is_of_killed_job(home: Home, path: str, reset_began: float) -> bool:
    """The job is still held, or its output was moved just now, when the killed job ended."""
    with suppress(OSError):
        return home.holds_job_of(path) or os.lstat(path).st_ctime > reset_began
    return False


def _truncate(path: str, user: Optional[str]) -> bool:
    # Users write in a spool, so take no link, no FIFO and no file that has another name.
    with suppress(OSError), open(
        os.open(path, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "wb"
    ) as file:
        status = os.fstat(file.fileno())
        is_plain = stat.S_ISREG(status.st_mode) and status.st_nlink == 1
        if is_plain and user in (None, user_name(status.st_uid)):
            file.truncate(0)
            return True
    return False
