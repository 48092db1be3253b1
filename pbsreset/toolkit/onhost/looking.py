"""Looks into other users' processes as a root without CAP_SYS_PTRACE, which is Docker's default.

The kernel shows a process's environment and links to a caller whose file-system user and group
are the process's own. Those two belong to one thread, and changing them takes microseconds.
"""

import os
import signal
from functools import lru_cache
from typing import Any, Callable, TypeVar

Seen = TypeVar("Seen")

# Operations of prctl(2).
_SET_DEATH_SIGNAL, _GET_DEATH_SIGNAL, _GET_DUMPABLE, _SET_DUMPABLE = 1, 2, 3, 4
_CAP_SYS_PTRACE = 19
REMEDY = "run pbsreset with CAP_SYS_PTRACE (docker run --cap-add SYS_PTRACE)"
_INTERRUPTIONS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM)


def into(pid: int, name: str, look: Callable[[str], Seen]) -> Seen:
    """Call `look` on /proc/PID/NAME. PermissionError if even the owner may not see it."""
    path = f"/proc/{pid}/{name}"
    try:
        return look(path)
    except PermissionError:
        if os.geteuid() != 0:
            raise
    owner = os.stat(f"/proc/{pid}")
    return _as(owner.st_uid, owner.st_gid, lambda: look(path))


@lru_cache(maxsize=None)
def _libc() -> Any:
    import ctypes  # Imported late: a root with all capabilities never gets here.

    return ctypes.CDLL(None)


def _as(uid: int, gid: int, look: Callable[[], Seen]) -> Seen:
    import ctypes

    libc, own_gid, death_signal = _libc(), os.getegid(), ctypes.c_int()
    # Note the two settings that the kernel resets at any change of identity.
    dumpable = libc.prctl(_GET_DUMPABLE)
    libc.prctl(_GET_DEATH_SIGNAL, ctypes.byref(death_signal))
    # Hold signals back: a handler that raised halfway would leave this thread as the other user.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _INTERRUPTIONS)
    try:
        libc.setfsgid(gid)
        libc.setfsuid(uid)
        return look()
    finally:
        libc.setfsuid(0)
        libc.setfsgid(own_gid)
        libc.prctl(_SET_DUMPABLE, dumpable)
        libc.prctl(_SET_DEATH_SIGNAL, death_signal.value)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def others_are_hidden() -> bool:
    """Whether /proc is mounted with hidepid, in a way that keeps other users' processes from us."""
    with open("/proc/self/mounts", "rb") as table:
        mounts = [row[3] for row in map(bytes.split, table) if row[1] == b"/proc"]
    options = dict(one.partition(b"=")[::2] for one in mounts[-1].split(b",")) if mounts else {}
    level = options.get(b"hidepid", b"0")
    if level in (b"0", b"off"):
        return False
    with open("/proc/self/status", "rb") as status:
        capabilities = int(status.read().partition(b"\nCapEff:")[2].split()[0], 16)
    # One group, by default root's, is exempt from all levels but the strictest.
    is_exempt = int(options.get(b"gid", 0)) in (os.getegid(), *os.getgroups())
    is_exempt = is_exempt and level not in (b"4", b"ptraceable")
    return not (is_exempt or capabilities >> _CAP_SYS_PTRACE & 1)
