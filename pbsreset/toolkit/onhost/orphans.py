"""Finds the processes that have lost their parent, and tells which scheduler may have left them.

A private scheduler is known by the name of its folder, which is part of its home's path and of
its jobs' environment. Its processes also carry a tag made from that name, as their limit on file
locks. Linux does not enforce that limit, it survives `env -i`, and anyone can read it.
"""

import os
import re
from typing import Dict, List, Optional, Sequence

from pbsreset.toolkit.onhost import processes, procfs
from pbsreset.toolkit.onhost.processes import Process, user_name

PRIVATE_PREFIX = "pbsreset-private-"
"""Eight hexadecimal digits follow it in the name of such a folder."""
_NAME = re.compile(PRIVATE_PREFIX.encode() + b"([0-9a-f]{8})")
# A tag is the name's digits, added to a number far above any limit that a person would set.
_LEAST_TAG, _TAGS = 1 << 40, 16**8


def among(everyone: Dict[int, Process], own_programs: Sequence[str]) -> List[Process]:
    """`own_programs` is how the names of the scheduler's daemons and commands begin."""
    own = {pid for pid, one in everyone.items() if one.name.startswith(tuple(own_programs))}
    # An orphan goes to init, or to whoever adopted the scheduler's daemons.
    # Count only root's and our own as daemons: another user's command may lead a session too.
    daemons = [
        pid
        for pid in own
        if _is_detached(everyone[pid], everyone) and processes.owner(pid) in (0, os.geteuid())
    ]
    adopters = {1, *(everyone[pid].parent for pid in daemons)} - own
    # Each job has a session of its own. Session 0 is one from outside our pid namespace.
    no_jobs = {0, os.getsid(0), *(everyone[pid].session for pid in adopters & everyone.keys())}
    return [
        process
        for pid, process in everyone.items()
        if process.parent in adopters
        and pid not in own
        and process.session not in no_jobs
        # Skip a process whose session leader is alive: the leader is judged in its place.
        and _is_detached(process, everyone)
        and not processes.in_container(pid)
    ]


def _is_detached(process: Process, everyone: Dict[int, Process]) -> bool:
    """Whether it leads its session, or has outlived the leader, as after a daemon's second fork."""
    is_leaderless = process.session != 0 and process.session not in everyone
    return process.session == process.pid or is_leaderless


def starter(process: Process) -> str:
    """The user who started it, also through sudo."""
    owner = processes.owner(process.pid)
    environment = processes.raw_environment(process.pid) if owner == 0 else b""
    return processes.variable(environment, "SUDO_USER") or user_name(owner)


def tag_of(home: str) -> Optional[int]:
    """None unless it is a private scheduler's."""
    name = _NAME.search(os.fsencode(home))
    return _LEAST_TAG + int(name.group(1), 16) if name else None


def _tag_on(pid: int) -> Optional[int]:
    limit = procfs.lock_limit(pid) or 0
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
