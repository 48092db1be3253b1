"""Tells which private scheduler, if any, a process belongs to.

A private scheduler is known by the name of its folder, which is part of its home's path and of
its jobs' environment. Its daemons and jobs also carry a tag made from that name, as their limit
on file locks. Linux does not enforce that limit, it survives `env -i`, and anyone can read it.
The tests that run beside it carry a second tag, which alone gets nothing killed.
"""

import os
import re
from typing import Optional

from pbsreset.toolkit.onhost import procfs

ISOLATION_MARKER = "/run/pbsreset-isolated"
"""This file exists on an isolated host, and only there. It names the folder of its scheduler."""
PREFIX = "pbsreset-private-"
"""Eight hexadecimal digits follow it in the name of such a folder."""
_NAME = re.compile(PREFIX.encode() + b"([0-9a-f]{8})")
# A tag is the name's digits, added to a number far above any limit that a person would set.
_TAGS = 16**8
_LEAST_TAG = 1 << 40
_LEAST_CLIENT_TAG = _LEAST_TAG + _TAGS


def tag_of(path: str) -> Optional[int]:
    """The tag of the daemons and jobs. None unless the path is in a private scheduler's folder."""
    name = _NAME.search(os.fsencode(path))
    return _LEAST_TAG + int(name.group(1), 16) if name else None


def client_tag_of(path: str) -> Optional[int]:
    """Likewise, the tag of the tests."""
    tag = tag_of(path)
    return tag and tag - _LEAST_TAG + _LEAST_CLIENT_TAG


def folder_name_on(pid: int) -> Optional[str]:
    """The private scheduler that either kind of tag on this process stands for."""
    limit = procfs.lock_limit(pid) or 0
    is_tag = _LEAST_TAG <= limit < _LEAST_CLIENT_TAG + _TAGS
    return f"{PREFIX}{limit % _TAGS:08x}" if is_tag else None


def is_tagged_for(home: str, pid: int) -> bool:
    """Whether it descends from a daemon of this private scheduler."""
    tag = tag_of(home)
    return tag is not None and procfs.lock_limit(pid) == tag


def is_of_our_scheduler(home: str, environment: bytes) -> bool:
    """A private scheduler's jobs have its folder in some variable, such as TMPDIR."""
    ours = _NAME.search(os.fsencode(home))
    return ours.group() in environment if ours else not _NAME.search(environment)


def is_of_another(home: str, pid: int, environment: bytes) -> bool:
    """Whether its environment or its tag shows that it belongs to another private scheduler."""
    names_another = _NAME.search(environment) and not is_of_our_scheduler(home, environment)
    limit = procfs.lock_limit(pid) or 0
    return bool(names_another) or (
        _LEAST_TAG <= limit < _LEAST_CLIENT_TAG and limit != tag_of(home)
    )
