"""Runs a program so that it neither outlives its time nor delays the clock."""

from __future__ import annotations

import os
import select
import signal
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from benchmark.timing import Failed


def run(
    *command: str | Path,
    stdin: str = "",
    check: bool = True,
    timeout: float | None = None,
    started: Callable[[int], None] | None = None,
) -> str:
    """Return its standard output. `started` is told the pid."""
    # Files, not pipes: a daemon that the program starts would keep a pipe open.
    with (
        tempfile.TemporaryFile("w+") as given,
        tempfile.TemporaryFile("w+", errors="replace") as out,
        tempfile.TemporaryFile("w+", errors="replace") as err,
    ):
        given.write(stdin)
        given.seek(0)
        process = subprocess.Popen(
            command, stdin=given, stdout=out, stderr=err, cwd="/", start_new_session=True
        )
        try:
            if started:
                started(process.pid)
            _wait(process, timeout)
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            raise
        out.seek(0)
        err.seek(0)
        if check and process.returncode:
            said = " ".join((err.read().strip() or out.read().strip()).splitlines()[-3:])
            raise Failed(f"{Path(command[0]).name} exited with {process.returncode}: {said}")
        return out.read()


def _wait(process: subprocess.Popen[bytes], timeout: float | None) -> None:
    """Popen.wait polls when it has a timeout, which would add to a short time."""
    handle = os.pidfd_open(process.pid)
    try:
        if not select.select([handle], [], [], timeout)[0]:
            raise Failed(f"no answer to a command after {timeout} s")
    finally:
        os.close(handle)
    process.wait()
