"""Makes two resets of one installation take turns."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pbsreset.errors import TimedOut
from pbsreset.plugin.context import SchedulerContext
from pbsreset.toolkit import locks
from pbsreset.toolkit.onhost import processes, procfs

# A holder that is still suspended after this long is not about to go on by itself.
_SUSPENDED_SECONDS = 5.0
_open_locks: set[int] = set()


def _let_go_in_child() -> None:
    """A fork shares its parent's locks, and would keep them if the parent were killed."""
    while _open_locks:
        # Point the descriptor at /dev/null, and leave it open: the child may still unlock and close
        # it at the end of `exclusive`.
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), _open_locks.pop(), inheritable=False)


os.register_at_fork(after_in_child=_let_go_in_child)


@contextmanager
def exclusive(home: Path, context: SchedulerContext) -> Iterator[None]:
    # Lock the folder above the home: it outlives a wipe, and ordinary users can open it too.
    folder = next(parent for parent in home.resolve().parents if parent.exists())
    descriptor = os.open(folder, os.O_RDONLY)
    _open_locks.add(descriptor)
    try:
        _acquire(descriptor, folder, context)
        yield
    finally:
        # Unlock before closing, for the sake of a fork that C code made.
        locks.unlock(descriptor)
        _open_locks.discard(descriptor)
        os.close(descriptor)


def _acquire(descriptor: int, folder: Path, context: SchedulerContext) -> None:
    holder, running_at = None, 0.0

    def awaited() -> str:
        who = f", {processes.describe(holder)}," if holder else ""
        return f"another reset{who} to release its lock on {folder}"

    for waited in context.deadline.poll(awaited):
        if locks.try_lock(descriptor):
            return
        context.progress("waiting for another reset to end")
        pid = procfs.flock_holder(descriptor)
        holder = processes.read(pid) if pid else None
        if not (holder and holder.state == "T"):
            running_at = waited
        elif waited - running_at > _SUSPENDED_SECONDS:
            raise TimedOut(
                f"{processes.describe(holder)} holds the lock on {folder} and is suspended; "
                "let it go on, or end it"
            )
