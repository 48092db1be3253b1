"""The time that a run has left, and polling with back-off within it."""

from __future__ import annotations

import itertools
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from pbsreset.errors import TimedOut
from pbsreset.transport import signals

_FIRST_PAUSE = 0.002
_LONGEST_PAUSE = 0.5
# A pause is this share of the time already waited, which bounds the time lost to polling.
_PAUSE_SHARE = 0.05
# Putting things back gets this long, even when the time allowed for the run is up.
TIDYING_SECONDS = 15.0
# A wait may use this share of the time left. The rest is for finding out why it failed.
_WAITING_SHARE = 0.8

_log = logging.getLogger(__name__)


class Deadline:
    """A moment by which work must be done. All parts of one reset share one."""

    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds
        self.waits = 0
        """How often the run has waited for a change. An answer from before a wait is stale."""

    def remaining(self) -> float:
        """Every wait and every request asks this first, so it is where an interrupt is raised."""
        signals.check()
        return max(0.0, self._end - time.monotonic())

    def is_nearly_up(self) -> bool:
        """Whether so little is left that a wait may have been given up for lack of time."""
        return self.remaining() <= 2 * _LONGEST_PAUSE

    def allowance(self, seconds: float) -> float:
        """At most `seconds`, and little enough to leave time for explaining a failure."""
        return min(seconds, self.remaining() * _WAITING_SHARE)

    def expired(self, waiting_for: str) -> TimedOut:
        """The error to raise when time is up."""
        return TimedOut(f"timed out waiting for {waiting_for}")

    def poll(self, waiting_for: str | Callable[[], str]) -> Iterator[float]:
        """Yield the seconds waited, ever more slowly, until the caller leaves or time is up."""
        describe = waiting_for if callable(waiting_for) else lambda: waiting_for
        began = time.monotonic()
        for attempt in itertools.count():
            yield time.monotonic() - began
            if not attempt:
                _log.debug("waiting for %s", describe())
            pause = min(_FIRST_PAUSE + (time.monotonic() - began) * _PAUSE_SHARE, _LONGEST_PAUSE)
            # Give up two pauses early. If the last attempt itself timed out, the error would
            # name that request, and not what was being waited for.
            if self.remaining() <= 2 * pause:
                raise self.expired(describe())
            time.sleep(pause)
            self.waits += 1

    @contextmanager
    def limited(self, seconds: float) -> Iterator[None]:
        """Within the block, time is up after `seconds` at the latest."""
        with self.replaced(min(seconds, self.remaining())):
            yield

    @contextmanager
    def replaced(self, seconds: float) -> Iterator[None]:
        """Within the block there are `seconds`, even if time was already up."""
        outer, self._end = self._end, time.monotonic() + seconds
        try:
            yield
        finally:
            self._end = outer

    def tidying(self) -> AbstractContextManager[None]:
        """Within the block there is time to tidy up, even if time was already up."""
        return self.replaced(max(TIDYING_SECONDS, self.remaining()))

    def extend(self, seconds: float) -> None:
        self._end += seconds
