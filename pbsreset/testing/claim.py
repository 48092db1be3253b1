"""Gives a server to one test process at a time, since a reset would delete another's jobs."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from pbsreset.core.installation import readable_errors
from pbsreset.errors import Refused
from pbsreset.plugin.model import SiteFacts
from pbsreset.storage import check_trusted, make_private, state_directory
from pbsreset.toolkit import locks
from pbsreset.transport.deadline import Deadline

_held: set[Path] = set()


@contextmanager
def claimed(site: SiteFacts, tester: int, timeout: float) -> Iterator[bool]:
    """Claim it for the process `tester`. Yields whether this is that process's outermost claim."""
    path = state_directory(site.home) / "test-run.lock"
    if path in _held:
        yield False
        return
    with readable_errors():
        make_private(path.parent)
        check_trusted(path.parent)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, 0o600)
    with open(descriptor, "a+") as file:
        for _ in Deadline(timeout).poll(f"what is left of a killed test run to let go of {path}"):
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
