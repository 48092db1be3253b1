"""Ends a stand-in: when asked, or when nobody is left to ask."""

import select
import shutil
import signal
import time
from pathlib import Path

from pbsreset.standin import tags
from pbsreset.toolkit.onhost import processes

_KILLING_SECONDS = 30


def keep(folder: str, lifetime: str) -> None:
    """Destroy the stand-in when its owner dies, which closes stdin, or it is deleted or old."""
    root, end = Path(folder), time.monotonic() + float(lifetime)
    while root.exists() and time.monotonic() < end and not select.select([0], [], [], 0.25)[0]:
        pass
    destroy(root)


def destroy(root: Path) -> None:
    """Kill the stand-in's processes and delete its directory."""
    found: list[processes.Process] = []

    def gone() -> bool:
        found.clear()
        for process in processes.scan():
            if tags.wears(process.pid, root, tags.PROGRAM, tags.JOB):
                processes.send(process, signal.SIGKILL)
                found.append(process)
        existed = root.exists()
        if not found:
            shutil.rmtree(root, ignore_errors=True)
        # One more look after the deletion finds a program that was only just starting.
        return not (found or existed)

    processes.wait_for(gone, _KILLING_SECONDS, lambda: f"{root} and {found} to go")
