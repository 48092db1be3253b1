"""Gives each private scheduler a block of ports, and with it a range of job numbers."""

from __future__ import annotations

import random
import socket

from pbsreset.core.enclosing import base_folder
from pbsreset.errors import Refused
from pbsreset.plugin.private import NODE_PORTS, SERVER_PORTS
from pbsreset.private import folders
from pbsreset.toolkit import locks

_BLOCK = 8
# Above the schedulers' standard ports, and below those that Linux gives to outgoing connections.
_FIRST, _END = 20000, 32768
# The highest number then stays below Slurm's limit of 67 million, the lowest of any scheduler.
_FIRST_JOB, _JOBS_PER_BLOCK = 1_000_000, 40_000


def reserve(folder: folders.Folder, nodes: int, with_login: bool) -> tuple[int, ...]:
    """Reserve a block of free ports.

    They go into the folder's record, so they stay reserved while a reset restarts the daemons.
    """
    count = SERVER_PORTS + NODE_PORTS * nodes + with_login
    firsts = list(range(_FIRST, _END - count + 1, _BLOCK))
    # Try the blocks in random order, since other users' reservations cannot be read.
    random.SystemRandom().shuffle(firsts)
    with locks.exclusive(base_folder()):
        taken = {port for fields in folders.listing() for port in fields["ports"]}
        for first in firsts:
            block = tuple(range(first, first + count))
            if taken.isdisjoint(block) and all(map(_is_free, block)):
                folder.write(ports=block)
                return block
    raise Refused(f"no {count} ports in a row are free between {_FIRST} and {_END}")


def first_job_number(ports: tuple[int, ...]) -> int:
    return _FIRST_JOB + (ports[0] - _FIRST) // _BLOCK * _JOBS_PER_BLOCK


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind(("", port))
        except OSError:
            return False
    return True
