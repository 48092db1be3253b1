"""Results on stdout; questions, progress and messages on stderr."""

from __future__ import annotations

import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

_QUIET_SECONDS = 0.5
_ERASE_LINE = "\r\x1b[K"


def printable(text: str) -> str:
    """Escape control characters: log lines and values come from users."""
    return "".join(
        letter if letter.isprintable() or letter == "\n" else ascii(letter)[1:-1] for letter in text
    )


def replace_closed_streams() -> None:
    """Point closed standard streams at /dev/null, or the next open file would get their number."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
        name = ("stdin", "stdout", "stderr")[descriptor]
        setattr(sys, name, os.fdopen(descriptor, "w" if descriptor else "r"))
    os.close(descriptor)


def say(text: str) -> None:
    with suppress(OSError):
        _write(sys.stderr, [text])


class _LogOnStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"pbsreset: {record.relativeCreated / 1000:.3f} s: {self.format(record)}")


def show_log() -> None:
    logger = logging.getLogger("pbsreset")
    logger.setLevel(logging.DEBUG)
    logger.addHandler(_LogOnStderr())


def show(lines: list[str]) -> None:
    """Print the result. A failure to do so is a warning, and leaves the exit code alone."""
    try:
        _write(sys.stdout, lines)
    except OSError as error:
        say(f"pbsreset: warning: could not print the result: {error.strerror}")


def _write(stream: TextIO, lines: list[str]) -> None:
    try:
        stream.writelines(printable(line) + "\n" for line in lines)
        stream.flush()
    except OSError:
        # Drop the rest: Python flushes again as it exits, and would change the exit code.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise


def is_interactive() -> bool:
    return os.isatty(0) and os.isatty(2)


def erase_progress() -> None:
    sys.stderr.write(_ERASE_LINE)


def confirm(consequences: str) -> bool:
    erase_progress()
    say(consequences)
    print("Go on? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.buffer.readline().strip().lower() in (b"y", b"yes")


@contextmanager
def progress_line() -> Iterator[Callable[[str], None] | None]:
    """One line that names the present step and counts the seconds, once the work proves long."""
    if not os.isatty(2):
        yield None
        return
    began, ended, latest = time.monotonic(), threading.Event(), [""]

    def draw() -> None:
        while not ended.wait(_QUIET_SECONDS):
            if latest[0]:
                line = f"[{time.monotonic() - began:3.0f} s] {printable(latest[0])}"
                width = os.get_terminal_size(2).columns or 80
                print(_ERASE_LINE + line[: width - 1], end="", file=sys.stderr, flush=True)

    drawer = threading.Thread(target=draw, daemon=True)
    drawer.start()
    try:
        yield lambda text: latest.__setitem__(0, text)
    finally:
        ended.set()
        drawer.join()
        print(_ERASE_LINE, end="", file=sys.stderr, flush=True)
