"""Finds every process of one stand-in, and no other, by a number that each one inherits.

The number is the limit on file locks, which Linux has not enforced since 2.4. Unlike a session
or the environment, it survives `setsid` and `env -i`, and the product knows nothing of it.
"""

import resource
from pathlib import Path

PREFIX = "pbsreset-standin"
PROGRAM, JOB = 0, 1
_RLIMIT_LOCKS = 10


def _number(root: Path, role: int) -> int:
    return int(root.name.removeprefix(PREFIX), 16) * 2 + role


def wear(root: Path, role: int) -> None:
    resource.setrlimit(_RLIMIT_LOCKS, (_number(root, role), resource.RLIM_INFINITY))


def is_worn_here(root: Path, role: int) -> bool:
    return resource.getrlimit(_RLIMIT_LOCKS)[0] == _number(root, role)


def wears(pid: int, root: Path, *roles: int) -> bool:
    from pbsreset.toolkit.onhost import procfs  # Imported late: commands must start quickly.

    return procfs.lock_limit(pid) in [_number(root, role) for role in roles]


def wearers(root: Path, *roles: int) -> list[int]:
    """The pids, without zombies."""
    from pbsreset.toolkit.onhost import processes, procfs

    return [pid for pid in procfs.pids() if wears(pid, root, *roles) and processes.read(pid)]
