"""Has daemons read their configuration files again."""

import signal
from contextlib import suppress
from typing import Sequence

from pbsreset.toolkit.onhost import processes, supervisor
from pbsreset.toolkit.onhost.layout import Layout


def hang_up(layout: Layout, names: Sequence[str], seconds: float) -> None:
    """Send SIGHUP to these daemons, and wait for its effect."""
    for daemon in supervisor.send(layout, names, signal.SIGHUP):
        _await_rest(daemon, seconds)


def _await_rest(daemon: processes.Process, seconds: float) -> None:
    """Wait until it has taken the signal and sleeps again, and so has read its files."""

    def rests() -> bool:
        with suppress(FileNotFoundError, ProcessLookupError):
            with open(f"/proc/{daemon.pid}/status") as file:
                status = dict(line.split()[:2] for line in file if line.startswith(("Sta", "Shd")))
            pending = int(status.get("ShdPnd:", "0"), 16) & 1 << signal.SIGHUP - 1
            return status["State:"] == "Z" or (status["State:"] == "S" and not pending)
        return True

    processes.wait_for(rests, seconds, lambda: f"{processes.describe(daemon)} to read its files")
