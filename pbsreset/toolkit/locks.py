"""Exclusive locks on files and folders, with flock(2). A lock ends when its holder dies."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def try_lock(descriptor: int) -> bool:
    """Take the lock if it is free. It lasts until `unlock`, or until the file is closed."""
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def unlock(descriptor: int) -> None:
    """Unlike closing, this also works while a forked child still has the file open."""
    fcntl.flock(descriptor, fcntl.LOCK_UN)


@contextmanager
def exclusive(path: Path, create: bool = False) -> Iterator[None]:
    """Wait for the lock, and hold it during the block. `create` makes a missing file."""
    descriptor = os.open(path, os.O_RDONLY | (os.O_CREAT if create else 0), 0o644)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        unlock(descriptor)
        os.close(descriptor)
