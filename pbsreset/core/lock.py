"""Makes two resets of one installation take turns."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pbsreset.core.session import Session


@contextmanager
def exclusive(home: Path, session: Session) -> Iterator[None]:
    # The folder above the home outlives a wipe, is open to ordinary users, and needs no clean-up.
    folder = next(parent for parent in home.resolve().parents if parent.exists())
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        for _ in session.deadline.poll(f"another reset to release its lock on {folder}"):
            with suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            session.progress("waiting for another reset to end")
        yield
    finally:
        os.close(descriptor)
