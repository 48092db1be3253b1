"""Lists, enters, thaws and removes cgroups, each named by its path as /proc/PID/cgroup gives it."""

import errno
import glob
import os
from contextlib import suppress
from typing import Iterable, List, Set

from pbsreset.toolkit.onhost import procfs


def hierarchies() -> List[str]:
    """Where they are mounted: one for version 2, and one for each controller of version 1."""
    return sorted({one.point for one in procfs.mounts() if one.file_system.startswith("cgroup")})


def matching(patterns: Iterable[str]) -> Set[str]:
    """The cgroups, of any hierarchy, that match one of these glob patterns."""
    tops = hierarchies()
    return {
        folder[len(top) : -1]
        for pattern in patterns
        for top in tops
        for folder in glob.glob(f"{glob.escape(top)}{pattern}/")
    }


def folders(paths: Iterable[str]) -> List[str]:
    """Their folders, in each hierarchy that has them. Never that of a hierarchy's root."""
    wanted = [path for path in paths if path.strip("/")]
    found = [top + path for top in (hierarchies() if wanted else ()) for path in wanted]
    return [folder for folder in found if os.path.isdir(folder)]


def _deepest_first(top: str) -> List[str]:
    return [folder for folder, _, _ in os.walk(top, topdown=False)]


def _pids_under(top: str) -> Set[int]:
    found: Set[int] = set()
    for folder in _deepest_first(top):
        with suppress(OSError):
            found.update(map(int, procfs.content(f"{folder}/cgroup.procs").split()))
    return found


def members(path: str) -> Set[int]:
    """The pids in it, or below it."""
    return {pid for folder in folders([path]) for pid in _pids_under(folder)}


def _write(path: str, text: str) -> None:
    with open(path, "w") as file:
        file.write(text)


def enter(found: Iterable[str]) -> None:
    """Move this process into these `folders`."""
    for folder in found:
        _write(f"{folder}/cgroup.procs", "0")


def thaw(paths: Iterable[str]) -> None:
    """A process that version 1's freezer holds does not die of SIGKILL until it is thawed."""
    for top in folders(paths):
        for folder in _deepest_first(top) if os.path.exists(f"{top}/freezer.state") else ():
            with suppress(OSError):
                _write(f"{folder}/freezer.state", "THAWED")


def remove_empty(paths: Iterable[str]) -> None:
    """Remove each that has no process in it or below it, as far as we are allowed to."""
    for top in folders(paths):
        for folder in () if _pids_under(top) else _deepest_first(top):
            try:
                os.rmdir(folder)
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.EBUSY, errno.EACCES, errno.EROFS):
                    raise
