"""What a daemon's pid or lock file says about who runs."""

import fcntl
import os
import struct
from contextlib import suppress
from typing import Optional

from pbsreset.toolkit.onhost import paths, processes
from pbsreset.toolkit.onhost.processes import Process

# struct flock: the kind of lock, where its range is counted from, its start and length, the pid.
_LOCK = struct.Struct("hhqqi4x")
# A file's time lags the clock, and on some file systems has whole seconds.
_SLACK_SECONDS = 1.0


def pid_in(path: str) -> Optional[int]:
    with suppress(OSError, ValueError), paths.reading(path) as file:
        return int(file.readline(32))
    return None


def lock_holder(path: str) -> Optional[int]:
    """The pid that has locked the file, as the kernel knows it. 0 if it is in another namespace."""
    with suppress(OSError), paths.reading(path) as file:
        asked = _LOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
        kind, _, _, _, pid = _LOCK.unpack(fcntl.fcntl(file, fcntl.F_GETLK, asked))
        return None if kind == fcntl.F_UNLCK else int(pid)
    return None


def predates(process: Process, path: str) -> bool:
    """Whether it ran when the file was last written, so that a pid in there is not a reused one."""
    with suppress(OSError):
        return processes.start_time(process) <= os.path.getmtime(path) + _SLACK_SECONDS
    return False


def vouches_for(path: str, process: Process) -> bool:
    """Whether the process is the file's daemon, or a fork in that daemon's session."""
    holder = lock_holder(path)
    if holder is not None and holder > 0 and holder in (process.pid, process.session):
        return True
    named = pid_in(path)
    if named == process.session and processes.read(named) is None:
        # The daemon has died. Its number cannot be reused while its session has a member.
        return True
    return holder is None and named == process.pid and predates(process, path)
