"""Tells the tests' jobs from others, and removes them. With sudo, this runs as root."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import NamedTuple

import psutil

from pbsreset.core import engine
from pbsreset.core.installation import OpenInstallation, opened
from pbsreset.core.journal import Journal
from pbsreset.errors import Message, Option, PbsResetError, Refused, ResetFailed
from pbsreset.plugin.model import Job, Request, job_number
from pbsreset.plugin.scheduler import FindOutput, JobOutput, ListJobs
from pbsreset.plugin.strategy import ObservedSituation
from pbsreset.results import Report, Workload, counted
from pbsreset.testing import job_lines, tags, watcher
from pbsreset.testing.config import SessionConfig
from pbsreset.transport.deadline import Deadline

# Beyond this many, jobs are counted and not named: listing them would slow the reset down.
_MOST_JOBS_NAMED = 1000


class Found(NamedTuple):
    """The jobs in a request's scope."""

    listed: list[Job]
    processes: dict[str, list[job_lines.Process]]
    """By job number. A job that has ended may be among these, and no longer listed."""

    @property
    def numbers(self) -> frozenset[str]:
        ids = [name for job in self.listed for name in (job.id, *job.parts)]
        return frozenset([*map(job_number, ids), *self.processes])

    @property
    def unfinished(self) -> list[Job]:
        return [job for job in self.listed if not job.finished]

    @property
    def is_active(self) -> bool:
        return bool(self.unfinished or self.processes)

    def tagged(self, wanted: Collection[str]) -> Found:
        jobs = [job for job in self.listed if tags.carries(job, wanted)]
        numbers = set(Found(jobs, {}).numbers)
        # A job that is listed no more shows its tag only in what its processes have inherited.
        for number in self.processes.keys() - Found(self.listed, {}).numbers:
            if any(_has_inherited(process, wanted) for process in self.processes[number]):
                numbers.add(number)
        return self._only(numbers)

    def named(self, patterns: Collection[str]) -> Found:
        jobs = [job for job in self.listed if any(fnmatchcase(job.name, one) for one in patterns)]
        return self._only(Found(jobs, {}).numbers)

    def without(self, numbers: Collection[str]) -> Found:
        return self._only(self.numbers.difference(numbers))

    def lines(self) -> list[str]:
        return job_lines.leaks(self.unfinished, self.processes)

    def _only(self, numbers: Collection[str]) -> Found:
        return Found(
            [job for job in self.listed if job_number(job.id) in numbers],
            {number: found for number, found in self.processes.items() if number in numbers},
        )


class Outcome(NamedTuple):
    report: Report
    removed: list[str]
    """A line for each job that went, or their counts if they were not named."""
    strangers: tuple[Job, ...] = ()
    """In the scope own: the new jobs that stay, since they carry no test run's tag."""


def find(request: Request) -> Found:
    with opened(request) as installation:
        return _find(installation)


def _find(installation: OpenInstallation) -> Found:
    if not isinstance(installation.scheduler, ListJobs):
        return Found([], {})
    installation.find_hosts()
    listed = list(installation.scheduler.list_jobs())
    installation.processes.survey()
    return Found(listed, _surveyed_processes(installation))


def _surveyed_processes(installation: OpenInstallation) -> dict[str, list[job_lines.Process]]:
    processes: dict[str, list[job_lines.Process]] = {}
    for host, marks in installation.processes.surveyed.items():
        elsewhere = None if host == installation.context.hosts.here else host
        for mark in marks:
            # Count those in doubt too. Otherwise a reset of chosen jobs would spare their job, and
            # pass without a word.
            for pid in [*(pid for pid, _started in mark.processes), *mark.doubted]:
                found = processes.setdefault(job_number(mark.job), [])
                found.append(job_lines.Process(pid, elsewhere))
    return processes


def _has_inherited(process: job_lines.Process, wanted: Collection[str]) -> bool:
    with suppress(psutil.Error):
        values = psutil.Process(process.pid).environ().values() if process.host is None else ()
        return any(tags.is_in(value, wanted) for value in values)
    return False


def check_nothing_is_lost(
    config: SessionConfig, tag: str, killed_tags: Collection[str], is_nested: bool
) -> frozenset[str]:
    """Refuse if a reset would remove work that is neither this run's nor a killed run's.

    Returns the finished jobs that were there. They hinder no test, so they are only spared.
    """
    # In a nested session or after a worker's crash, an earlier session has made this check, and has
    # had the scheduler to itself ever since.
    was_checked = is_nested or config.follows_crash
    with opened(request := config.request()) as installation:
        site = installation.site
        if tags.may_remove_anything(request, site):
            return frozenset()
        if (workload := installation.workload_if_known() or _start_server(installation)) is None:
            # A killed run or reset may have left the server broken, and a reset must then mend it.
            if was_checked or killed_tags or Journal.exists(site.home):
                return frozenset()
            raise _refusal(config, site.server, ["whatever it holds; it does not answer"])
        found = _find(installation)
        can_list = ListJobs in installation.capabilities
        seen = watcher.last_seen(site, installation.context.deadline) if killed_tags else None
    older = found.without(found.tagged([tag, *killed_tags]).numbers)
    older = older.without([job_number(name) for name in (seen.reservations if seen else ())])
    lines = older.lines() if can_list else [str(workload)] * bool(workload.total)
    if can_list and workload.triggers not in (0, seen and seen.triggers):
        lines.append(counted(workload.triggers, "trigger"))
    if lines and not was_checked:
        raise _refusal(config, site.server, lines)
    # Leave out those of other test runs and of canaries, which nobody wants to keep.
    others = older.without(older.tagged([tags.ANY]).numbers)
    return Found([job for job in others.listed if job.finished], {}).numbers


def _start_server(installation: OpenInstallation) -> Workload | None:
    """Start the dead daemons, and remove nothing."""
    # A dry run makes sure of every guard, and changes nothing.
    engine.reset(replace(installation.context.request, strategy="auto", dry_run=True), None, None)
    with suppress(ResetFailed), installation.locked():
        installation.health.repair()
    return installation.workload_if_known()


def _refusal(config: SessionConfig, server: str, lines: list[str]) -> Refused:
    return Refused(
        Message(
            f"a reset would remove what server {server} had before this test run began:\n",
            *(f"  {line}\n" for line in job_lines.first_few(lines)),
            "to remove only the tests' own jobs, ",
            Option("scope", "own"),
            "\nto give the tests a scheduler of their own, run them under `pbsreset private`",
            f"\nto remove all this now, run {config.command()}",
            "\nto let every test run remove whatever it finds, ",
            Option("server", server),
        )
    )


def remove_all(request: Request, name_them: bool) -> Outcome:
    """Reset everything that the request does not spare."""
    named = None

    def name_jobs(installation: OpenInstallation, seen: ObservedSituation) -> None:
        nonlocal named
        scheduler, workload = installation.scheduler, seen.workload
        if isinstance(scheduler, ListJobs) and workload and workload.total <= _MOST_JOBS_NAMED:
            with suppress(PbsResetError, OSError), installation.short_timeout():
                # Finished jobs are not named.
                listed = scheduler.list_jobs() if workload.total > workload.history else []
                named = Found(list(listed), _surveyed_processes(installation)).lines()
                named += [counted(workload.triggers, "trigger")] * bool(workload.triggers)

    reports = _repair_silent_server(request) if request.spared else []
    reports.append(engine.reset(request, None, None, name_jobs if name_them else None))
    report = _summed(reports)
    return Outcome(report, job_lines.counts(report) if named is None else named)


def remove_chosen(
    request: Request,
    wanted: Collection[str] | None,
    session_jobs: Collection[str] = (),
    killed_tags: Collection[str] = (),
) -> Outcome:
    """Reset the jobs with one of these tags, and then whatever they submitted meanwhile.

    With None, jobs need no tag. Those whose name matches a pattern in `session_jobs` stay,
    unless a killed run left them.
    Each round names the jobs that may go, so another that arrives during it is never touched.
    """
    chosen, removed, reports = frozenset[str](), list[str](), list[Report]()
    reports += _repair_silent_server(request) if wanted is None else []
    for _ in Deadline(request.timeout).poll("the tests' jobs to stop submitting others"):
        found = find(request)
        named = Found(found.unfinished, {}).named(session_jobs)
        staying = named.numbers - named.tagged(killed_tags).numbers
        ours = found if wanted is None else found.tagged(wanted)
        if staying & found.processes.keys():
            ours = ours.without(_of_no_known_job(request, found, staying))
        ours = ours.without(chosen | staying)
        if reports and not ours.numbers:
            break
        chosen |= ours.numbers
        removed += ours.lines()
        reports.append(engine.reset(replace(request, chosen=chosen), None, None))
        if not ours.is_active:
            break
    untagged = found.without(found.tagged([tags.ANY]).numbers)
    return Outcome(_summed(reports), removed, () if wanted is None else tuple(untagged.unfinished))


def _of_no_known_job(request: Request, found: Found, staying: frozenset[str]) -> frozenset[str]:
    """The numbers of the processes that any job may have started, even one that stays."""
    unlisted = found.without(Found(found.listed, {}).numbers).numbers
    return unlisted and unlisted - find(replace(request, spared=request.spared | staying)).numbers


def _repair_silent_server(request: Request) -> list[Report]:
    """By a reset that removes no job. It takes the server to tell which of them are to stay."""
    with opened(request) as installation:
        if installation.workload_if_known() is not None:
            return []
    return [engine.reset(replace(request, chosen=frozenset()), None, None)]


def _summed(reports: list[Report]) -> Report:
    return replace(
        reports[-1],
        jobs_removed=sum(one.jobs_removed for one in reports),
        history_removed=sum(one.history_removed for one in reports),
        reservations_removed=sum(one.reservations_removed for one in reports),
        processes_killed=sum(one.processes_killed for one in reports),
        drift=next((one.drift for one in reports if one.drift), ()),
        repaired=reports[0].repaired,
        warnings=tuple(dict.fromkeys(text for one in reports for text in one.warnings)),
        seconds=sum(one.seconds for one in reports),
    )


def evidence(request: Request, tag: str) -> tuple[list[str], list[JobOutput]]:
    """For the report of a test that failed: a line for each job, and where their output is."""
    with opened(request) as installation:
        scheduler, workload = installation.scheduler, installation.workload_if_known()
        if workload is None:
            return ["the server does not answer"], []
        lines = [str(workload)] if workload.total else []
        if workload.total > _MOST_JOBS_NAMED:
            return lines, []
        if isinstance(scheduler, ListJobs):
            lines = job_lines.details(scheduler.list_jobs())
        outputs = list(scheduler.job_outputs()) if isinstance(scheduler, FindOutput) else []
        if request.own_scope:
            # What the user's other jobs have written does not belong in a test's report.
            ours = _find(installation).tagged([tag]).numbers
            outputs = [output for output in outputs if job_number(output.job) in ours]
        return lines, outputs
