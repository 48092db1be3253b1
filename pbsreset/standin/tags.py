"""Finds every process of one stand-in, and no other, by a number that each one inherits.

The number is the limit on file locks, which Linux has not enforced since 2.4. Unlike a session
or the environment, it survives `setsid` and `env -i`, and the product knows nothing of it.
"""

import os
import resource
from contextlib import suppress
from pathlib import Path

PREFIX = "pbsreset-standin"
PROGRAM, JOB = 0, 1
_RLIMIT_LOCKS = 10


def _number(root: Path, role: int) -> int:
    return int(root.name.removeprefix(PREFIX), 16) * 2 + role


def wear(root: Path, role: int) -> None:
    resource.setrlimit(_RLIMIT_LOCKS, (_number(root, role), resource.RLIM_INFINITY))


def wears(pid: int, root: Path, *roles: int) -> bool:
    with suppress(OSError):
        limit = Path(f"/proc/{pid}/limits").read_text().partition("Max file locks")[2].split()[:1]
        return any(limit == [str(_number(root, role))] for role in roles)
    return False


def wearers(root: Path, *roles: int) -> list[int]:
    """The pids, without zombies."""
    found = []
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(OSError):
            if wears(pid, root, *roles) and b"(zombie)" not in _state(pid):
                found.append(pid)
    return found


def _state(pid: int) -> bytes:
    return Path(f"/proc/{pid}/status").read_bytes().partition(b"\nState:")[2].partition(b"\n")[0]
