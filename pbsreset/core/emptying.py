"""Waits for the jobs to go, and acts whenever they stop going."""

from collections.abc import Callable

from pbsreset.core.installation import OpenInstallation
from pbsreset.errors import TimedOut
from pbsreset.plugin.recovery import DropRecords
from pbsreset.results import Workload

# Ask again after this long without progress, and half as long again each further time.
_FIRST_REPEAT_SECONDS, _REPEAT_GROWTH = 1.0, 1.5
# How long running jobs get to end on their signal, before newly submitted ones are deleted.
_ENDING_SECONDS = 10.0
# An execution daemon that keeps a record this long after its job and processes will keep it.
_STALE_RECORD_SECONDS = 4.0
# After a timeout, the health check that may name its cause gets this long.
_DIAGNOSIS_SECONDS = 3.0

CheckPace = Callable[[Workload, float, bool], None]
"""Told what is left, for how long none of it has gone, and whether new jobs come. It may raise."""


class Emptying:
    def __init__(self, installation: OpenInstallation, check_pace: CheckPace) -> None:
        self._installation = installation
        self._context = installation.context
        self._check_pace = check_pace
        self._left = Workload()

    def repeat(self, remove: Callable[[], object]) -> None:
        remove()
        try:
            self._await_empty(remove)
        except TimedOut:
            # Name the jobs that are left, in place of whichever request the time ran out in.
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
            # Count unfinished jobs too: one that enters the history leaves the total as it was.
            # Count them first, since records on hosts may show only once the jobs have gone.
            size = left.jobs, left.total
            if fewest is None or size < fewest:
                fewest, progress_at, repeat_at = size, waited, waited + interval
            self._check_pace(left, waited - progress_at, arriving)
            # Ask again at once when the last job has just ended and left history or a reservation.
            only_remains = not left.jobs and left.total > left.on_hosts and progress_at == waited
            # Delay the next round of deletes until the running jobs have ended, so that an escaped
            # submitter can be killed first. Without a pause, new jobs would start and never end.
            is_paused = self._installation.site.privileged
            is_early = is_paused and arriving and left.running and waited < _ENDING_SECONDS
            if only_remains or (waited >= repeat_at and not is_early):
                self._installation.processes.record()
                if not only_remains:
                    self._clear_the_way(left, waited - progress_at, arriving)
                remove()
                interval *= _REPEAT_GROWTH
                repeat_at = waited + interval

    def _clear_the_way(self, left: Workload, seconds_stalled: float, arriving: bool) -> None:
        installation, scheduler = self._installation, self._installation.scheduler
        installation.repair()
        only_records = left.total == left.on_hosts
        # With no job running, a job's process has escaped. An execution daemon may be waiting for
        # it, or it may be what submits the new jobs.
        if only_records or (arriving and not left.running):
            installation.processes.kill()
        is_stale = only_records and seconds_stalled > _STALE_RECORD_SECONDS
        if is_stale and installation.site.privileged and isinstance(scheduler, DropRecords):
            installation.health.repaired += scheduler.drop_records()
