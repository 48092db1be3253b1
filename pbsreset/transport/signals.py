"""Lets a reset that is told to end first put back what it switched off."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Terminated(BaseException):
    """To SIGTERM and SIGHUP what KeyboardInterrupt is to SIGINT."""


@contextmanager
def _handled(numbers: list[signal.Signals], interrupt: bool) -> Iterator[None]:
    """Catch these signals within the block, and deliver the first of them again after it."""
    caught: list[int] = []

    def handler(number: int, _frame: FrameType | None) -> None:
        caught.append(number)
        if interrupt:
            raise Terminated

    in_main_thread = threading.current_thread() is threading.main_thread()
    earlier: dict[int, Callable[[int, FrameType | None], object] | int | None] = {
        number: signal.signal(number, handler) for number in numbers if in_main_thread
    }
    try:
        yield
    finally:
        for number, previous in earlier.items():
            signal.signal(number, previous)
        if caught:
            signal.raise_signal(caught[0])


@contextmanager
def unwinding() -> Iterator[None]:
    """A signal that would end the process at once unwinds the block first."""
    fatal = [number for number in _ENDING if signal.getsignal(number) == signal.SIG_DFL]
    with _handled(fatal, interrupt=True), awaitable_children():
        yield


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


@contextmanager
def postponed() -> Iterator[None]:
    """Signals wait for the end of the block."""
    ours = [number for number in _ENDING if signal.getsignal(number) not in (None, signal.SIG_IGN)]
    with _handled(ours, interrupt=False):
        yield
