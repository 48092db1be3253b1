"""Keeps a quick run of tests from using up the privileged ports.

Each PBS command takes one of 512 for a minute. When none is free, the command sleeps for up to
35 s, which in the middle of a test can change its verdict.
"""

import time
from contextlib import suppress
from pathlib import Path

from pbsreset.errors import TimedOut
from pbsreset.system.deadline import Deadline

_PORTS = range(512, 1024)
# Enough for most tests.
_FEWEST_FREE = 128
_HOLD_SECONDS = 65.0


def free() -> int:
    rows = Path("/proc/net/tcp").read_text().splitlines()[1:]
    return len(set(_PORTS) - {int(row.split()[1].partition(":")[2], 16) for row in rows})


def wait_for_some() -> float:
    """Return the seconds waited."""
    began = time.monotonic()
    with suppress(TimedOut):
        for _ in Deadline(_HOLD_SECONDS).poll("privileged ports"):
            if free() >= _FEWEST_FREE:
                break
    return time.monotonic() - began
