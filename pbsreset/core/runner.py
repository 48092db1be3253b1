"""Runs a route's steps, and decides what happens when one fails or stalls.

1. A live route is tried again if the cause of its failure has been repaired.
2. Otherwise it switches to a fallback plan that can cure that failure in the time left. It also
   does so if its jobs stop going away, or if restoring a cold copy would finish sooner.
3. With no such plan, or on an interrupt, it rolls back and raises.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from contextlib import suppress

from pbsreset.core import checks, rollback
from pbsreset.core.installation import OpenInstallation, readable_errors
from pbsreset.core.steps import Route, Stage
from pbsreset.errors import HostsUninspected, Refused, ResetFailed, SchedulerError, TimedOut
from pbsreset.plugin import Plan, Purge, Workload
from pbsreset.plugin.recovery import DropRecords
from pbsreset.transport import signals

# A route is tried again at most this often, since a daemon may die on every try.
_MOST_RETRIES = 3
# If there is a fallback, switch to it when no job has gone for this long.
_STALL_SECONDS, _STALL_WITH_ONLY_RECORDS_SECONDS = 3.0, 12.0
# If there is none, fail after this long. A server looks at a reservation only every 30 s.
_GIVE_UP_SECONDS, _GIVE_UP_WITH_RESERVATIONS_SECONDS = 15.0, 45.0
# The timeout of one request in each stage: with a fallback that could help, and without one.
# A setting takes milliseconds, unless a hook blocks for its 30 s. One removal covers 1,000 jobs.
_REQUEST_TIMEOUTS = {Stage.SETTING: (6.0, 40.0), Stage.REMOVING: (30.0, math.inf)}
# Repeat a removal after this long without progress. Each further interval is longer by the factor.
_FIRST_REPEAT_SECONDS, _REPEAT_GROWTH = 1.0, 1.5
# How long running jobs get to end on their signal, before newly submitted ones are deleted.
_ENDING_SECONDS = 10.0
# An execution daemon that still has a job's record this long after the job ended will not drop it.
_STALE_RECORD_SECONDS = 4.0
# After a timeout, the health check that may name its cause gets this long.
_DIAGNOSIS_SECONDS = 3.0

_log = logging.getLogger(__name__)


class Runner:
    """Takes one route to its end state, by its fallbacks if need be."""

    def __init__(self, installation: OpenInstallation, route: Route) -> None:
        self._installation = installation
        self._context = installation.context
        self._route = route
        self._too_slow: str | None = None
        """Why the removal is being abandoned for a restore, once that has been decided."""
        self._left = Workload()
        """What the latest look found still to be removed."""

    def run(self) -> None:
        self._installation.health.accept_events(self._route.situation.problems)
        self._context.should_give_way = self._copy_is_quicker
        failures = 0
        try:
            while True:
                self._too_slow, killed = None, self._installation.processes.killed
                try:
                    with readable_errors():
                        return self._run_steps()
                except ResetFailed as failure:
                    failures += 1
                    if not (failures <= _MOST_RETRIES and self._cause_removed(failure, killed)):
                        self._fall_back(failure)
        except BaseException:
            self._context.request_timeout = math.inf
            rollback.roll_back(self._installation, daemons_stopped=self._route.plan.cold)
            raise
        finally:
            self._context.request_timeout = math.inf

    def _run_steps(self) -> None:
        installation, route = self._installation, self._route
        step_context = route.step_context(self._repeat_until_empty)
        for stage, step in route.staged_steps():
            route.stage = stage
            _log.debug("step: %s", step.name)
            self._context.request_timeout = self._request_timeout(stage)
            self._context.progress(step.name)
            signals.check()
            route.steps_begun.append(step.name)
            step.action(step_context)
        route.stage = Stage.COMMON
        installation.replacement.drop_old_home()
        if installation.journal.pending:
            if installation.processes.hidden:
                # Keep the jobs' evidence, so that the next reset reports the same unreadable
                # processes and does not pass.
                installation.processes.record()
            else:
                installation.processes.forget()
            installation.journal.reset_verified()
        installation.require_all_hosts()
        installation.processes.require_all_seen()

    def _request_timeout(self, stage: Stage) -> float:
        """Short enough that one unanswered request leaves the time that a cold fallback needs."""
        route = self._route
        with_fallback, seconds = _REQUEST_TIMEOUTS.get(stage, (math.inf, math.inf))
        cold = next((plan for plan in route.plans_in_reserve() if plan.cold), None)
        if route.plan.fallback and stage is Stage.REMOVING:
            seconds = with_fallback
        if cold and not route.plan.cold and stage in _REQUEST_TIMEOUTS:
            needed = checks.seconds_needed(route.situation, cold)
            spare = self._context.deadline.remaining() - needed
            # Allow half of the spare time. Under a second, a slow answer would pass for a hang.
            seconds = min(with_fallback, spare / 2) if spare / 2 >= 1 else seconds
        return seconds

    def _repeat_until_empty(self, remove: Callable[[], object]) -> None:
        self._left = Workload()
        remove()
        try:
            self._await_empty(remove)
        except TimedOut:
            # Report the jobs that are left. The request that happened to time out says less.
            if not self._left.total or self._context.deadline.remaining() > _DIAGNOSIS_SECONDS:
                raise
            with self._context.deadline.replaced(_DIAGNOSIS_SECONDS):
                awaited = [f"{self._left} to go", *map(str, self._installation.health.problems())]
            raise self._context.deadline.expired("\n  ".join(awaited)) from None

    def _await_empty(self, remove: Callable[[], object]) -> None:
        fewest, progress_at, arriving = None, 0.0, False
        interval = repeat_at = _FIRST_REPEAT_SECONDS
        for waited in self._context.deadline.poll("the jobs to go"):
            before, left = self._left, self._installation.scheduler.look()
            self._left = left
            if not left.total:
                return
            self._context.progress(f"waiting for {left} to go")
            arriving = arriving or (fewest is not None and left.jobs > before.jobs)
            # Measure progress by unfinished jobs, then by the total. The total alone stays level
            # when a job enters the history, and may rise when records on hosts come to light.
            size = left.jobs, left.total
            if fewest is None or size < fewest:
                fewest, progress_at, repeat_at = size, waited, waited + interval
            self._check_pace(left, waited - progress_at, arriving)
            # Remove again at once if the last job has just gone, leaving history or a reservation.
            only_remains = not left.jobs and left.total > left.on_hosts and progress_at == waited
            # Delay the next round of deletes until the running jobs have ended, so that an escaped
            # submitter can be killed first. Without a pause, new jobs would start and never end.
            is_paused = self._installation.site.privileged
            is_early = is_paused and arriving and left.running and waited < _ENDING_SECONDS
            if only_remains or (waited >= repeat_at and not is_early):
                self._installation.processes.record()
                if not only_remains:
                    self._remove_obstacles(left, waited - progress_at, arriving)
                remove()
                interval *= _REPEAT_GROWTH
                repeat_at = waited + interval

    def _remove_obstacles(self, left: Workload, seconds_stalled: float, arriving: bool) -> None:
        """Deal with what stalls a removal: dead daemons, escaped processes and stale records."""
        installation, scheduler = self._installation, self._installation.scheduler
        installation.repair()
        only_records = left.total == left.on_hosts
        # No job is running, so any job process has escaped from its job. Kill it: an execution
        # daemon may be waiting for it, or it may be what submits the new jobs.
        if only_records or (arriving and not left.running):
            installation.processes.kill()
        is_stale = only_records and seconds_stalled > _STALE_RECORD_SECONDS
        if is_stale and installation.site.privileged and isinstance(scheduler, DropRecords):
            installation.health.repaired += scheduler.drop_records()

    def _copy_is_quicker(self, seconds_left: float) -> bool:
        """Whether restoring the baseline's cold copy would finish before the removal does."""
        cold = self._route.plan.fallback
        usable = cold and cold.uses_copy and not self._route.situation.uninspected_hosts
        if cold and usable and seconds_left > cold.seconds and not self._too_slow:
            with suppress(Refused):
                self._route.check(cold)
                self._too_slow = f"removing the rest would take about {seconds_left:.0f} s"
        return self._too_slow is not None

    def _check_pace(self, left: Workload, seconds_stalled: float, arriving: bool) -> None:
        """Raise if the removal was abandoned for a restore, or has stalled for too long."""
        route, only_records = self._route, left.total == left.on_hosts
        if self._too_slow:
            raise ResetFailed(self._too_slow)
        # Wait longer for stale records, so that this route gets to drop them itself.
        can_drop = only_records and isinstance(self._installation.scheduler, DropRecords)
        allowed = _STALL_WITH_ONLY_RECORDS_SECONDS if can_drop else _STALL_SECONDS
        if route.plan.fallback and seconds_stalled > allowed:
            raise ResetFailed(f"{left} stopped going away")
        # Under an ordinary delete, a running job may take its time over its signals or epilogue.
        may_linger = left.running and (route.plan.gentle or route.situation.request.spares_jobs)
        limit = _GIVE_UP_WITH_RESERVATIONS_SECONDS if left.reservations else _GIVE_UP_SECONDS
        if seconds_stalled > limit and not may_linger:
            if arriving:
                advice = "new jobs keep coming, from no job's process; stop what submits them"
            elif only_records:
                advice = "restart the execution daemon, or run pbsreset as root for all users"
            else:
                can_purge = Purge in route.situation.capabilities and not route.plan.restarts
                harder = "fast-kill" if route.plan.gentle else "purge" if can_purge else "wipe"
                advice = f"try --strategy {harder}"
            lines = [f"{left} stopped going away {seconds_stalled:.0f} s ago; {advice}"]
            raise TimedOut("\n  ".join([*lines, *map(str, self._installation.health.problems())]))

    def _cause_removed(self, failure: ResetFailed, killed_before: int) -> bool:
        """Whether a live route is worth another try, as after starting a daemon that died."""
        route, installation = self._route, self._installation
        if route.plan.cold:
            return False
        # An escaped process may have submitted a job in its last moment.
        if route.stage is Stage.CONFIRMING and installation.processes.killed > killed_before:
            return True
        with suppress(ResetFailed), readable_errors():
            if isinstance(failure, SchedulerError) and installation.repair():
                self._context.warn(f"tried again after: {failure}")
                return True
        return False

    def _cures(self, failure: ResetFailed) -> list[Plan]:
        """The fallback plans that could succeed after this failure."""
        route, plans = self._route, self._route.plans_in_reserve()
        if not plans or isinstance(failure, HostsUninspected) or route.stage is Stage.COMMON:
            return []
        if route.stage in (Stage.REMOVING, Stage.CONFIRMING):
            return plans
        # A new home can cure a daemon that will not run. It cannot cure a node or a full disk.
        if route.stage is Stage.SETTLING and not self._installation.has_dead_daemons():
            return []
        # Every live route starts daemons and changes settings alike, so only a cold one can help.
        return [plan for plan in plans if plan.cold]

    def _fall_back(self, failure: ResetFailed) -> None:
        """Switch to the next plan that may cure the failure, or raise it if there is none."""
        route = self._route
        for plan in self._cures(failure) if self._context.deadline.remaining() else []:
            try:
                route.check(plan)
            except Refused as refusal:
                name = plan.strategy or route.strategy
                self._context.warn(f"could not fall back to {name}: {refusal}")
                continue
            cause = str(failure).splitlines()[0].rstrip(":")
            route.reason += f"; {route.strategy} gave way: {cause}"
            route.switch_to(plan)
            return
        raise failure
