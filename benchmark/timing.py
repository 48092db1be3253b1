"""Times contenders in turn, each from the same state. Knows no scheduler."""

from __future__ import annotations

import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from benchmark.results import Notes, Run

Observer = Callable[[], "str | None"]
"""Says what is still wrong, or None when the system is clean and healthy."""

_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.5
# A pause of this share of the time waited so far keeps the error in a figure as small.
_PAUSE_SHARE = 0.03


class Failed(Exception):
    """A contender gave up, or a step of the benchmark did."""


@dataclass(frozen=True)
class Contender:
    name: str
    act: Callable[[], Notes | None]
    """The timed part. The note `own_seconds`, if returned, replaces the time that the call took."""
    how: str = "command"
    prepare: Callable[[], None] = field(default=lambda: None)
    """Not timed, and called before the load."""
    most_runs: int | None = field(default=None)
    """For a contender too slow to repeat as often as the others."""


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    load: Callable[[], None]
    """Brings about the same state before every run, whatever the last one left."""
    observer: Observer
    contenders: Sequence[Contender]
    repeats: int = 3
    already_clean: bool = False
    """With nothing to wait for, the observer only confirms, after the clock has stopped."""
    size: Mapping[str, int] = field(default_factory=dict)


def interleaved(contenders: Sequence[Contender], repeats: int) -> Iterator[Contender]:
    """Every round starts one contender later, so that none always goes first."""
    for done in range(repeats):
        due = [one for one in contenders if one.most_runs is None or done < one.most_runs]
        first = done % max(1, len(due))
        yield from due[first:] + due[:first]


def runs(case: Case, limit: float) -> Iterator[Run]:
    for contender in interleaved(case.contenders, case.repeats):
        contender.prepare()
        case.load()
        yield timed(contender, case, limit)


def timed(contender: Contender, case: Case, limit: float) -> Run:
    """The clock stops when the contender has returned and the observer is content."""
    notes: Notes = {}
    start = time.perf_counter()
    try:
        with _interrupted_after(limit):
            notes = dict(contender.act() or {})
        returned = time.perf_counter()
        wait_until(case.observer, limit - (returned - start))
        waited = 0.0 if case.already_clean else time.perf_counter() - returned
    except (Failed, subprocess.SubprocessError) as error:
        return Run(contender.name, contender.how, None, str(error), notes)
    own = float(notes.pop("own_seconds", returned - start))
    return Run(contender.name, contender.how, own + waited, None, {**notes, "returned_after": own})


def wait_until(observer: Observer, limit: float) -> None:
    start = time.perf_counter()
    while (wrong := observer()) is not None:
        waited = time.perf_counter() - start
        if waited > limit:
            raise Failed(f"at the time limit: {wrong}")
        time.sleep(min(_LONGEST_PAUSE, max(_FIRST_PAUSE, waited * _PAUSE_SHARE)))


@contextmanager
def _interrupted_after(seconds: float) -> Iterator[None]:
    def give_up(*_: object) -> None:
        raise Failed(f"had not returned after {seconds:g} s")

    earlier = signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)
