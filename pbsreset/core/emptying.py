"""Waits for the jobs to go, and asks for their removal again whenever they stop going."""

from collections.abc import Callable

from pbsreset.core.installation import OpenInstallation
from pbsreset.errors import TimedOut
from pbsreset.results import Workload

# Ask again after this long without progress, and half as long again each further time.
_FIRST_REPEAT_SECONDS, _REPEAT_GROWTH = 1.0, 1.5
# After a timeout, the health check that may name its cause gets this long.
_DIAGNOSIS_SECONDS = 3.0


class Emptying:
    def __init__(
        self, installation: OpenInstallation, check_pace: Callable[[Workload, float], None]
    ) -> None:
        """`check_pace` is told what is left, and for how long none of it has gone. It may raise."""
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
            if not self._left.total:
                raise
            with self._context.deadline.replaced(_DIAGNOSIS_SECONDS):
                awaited = [f"{self._left} to go", *map(str, self._installation.health.problems())]
            raise self._context.deadline.expired("\n  ".join(awaited)) from None

    def _await_empty(self, remove: Callable[[], object]) -> None:
        processes, fewest, progress_at = self._installation.processes, None, 0.0
        interval = repeat_at = _FIRST_REPEAT_SECONDS
        for waited in self._context.deadline.poll("the jobs to go"):
            left = self._left = self._installation.scheduler.look()
            if not left.total:
                return
            self._context.progress(f"waiting for {left} to go")
            # Count unfinished jobs too: one that enters the history leaves the total as it was.
            size = left.total, left.jobs
            if fewest is None or size < fewest:
                fewest, progress_at, repeat_at = size, waited, waited + interval
            self._check_pace(left, waited - progress_at)
            # Ask again at once when the last job has just ended and left history or a reservation.
            only_remains = not left.jobs and left.total > left.on_hosts and progress_at == waited
            if only_remains or waited >= repeat_at:
                processes.record()
                if not only_remains:
                    self._installation.health.repair()
                if left.total == left.on_hosts:
                    # Kill what an execution daemon still waits for after the server has let go.
                    processes.kill()
                remove()
                interval *= _REPEAT_GROWTH
                repeat_at = waited + interval
