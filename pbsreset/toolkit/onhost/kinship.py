"""Tells the jobs of a private scheduler from those of the machine's, and of other private ones."""

import os
import re
from typing import Optional

VARIABLE = "PBSRESET_PRIVATE"
"""Holds the folder of the private scheduler that is in use."""
PREFIX = "pbsreset-private-"
"""Eight hexadecimal digits follow it in the name of such a folder."""
_NAME = re.compile(PREFIX.encode() + b"([0-9a-f]{8})")
# The digits are also put into the limit on file locks, which Linux does not enforce. Unlike the
# environment, that survives `env -i`, and anyone can read it of any process.
_LEAST_BADGE, _BADGES = 1 << 40, 1 << 32
_LIMIT = re.compile(rb"^Max file locks +(\d+)", re.M)


def our_badge() -> Optional[int]:
    """The limit on file locks for the daemons of the private scheduler in use, if there is one."""
    ours = _NAME.search(os.fsencode(os.environ.get(VARIABLE, "")))
    return _LEAST_BADGE + int(ours.group(1), 16) if ours else None


def _has_another_badge(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/limits", "rb") as limits:
            found = _LIMIT.search(limits.read())
    except OSError:
        return False
    limit = int(found.group(1)) if found else 0
    return 0 <= limit - _LEAST_BADGE < _BADGES and limit != our_badge()


def is_of_our_scheduler(environment: bytes) -> bool:
    """A private scheduler's jobs have its folder in some variable, such as TMPDIR."""
    ours = _NAME.search(os.fsencode(os.environ.get(VARIABLE, "")))
    return ours.group() in environment if ours else not _NAME.search(environment)


def is_of_another(pid: int, environment: bytes) -> bool:
    """Whether it shows a private scheduler, and not ours. One that shows none may be anybody's."""
    names_another = _NAME.search(environment) and not is_of_our_scheduler(environment)
    return bool(names_another) or _has_another_badge(pid)
