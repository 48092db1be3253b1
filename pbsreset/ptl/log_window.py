"""Keeps `log_match` from seeing old lines that PTL's own reverts would have pushed out of view.

It reads a log's last lines only, 50 by default. A test that expects a line to be absent can pass
just because the reverts have logged so much since an earlier test wrote it.
"""

from __future__ import annotations

import inspect
import time
from bisect import bisect_right
from collections.abc import Callable
from typing import Any

from ptl.utils.pbs_logutils import PBSLogUtils

# What PTL's tearDown and setUp add to each log when there is nothing to undo, on OpenPBS 23.06.
_LINES_OF_A_REVERT = {"Server": 320, "MoM": 70, "Scheduler": 20}


class LogWindow:
    def __init__(self) -> None:
        self._reverts: list[float] = []

    def note_revert(self) -> None:
        """For a revert that has just ended, and that PTL did not do itself."""
        self._reverts.append(time.time())

    def log_lines(self, own: Callable[..., Any], *given: Any, **named: Any) -> Any:
        lines = own(*given, **named)
        call = inspect.signature(own).bind(*given, **named)
        call.apply_defaults()
        size, from_the_end = str(call.arguments["n"]), call.arguments["tail"]
        kinds = [kind.__name__ for kind in type(call.arguments["logtype"]).__mro__]
        each = next((_LINES_OF_A_REVERT[kind] for kind in kinds if kind in _LINES_OF_A_REVERT), 0)
        if not (lines and each and from_the_end and size.isdecimal()):
            return lines
        return in_view(lines, int(size), self._reverts, each)


def in_view(lines: list[str], size: int, reverts: list[float], each: int) -> list[str]:
    """The lines that would be among the last `size`, had each revert logged `each` more lines."""

    def is_in_view(place: int) -> bool:
        # The further lines of a message have no time, and go with the next that has one.
        stamps = (line.partition(";")[0] for line in lines[place:])
        written = next(filter(None, map(PBSLogUtils.convert_date_time, stamps)), time.time())
        later_reverts = len(reverts) - bisect_right(reverts, written)
        return len(lines) - place + each * later_reverts <= size

    # Use a binary search, since some tests ask for 10,000 lines, again and again.
    low, high = 0, len(lines)
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if is_in_view(middle) else (middle + 1, high)
    return lines[low:]
