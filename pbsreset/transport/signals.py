"""Delivers SIGINT, SIGTERM and SIGHUP at safe points, so that a reset can put things back.

Python raises KeyboardInterrupt between any two instructions, also just after a library has taken a
lock and before its `try`. The lock is then never released, and the clean-up waits for it for ever:
sh and subprocess both have such a lock around `waitpid`. So the handler here only records a signal,
and `check` delivers it: before each step, and whenever anything asks a Deadline for the time left.
"""

from __future__ import annotations

import _thread
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# A run that reaches no safe point in this time is blocked in some call, and is interrupted there.
_GRACE_SECONDS = 1.0


class Terminated(BaseException):
    """Unwinds the stack for a signal whose default action would have ended the process at once."""


class _Catcher:
    """Stands in for the program's own handlers, and calls them later."""

    def __init__(self) -> None:
        self.postponements = 0
        self._pending: int | None = None
        self._pending_since = 0.0
        self._fatal: int | None = None
        self._handlers = {
            int(number): handler
            for number in _ENDING
            if (handler := signal.getsignal(number)) not in (None, signal.SIG_IGN)
        }

    def install(self) -> None:
        for number in self._handlers:
            signal.signal(number, self._record)

    def uninstall(self) -> None:
        self.postponements += 1
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        undelivered, self._pending = self._fatal or self._pending, None
        if undelivered:
            signal.raise_signal(undelivered)

    def deliver(self, frame: FrameType | None = None) -> None:
        if self._pending is None or self.postponements:
            return
        number, self._pending = self._pending, None
        if callable(handler := self._handlers[number]):
            handler(number, frame)
        else:
            self._fatal = number
            raise Terminated

    def _record(self, number: int, frame: FrameType | None) -> None:
        if self._pending is None:
            self._pending, self._pending_since = number, time.monotonic()
            # Not threading.Thread: starting one takes locks that the interrupted code may hold.
            _thread.start_new_thread(self._remind, (threading.get_ident(), number))
        elif time.monotonic() - self._pending_since >= _GRACE_SECONDS:
            self.deliver(frame)

    def _remind(self, main_thread: int, number: int) -> None:
        """Send the signal again until it is delivered, which breaks into a blocking call."""
        time.sleep(_GRACE_SECONDS)
        while self._pending is not None:
            if not self.postponements:
                signal.pthread_kill(main_thread, number)
            time.sleep(_GRACE_SECONDS)


class _ThisThread(threading.local):
    catcher: _Catcher | None = None


_this_thread = _ThisThread()


def check() -> None:
    """A safe point: deliver the signal that has come, if one has. That usually raises."""
    if _this_thread.catcher:
        _this_thread.catcher.deliver()


@contextmanager
def unwinding() -> Iterator[None]:
    """Within the block, signals wait for a safe point, and even a fatal one unwinds the stack."""
    with _caught(), awaitable_children():
        yield


@contextmanager
def postponed() -> Iterator[None]:
    """Signals wait for the end of the block."""
    with _caught() as catcher:
        catcher.postponements += 1
        try:
            yield
        finally:
            catcher.postponements -= 1
            catcher.deliver()


@contextmanager
def _caught() -> Iterator[_Catcher]:
    """Nested blocks share one catcher. Other threads get no signals, so theirs is left idle."""
    catcher = _this_thread.catcher or _Catcher()
    if _this_thread.catcher or threading.current_thread() is not threading.main_thread():
        yield catcher
        return
    try:
        _this_thread.catcher = catcher
        catcher.install()
        yield catcher
    finally:
        _this_thread.catcher = None
        catcher.uninstall()


@contextmanager
def awaitable_children() -> Iterator[None]:
    """While a caller ignores SIGCHLD, the kernel throws away the exit code of every command."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    is_ignored = in_main_thread and signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN
    if is_ignored:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        yield
    finally:
        if is_ignored:
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
