"""Tells the jobs of a private scheduler from those of the machine's, and of other private ones.

A private scheduler is known by the name of its folder, which is part of its home's path and of
its jobs' environment. Its processes also carry a tag made from that name, as their limit on file
locks. Linux does not enforce that limit, it survives `env -i`, and anyone can read it.
"""

import os
import re
from typing import Optional

PREFIX = "pbsreset-private-"
"""Eight hexadecimal digits follow it in the name of such a folder."""
_NAME = re.compile(PREFIX.encode() + b"([0-9a-f]{8})")
# A tag is the name's digits, added to a number far above any limit that a person would set.
_LEAST_TAG, _TAGS = 1 << 40, 16**8
_LIMIT = re.compile(rb"^Max file locks +(\d+)", re.M)


def tag_of(home: str) -> Optional[int]:
    """None unless it is a private scheduler's."""
    name = _NAME.search(os.fsencode(home))
    return _LEAST_TAG + int(name.group(1), 16) if name else None


def _tag_on(pid: int) -> Optional[int]:
    try:
        with open(f"/proc/{pid}/limits", "rb") as limits:
            found = _LIMIT.search(limits.read())
    except OSError:
        return None
    limit = int(found.group(1)) if found else 0
    return limit if 0 <= limit - _LEAST_TAG < _TAGS else None


def is_tagged_for(home: str, pid: int) -> bool:
    """Whether it descends from a daemon of this private scheduler."""
    tag = tag_of(home)
    return tag is not None and _tag_on(pid) == tag


def is_of_our_scheduler(home: str, environment: bytes) -> bool:
    """A private scheduler's jobs have its folder in some variable, such as TMPDIR."""
    ours = _NAME.search(os.fsencode(home))
    return ours.group() in environment if ours else not _NAME.search(environment)


def is_of_another(home: str, pid: int, environment: bytes) -> bool:
    """Whether its environment or its tag shows that it belongs to another private scheduler."""
    names_another = _NAME.search(environment) and not is_of_our_scheduler(home, environment)
    return bool(names_another) or _tag_on(pid) not in (None, tag_of(home))
