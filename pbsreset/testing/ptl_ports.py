"""Keeps a quick run of tests from using up the privileged ports.

Each PBS command takes one of 512 for a minute. When none is free, the command sleeps for up to
35 s, which in the middle of a test can change its verdict.
"""

from contextlib import suppress
from pathlib import Path

from pbsreset.errors import TimedOut
from pbsreset.testing import ptl_account
from pbsreset.transport.deadline import Deadline

_PORTS = range(512, 1024)
# Enough for most tests.
_FEWEST_FREE = 128
# The state of a closed connection in the kernel's table, which it leaves after a minute.
_TIME_WAIT, _HOLD_SECONDS = "06", 65.0


def is_short_for_now(table: str) -> bool:
    """Whether too few are free by this text of /proc/net/tcp, and waiting would free enough."""
    rows = [row.split() for row in table.splitlines()[1:]]
    taken = [(int(row[1].partition(":")[2], 16), row[3]) for row in rows]
    free = set(_PORTS) - {port for port, _ in taken}
    free_soon = set(_PORTS) - {port for port, state in taken if state != _TIME_WAIT}
    return len(free) < _FEWEST_FREE <= len(free_soon)


def wait_for_some() -> None:
    with suppress(TimedOut):
        for waited in Deadline(_HOLD_SECONDS).poll("privileged ports"):
            if not is_short_for_now(Path("/proc/net/tcp").read_text()):
                ptl_account.current.port_seconds += waited
                return
    ptl_account.current.port_seconds += _HOLD_SECONDS
