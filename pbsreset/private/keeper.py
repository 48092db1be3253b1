"""The process that looks after one private scheduler, and removes it when its owner has gone.

It gets its order over a channel, and answers when the scheduler is ready. When the owner hangs up
or dies, or a signal comes, it removes the scheduler and answers again.
The daemons are its descendants, so it finds even those that no file names yet. All work is done
in forks, since a scheduler's client library reads the environment only once.
"""

from __future__ import annotations

import ctypes
import json
import os
import select
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from pbsreset.core.installation import readable_errors
from pbsreset.errors import PbsResetError, Refused, UsageError
from pbsreset.private import folders, removal, starting
from pbsreset.toolkit.onhost import processes
from pbsreset.transport import far_end

_PR_SET_CHILD_SUBREAPER = 36
_ENDING = (signal.SIGTERM, signal.SIGHUP)
# A fork that C code made of the owner holds the channel open, so the owner is also polled.
_LOOK_SECONDS = 1.0

Answer = dict[str, Any]


class _Watch:
    """Collects the processes that end, and notices when the scheduler is no longer wanted."""

    def __init__(self, owner: int | None) -> None:
        self.is_wanted = True
        self._owner = processes.read(owner) if owner else None
        self._signals, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
        for number in (*_ENDING, signal.SIGINT, signal.SIGCHLD):
            signal.signal(number, lambda *_: None)

    def pause(self) -> set[int]:
        """Sleep until something happens. Returns the pids that have ended."""
        channel = far_end.owner.fileno()
        sources = [self._signals, *([channel] if self.is_wanted else [])]
        ready = select.select(sources, [], [], _LOOK_SECONDS)[0]
        caught = os.read(self._signals, 1 << 16) if self._signals in ready else b""
        is_orphan = self._owner is not None and not processes.is_alive(self._owner)
        if channel in ready or is_orphan or set(caught) & set(_ENDING):
            self.is_wanted = False
        ended = set()
        with suppress(ChildProcessError):
            while pid := os.waitpid(-1, os.WNOHANG)[0]:
                ended.add(pid)
        return ended

    def in_fork(self, work: Callable[[], Answer], only_if_wanted: bool = False) -> Answer:
        with tempfile.TemporaryFile("w+") as result:
            # Block signals across the fork. One that reached the child before it had dropped our
            # handlers would be lost.
            signal.pthread_sigmask(signal.SIG_BLOCK, _ENDING)
            if not (pid := os.fork()):
                try:
                    signal.set_wakeup_fd(-1)
                    for number in (signal.SIGCHLD, *(_ENDING if only_if_wanted else ())):
                        signal.signal(number, signal.SIG_DFL)
                    signal.pthread_sigmask(signal.SIG_SETMASK, [])
                    json.dump(_answered(work), result)
                    result.flush()
                finally:
                    os._exit(0)
            signal.pthread_sigmask(signal.SIG_SETMASK, [])
            while pid not in self.pause():
                if only_if_wanted and not self.is_wanted:
                    os.kill(pid, signal.SIGTERM)
                    only_if_wanted = False
            result.seek(0)
            answer: Answer = json.loads(result.read() or '{"error": "it was interrupted"}')
            return answer


def _answered(work: Callable[[], Answer]) -> Answer:
    try:
        with readable_errors():
            return work()
    except PbsResetError as error:
        return {"kind": type(error).__name__, "error": str(error)}
    except Exception as error:
        return {"error": f"a bug in pbsreset or a plugin: {type(error).__name__}: {error}"}


def _keep(order: dict[str, Any]) -> Answer:
    watch = _Watch(None if order.get("hosts") else order["owner"])
    warnings = []
    for old in folders.abandoned():
        if error := watch.in_fork(partial(removal.remove, old, None)).get("error"):
            warnings.append(f"could not remove {old.path}, which an earlier run left: {error}")
        old.release()
    folder = folders.Folder.create("", order["owner"])
    started = watch.in_fork(partial(starting.start, folder, order), only_if_wanted=True)
    if "error" not in started:
        far_end.owner.reply({**started, "warnings": [*warnings, *started["warnings"]]})
        while watch.is_wanted:
            watch.pause()
        removed = watch.in_fork(partial(removal.remove, folder, os.getpid()))
        if "error" in removed:
            removed["error"] = f"could not remove {folder.path}: {removed['error']}"
        return removed
    # A refusal, such as of a baseline file's syntax, says all there is to say: keep no logs.
    is_refusal = started.get("kind") in (Refused.__name__, UsageError.__name__)
    failure = started["error"] if watch.is_wanted and not is_refusal else None
    removed = watch.in_fork(partial(removal.remove, folder, os.getpid(), failure))
    if removed.get("archive"):
        started["error"] += f"\nthe logs are in {removed['archive']}"
    return {**started, "warnings": warnings + ([removed["error"]] if "error" in removed else [])}


def keep(order: dict[str, Any]) -> None:
    """The one call that a keeper's process serves."""
    with suppress(PermissionError):
        os.setsid()
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    os.environ.clear()
    os.environ.update(order["environment"])
    os.umask(0o022)
    far_end.owner.reply(_answered(partial(_keep, order)))
    sys.exit()
