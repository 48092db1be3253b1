"""Records the state that a test run begins with, and deals with what a killed run has left."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pbsreset import api
from pbsreset.baselines import differences
from pbsreset.core import engine, inspection
from pbsreset.core.installation import opened, readable_errors
from pbsreset.core.journal import Journal
from pbsreset.core.options import Target
from pbsreset.errors import Refused
from pbsreset.plugin.model import EndState, Request
from pbsreset.plugin.scheduler import Configure, ListJobs
from pbsreset.testing import errands, watcher
from pbsreset.testing.claim import claimed
from pbsreset.transport import remote
from pbsreset.transport.deadline import Deadline

_PREFIX = "test-run-"
SAVED = f"{_PREFIX}0"
"""The baseline that holds a run's beginning. It outlives a run that does not end clean."""
_MOST_LINES_SHOWN = 10


class Order(NamedTuple):
    request: Request
    target: Target
    baseline_file: Path | None
    tester: int
    """The pid of the process that runs the tests."""
    flags: str
    """What the user must add to a pbsreset command for it to reach this scheduler."""


class Beginning(NamedTuple):
    baseline: str | None
    spared: frozenset[str]
    spare_name: str
    """Free for baselines named SPARE_NAME.SOMETHING, which go when the run ends."""
    warnings: list[str]


@contextmanager
def held(order: Order) -> Iterator[Beginning]:
    """Claim the server and record the beginning. The caller deletes SAVED if it ends clean."""
    request, warnings = order.request, list[str]()
    with opened(request) as installation:
        site, has_baselines = installation.site, Configure in installation.capabilities
        if request.guest:
            installation.require(ListJobs)
        elif not site.privileged:
            raise Refused(
                'resetting the whole scheduler needs root; set scope="own" to remove only the jobs '
                "that these tests submit, or sudo=True to reset through sudo (which grants root)"
            )
        elif request.baseline or order.baseline_file:
            installation.require(Configure)
    spare_name = f"{SAVED}.{time.time_ns()}"
    with ExitStack() as exits:
        exits.enter_context(remote.channels_kept_open())
        with readable_errors():
            is_outermost = exits.enter_context(
                claimed(site, order.tester, Deadline(request.timeout))
            )
        if request.guest or not has_baselines:
            older = errands.snapshot(request) if request.guest else None
            spared = older.jobs | older.with_processes if older else frozenset()
            yield Beginning(None, spared, spare_name, warnings)
            return
        exits.callback(errands.delete_baselines, request, spare_name)
        baseline, left = request.baseline, _tidy_up(order) if is_outermost else []
        if baseline is None:
            warnings += _start_the_server(request)
            if not order.baseline_file and (obstacle := _obstacle_to_baselines(request)):
                warnings.append(f"only jobs are reset, and settings stay: {obstacle}")
                yield Beginning(None, frozenset(), spare_name, warnings)
                return
        if order.baseline_file:
            api.import_baseline(baseline := spare_name, order.baseline_file, **order.target)
        elif baseline is None and is_outermost:
            baseline = SAVED
            goes_back = SAVED in left and _should_go_back(order)
            with readable_errors():
                exits.enter_context(watcher.watching(site, SAVED, order.target))
            warnings += _go_back(request) if goes_back else _save(request, SAVED)
        elif baseline is None:
            warnings += _save(request, baseline := spare_name)
        warnings += [advice(name, order.flags) for name in left if name != baseline]
        yield Beginning(baseline, frozenset(), spare_name, warnings)


def advice(name: str, flags: str) -> str:
    return (
        f"a test run did not end clean; `pbsreset --baseline {name}{flags}` returns to the state "
        f"that it began with, and `pbsreset baseline delete {name}{flags}` forgets that state"
    )


def _tidy_up(order: Order) -> list[str]:
    """Delete the passing baselines of killed runs, and return their beginnings."""
    names = [name for name in api.list_baselines(**order.target) if name.startswith(_PREFIX)]
    passing = [name for name in names if name.startswith(f"{SAVED}.")]
    for name in passing:
        api.delete_baseline(name, **order.target)
    return [name for name in names if name not in passing]


def _start_the_server(request: Request) -> list[str]:
    with opened(request) as installation:
        if installation.workload_if_known():
            return []
    return _empty(request)


def _obstacle_to_baselines(request: Request) -> str | None:
    """Why this installation can have none, although its scheduler has them."""
    with opened(request) as installation:
        assert isinstance(installation.scheduler, Configure)
        try:
            installation.scheduler.configuration()
        except Refused as refusal:
            return str(refusal)
    return None


def _empty(request: Request) -> list[str]:
    """Keep the configuration. This starts dead daemons, and finishes a reset that was killed."""
    report = engine.reset(replace(request, strategy="auto", end_state=EndState.EMPTY), None, None)
    return [*report.repaired, *report.warnings]


def _save(request: Request, name: str) -> list[str]:
    with opened(request) as installation:
        was_cut_off = Journal.exists(installation.site.home)
    warnings = _empty(request) if was_cut_off else []
    with opened(request) as installation:
        inspection.save_baseline(installation, name, cold_copy=True)
    return warnings


def _should_go_back(order: Order) -> bool:
    """Whether what differs from the last run's beginning is that run's doing. Raises if unsure."""
    with opened(order.request) as installation:
        at_its_end = watcher.last_seen(installation.site, installation.context.deadline)
        with inspection.configurable(installation) as scheduler:
            try:
                saved = installation.baselines.load(SAVED)
            except Refused:
                return False  # It is from another host or version, so there is no way back.
            installation.find_hosts(also=saved.other_hosts)
            if not (drift := list(scheduler.drift(saved.configuration))):
                return False
            # Allow values that are as at the beginning: a session fixture may have set them again.
            if at_its_end is not None and (
                not scheduler.drift(at_its_end)
                or differences.is_a_mix(scheduler.configuration(), at_its_end, saved.configuration)
            ):
                return True
    doubt = "may have been" if at_its_end is None else "has been"
    lines = [
        f"the last test run did not end clean, and the configuration {doubt} changed since. "
        "It differs from that run's beginning:",
        *(f"  {line}" for line in drift[:_MOST_LINES_SHOWN]),
        *["  ..."] * (len(drift) > _MOST_LINES_SHOWN),
        f"to undo that: `pbsreset --baseline {SAVED}{order.flags}`",
        f"to keep it:   `pbsreset baseline delete {SAVED}{order.flags}`",
    ]
    raise Refused("\n".join(lines))


def _go_back(request: Request) -> list[str]:
    back = replace(request, strategy="auto", end_state=EndState.BASELINE, baseline=SAVED)
    undone = "; ".join(engine.reset(back, None, None).drift[:_MOST_LINES_SHOWN])
    return [f"the last test run did not end clean, so its changes were undone: {undone}"]
