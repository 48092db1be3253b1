"""Gives a server to one test process at a time, since a reset would delete another's jobs."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from pbsreset.core.store import check_trusted, make_private, state_directory
from pbsreset.errors import Refused
from pbsreset.plugin.model import SiteFacts
from pbsreset.toolkit import locks
from pbsreset.transport.deadline import Deadline

_held: set[Path] = set()


@contextmanager
def claimed(site: SiteFacts, tester: int, deadline: Deadline) -> Iterator[bool]:
    """Claim it for the process `tester`. Yields whether this is that process's outermost claim."""
    path = _lock_file(site)
    if path in _held:
        yield False
        return
    make_private(path.parent)
    check_trusted(path.parent)
    flags = os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
    with open(os.open(path, flags, 0o600), "a+") as file:
        for _ in deadline.poll(f"what is left of a killed test run to let go of {path}"):
            if locks.try_lock(file.fileno()):
                break
            holder = path.read_text()
            if holder.isdecimal() and psutil.pid_exists(int(holder)):
                raise Refused(
                    f"another test run or worker (process {holder}) is using server {site.server}, "
                    "and a reset would delete its jobs; run these tests in one process, or give "
                    "each worker a server of its own (under pytest: pbsreset_private = true)"
                )
        file.truncate(0)
        file.write(str(tester))
        file.flush()
        _held.add(path)
        try:
            yield True
        finally:
            _held.remove(path)
            # Unlock it expressly: a child that a test has forked may still have the file open.
            locks.unlock(file.fileno())


def _lock_file(site: SiteFacts) -> Path:
    if site.privileged:
        return state_directory(site.home) / "test-run.lock"
    # Ordinary users do not reach each other's jobs, so each has a claim of their own.
    installation = zlib.crc32(os.fsencode(f"{site.server} {site.home}"))
    return Path(f"/tmp/pbsreset-{os.geteuid()}/test-run-{installation:08x}.lock")
