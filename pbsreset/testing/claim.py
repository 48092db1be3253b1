"""Gives a server to one test process at a time, since a reset would delete another's jobs."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pbsreset.core.store import make_private, state_directory
from pbsreset.errors import Refused
from pbsreset.plugin.model import SiteFacts

_held: set[Path] = set()


@contextmanager
def claimed(site: SiteFacts) -> Iterator[bool]:
    """Yields whether this is the outermost claim of this process."""
    if not site.privileged:
        raise Refused("resetting the scheduler between tests needs root")
    path = state_directory(site.home) / "test-run.lock"
    if path in _held:
        yield False
        return
    make_private(path.parent)
    with path.open("a+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Refused(
                f"another test run or worker (process {path.read_text() or 'unknown'}) is using "
                f"server {site.server}, and a reset would delete its jobs; run these tests in "
                "one process, or give each worker a server of its own"
            ) from None
        file.truncate(0)
        file.write(str(os.getpid()))
        file.flush()
        _held.add(path)
        try:
            yield True
        finally:
            _held.remove(path)
            # A child that a test has forked may still have the file open.
            fcntl.flock(file, fcntl.LOCK_UN)
