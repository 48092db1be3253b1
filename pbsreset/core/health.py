"""Finds the installation's problems, repairs dead daemons, and waits until it is healthy."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress

from pbsreset.errors import Message, Option, ResetFailed, TimedOut, Unhealthy
from pbsreset.plugin.context import SchedulerContext
from pbsreset.plugin.scheduler import Repair, Scheduler
from pbsreset.results import Problem, Workload, counted
from pbsreset.storage import make_private, state_directory
from pbsreset.toolkit.onhost import files

# Stop waiting for a node that has not come up this long after its daemons.
_SETTLING_SECONDS = 60.0
# If the reset started no daemon, wait only as long as one that the caller just started may need.
_UNTOUCHED_SECONDS = 20.0
# An execution daemon drops its record of a job well within this time after the server has.
_RECORD_SECONDS = 2.0


class Health:
    def __init__(self, context: SchedulerContext, scheduler: Scheduler) -> None:
        self._context = context
        self._scheduler = scheduler
        self._stamp = state_directory(scheduler.site.home) / "events-accepted"
        is_stamped = os.path.lexists(self._stamp)
        self._accepted_until = self._stamp.lstat().st_mtime if is_stamped else 0.0
        self.repaired: list[str] = []

    def problems(self) -> tuple[Problem, ...]:
        if self._context.request.own_scope:
            # In the scope `own`, problems are only warnings: a shared cluster always has a node
            # down, and an ordinary user cannot repair it.
            for problem in self._scheduler.health():
                self._context.warn(f"{problem.part}: {problem.message}")
            return ()
        return tuple(
            problem
            for problem in self._scheduler.health()
            if problem.happened_at is None or problem.happened_at > self._accepted_until
        )

    def accept_events(self, problems: Sequence[Problem]) -> None:
        """Turn crashes from before this reset into warnings. Only one during it is a failure."""
        for problem in problems:
            if problem.happened_at is not None:
                self._context.warn(f"from before this reset: {problem}")
                # Add a millisecond, since the stamp's time is rounded when it is stored.
                self._accepted_until = max(self._accepted_until, problem.happened_at + 0.001)
                if self._scheduler.site.privileged and not self._context.request.dry_run:
                    # Ignore a failed write, since the core file may have filled the disk. The next
                    # reset then warns of the same crash again.
                    with suppress(OSError):
                        make_private(self._stamp.parent)
                        files.write(str(self._stamp), b"", 0o644)
                        os.utime(self._stamp, (self._accepted_until,) * 2, follow_symlinks=False)

    def stale_records(self, workload: Workload | None) -> tuple[Problem, ...]:
        """A problem if execution daemons still hold records of ended jobs after a short wait."""
        deadline, is_privileged = self._context.deadline, self._scheduler.site.privileged
        if not (workload and workload.on_hosts and not workload.jobs and is_privileged):
            return ()
        with suppress(ResetFailed), deadline.limited(_RECORD_SECONDS):
            for _ in deadline.poll("job records to go"):
                if (left := self._scheduler.look()).jobs or left.on_hosts < workload.on_hosts:
                    return ()
        records = counted(workload.on_hosts, "job record")
        return (Problem("execution hosts", f"{records} with no job; a reset removes them"),)

    def repair(self) -> bool:
        """Start dead daemons and wake frozen ones. True if there were any."""
        if not (self._scheduler.site.privileged and isinstance(self._scheduler, Repair)):
            return False
        done = self._scheduler.repair()
        self.repaired += done
        return bool(done)

    def settle(self, restarted: bool = True) -> None:
        """Wait until healthy. A problem that waiting cannot cure gets one repair, then raises."""
        deadline, may_repair = self._context.deadline, True
        problems: tuple[Problem, ...] = ()
        try:
            seconds = _SETTLING_SECONDS if restarted or self.repaired else _UNTOUCHED_SECONDS
            with deadline.limited(seconds):
                for _ in deadline.poll("health"):
                    found = self.problems()
                    if not found:
                        return
                    # Keep the earlier findings if the time limit may have cut this look short.
                    problems = problems if problems and deadline.is_nearly_up() else found
                    self._context.progress(f"waiting for {problems[0].part}")
                    if not all(problem.passing for problem in problems):
                        if not (may_repair and self.repair()):
                            break
                        may_repair = False
        except TimedOut:
            if not problems:
                raise
            advice = "this did not pass by itself; mend it, or take a node that is away offline"
            if deadline.is_nearly_up():
                advice = Message(
                    "time ran out; if that is only slowness, raise ", Option("timeout")
                )
            raise Unhealthy(Message(f"{unhealthy(problems)}\n  ", advice)) from None
        raise unhealthy(problems)


def unhealthy(problems: Sequence[Problem]) -> Unhealthy:
    return Unhealthy("\n  ".join(["not healthy:", *map(str, problems)]))
