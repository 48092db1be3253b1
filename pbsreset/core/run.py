"""What a strategy's steps act through."""

from collections.abc import Callable
from typing import TypeVar, cast

from pbsreset.core.archive import Archive
from pbsreset.core.installation import Installation
from pbsreset.core.model import Workload
from pbsreset.core.scheduler import Rebuild
from pbsreset.core.strategy import Situation
from pbsreset.errors import ResetFailed, TimedOut

Capability = TypeVar("Capability")

# A removal is asked for again after this long without progress, and ever more rarely after that.
_FIRST_REPEAT_SECONDS = 1.0
# With a fallback at hand, jobs that have not gone away for this long are not waited for.
_PATIENCE_SECONDS = 3.0


class Run:
    def __init__(
        self,
        installation: Installation,
        situation: Situation,
        archive: Archive,
        has_fallback: bool,
    ) -> None:
        self.scheduler = installation.scheduler
        self.situation = situation
        self.warn = installation.session.warn
        self._session = installation.session
        self._processes = installation.processes
        self._health = installation.health
        self._archive = archive
        self._has_fallback = has_fallback
        self._left = Workload()

    def capability(self, kind: Callable[..., Capability]) -> Capability:
        """The scheduler, seen as one of the optional protocols."""
        self.situation.require(cast(type, kind))
        return cast(Capability, self.scheduler)

    def note_processes(self) -> None:
        """Record which processes are the jobs'. Call it before anything removes a job."""
        self._processes.note()

    def kill_processes(self) -> None:
        """Kill the noted processes and all that they have started since, on every host."""
        self._processes.kill()

    def repeat_until_empty(self, remove: Callable[[], object]) -> None:
        """Call `remove`, and wait for the jobs to go. Call it again whenever they stop going."""
        remove()
        try:
            self._await_empty(remove)
        except TimedOut:
            # Time may run out within some request, which says nothing of the cause.
            if not self._left.total:
                raise
            with self._session.deadline.replaced(_PATIENCE_SECONDS):
                awaited = [f"{self._left} to go", *map(str, self._health.problems())]
            raise self._session.deadline.expired("\n  ".join(awaited)) from None

    def _await_empty(self, remove: Callable[[], object]) -> None:
        fewest, progress_at = None, 0.0
        interval = repeat_at = _FIRST_REPEAT_SECONDS
        for waited in self._session.deadline.poll("the jobs to go"):
            left = self._left = self.scheduler.look()
            if not left.total:
                return
            self._session.progress(f"waiting for {left} to go")
            # A job that enters the history leaves the total as it was, and is progress too.
            size = left.total, left.jobs
            if fewest is None or size < fewest:
                fewest, progress_at, repeat_at = size, waited, waited + interval
            elif self._has_fallback and waited - progress_at > _PATIENCE_SECONDS:
                raise ResetFailed(f"{left} stopped going away")
            # Jobs that have ended since may have entered the history, or freed a reservation.
            ripe = not left.jobs and left.total > left.on_hosts and progress_at == waited
            if ripe or waited >= repeat_at:
                self.note_processes()
                if not ripe:
                    self._health.repair()
                if left.total == left.on_hosts:
                    # The server has let go, and an execution daemon waits for the processes.
                    self.kill_processes()
                remove()
                interval *= 1.5
                repeat_at = waited + interval

    def archive_configuration(self) -> None:
        self._archive.add_configuration(self.capability(Rebuild).describe())

    def archive_logs(self) -> None:
        """Move the logs and core files out of the home. The daemons must have been stopped."""
        self._archive.add_logs(self.capability(Rebuild).log_files())
