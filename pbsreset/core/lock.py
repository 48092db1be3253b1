"""Makes two resets of one installation take turns."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pbsreset.plugin.context import SchedulerContext


@contextmanager
def exclusive(home: Path, context: SchedulerContext) -> Iterator[None]:
    # Lock the folder above the home: it outlives a wipe, and ordinary users can open it too.
    folder = next(parent for parent in home.resolve().parents if parent.exists())
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        for _ in context.deadline.poll(f"another reset to release its lock on {folder}"):
            with suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            context.progress("waiting for another reset to end")
        yield
    finally:
        os.close(descriptor)
