"""Keeps track of the jobs' processes on every host, and kills them."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import islice

from pbsreset.core.journal import Journal
from pbsreset.errors import ResetFailed
from pbsreset.plugin.context import SchedulerContext
from pbsreset.plugin.model import job_number
from pbsreset.plugin.private import FindsEscapees
from pbsreset.plugin.scheduler import Scheduler
from pbsreset.toolkit.onhost import killing, marks, procfs
from pbsreset.toolkit.onhost.marks import Mark

# A killed process frees even a terabyte in this time. One that outlasts it is stuck in the kernel.
_DYING_SECONDS = 45.0


class JobProcesses:
    def __init__(
        self, context: SchedulerContext, scheduler: Scheduler, journal: Callable[[], Journal]
    ) -> None:
        self._journal = journal
        self._context = context
        self._scheduler = scheduler
        self.killed = 0
        self.alive: list[str] = []
        self.suspects: list[str] = []
        self.hidden: list[str] = []
        """A warning for each process that may be a job's, but is unreadable."""
        self.own_job: str | None = None
        """The job inside which pbsreset itself runs."""
        self.surveyed: dict[str, list[Mark]] = {}
        """Each host's marks as of the last survey, with the processes that are in doubt."""
        self._reserved: set[str] = set()
        """The numbers of the jobs that this run has seen in reservations."""

    def survey(self) -> None:
        """Find the processes that belong to jobs now, or that did when they were last recorded."""
        hosts, user = self._context.hosts, self._context.request.user
        fresh = self._scheduler.job_marks()
        known = self._recorded_in_scope(fresh)
        variable, spares = self._scheduler.site.job_variable, self._context.request.spares
        if os.geteuid() and not self._context.request.own_scope and procfs.hides_other_users():
            self._context.warn("/proc has hidepid, so only your own dumpable processes were seen")
        own_programs = getattr(self._scheduler, "own_programs", ())
        common = variable, user, own_programs, str(self._scheduler.site.home)
        evidence = {
            host: [*known.get(host, []), *fresh.get(host, [])] for host in hosts.reachable()
        }
        evidence[hosts.here] += self._escapees(evidence[hosts.here])
        arguments = {
            host: (found, *common, [mark.job for mark in found if spares(mark.job)])
            for host, found in evidence.items()
        }
        self.surveyed, self.alive, self.suspects, self.hidden = {}, [], [], []
        for host, found in hosts.each(marks.survey, arguments).items():
            # Filter spared jobs out after the scan. Without their marks, the scan would report
            # their processes as suspects.
            ours = [mark for mark in found.marks if not spares(mark.job)]
            self.hidden += [f"on {host}, {doubt}" for mark in ours for doubt in mark.hidden]
            self.surveyed[host] = ours
            self.alive += [
                f"{process} of job {mark.job} on {host}"
                for mark in ours
                for process in found.alive[mark.job]
            ]
            if self._context.request.only != "reservations":
                self.suspects += [
                    f"{process} on {host}"
                    for process, job in found.suspects.items()
                    if not spares(job)
                ]
            if found.own_job and not spares(found.own_job):
                self.own_job = found.own_job

    def require_all_seen(self) -> None:
        if self.hidden:
            raise ResetFailed(
                "\n  ".join(["cannot tell whether every job has gone:", *self.hidden])
            )

    def marks(self) -> dict[str, list[Mark]]:
        """The surveyed marks without their doubts, which each scan finds anew."""
        return {
            host: [mark._replace(hidden=(), doubted=()) for mark in found]
            for host, found in self.surveyed.items()
        }

    def record(self) -> None:
        """Journal the evidence, which the scheduler destroys along with each job."""
        self.survey()
        journal = self._journal()
        for host, found in self.marks().items():
            if found:
                journal.replace_marks(host, [*self._out_of_scope(host), *found])
        journal.save()

    def kill(self) -> None:
        jobs = [(host, mark) for host, found in self.surveyed.items() for mark in found]
        rate = self._context.request.kill_rate
        if rate is None:
            self._kill(jobs)
            return
        waiting = iter([(host, mark) for host, mark in jobs if mark.processes])
        began, done = time.monotonic(), 0
        for _ in self._context.deadline.poll(f"the jobs to be killed at {rate:g} a second"):
            due = int((time.monotonic() - began) * rate) + 1 - done
            batch = list(islice(waiting, due))
            self._kill(batch)
            done += len(batch)
            if len(batch) < due:
                return

    def forget(self) -> None:
        """Drop the evidence for hosts that were seen clean. Other users' evidence is kept."""
        journal = self._journal()
        for host in self._context.hosts.reachable():
            others = self._out_of_scope(host) if self._context.request.spares_jobs else []
            journal.replace_marks(host, others)

    def _escapees(self, known: Sequence[Mark]) -> list[Mark]:
        """Marks for processes that only a private scheduler's tag ties to its jobs.

        The tag does not name the job, so there are none if a spared job may have started them.
        A request that chooses its jobs has to choose these marks too.
        """
        request, scheduler = self._context.request, self._scheduler
        if request.spared or request.only == "reservations":
            return []
        if scheduler.site.is_private and isinstance(scheduler, FindsEscapees):
            return [mark for mark in scheduler.escapees(known) if not request.spares(mark.job)]
        return []

    def _recorded_in_scope(self, fresh: Mapping[str, Sequence[Mark]]) -> dict[str, list[Mark]]:
        """The journal's marks for jobs in scope. A wider reset that failed may have left others."""
        known = self._journal().marks
        if self._context.request.only != "reservations":
            return known
        self._reserved |= {job_number(mark.job) for found in fresh.values() for mark in found}
        return {
            host: [mark for mark in found if job_number(mark.job) in self._reserved]
            for host, found in known.items()
        }

    def _out_of_scope(self, host: str) -> list[Mark]:
        """The journal's evidence for jobs that the last survey left out, such as other users'."""
        surveyed = {mark.job for mark in self.surveyed.get(host, [])}
        return [mark for mark in self._journal().marks.get(host, []) if mark.job not in surveyed]

    def _kill(self, jobs: list[tuple[str, Mark]]) -> None:
        by_host: dict[str, list[Mark]] = {}
        for host, mark in jobs:
            by_host.setdefault(host, []).append(mark)
        seconds = min(self._context.deadline.remaining(), _DYING_SECONDS)
        arguments = {host: (found, seconds) for host, found in by_host.items()}
        # Count the kill as a wait, which invalidates cached answers: until the processes have died,
        # they may change anything.
        self._context.deadline.waits += any(mark.processes for _, mark in jobs)
        self.killed += sum(self._context.hosts.each(killing.kill_jobs, arguments).values())
