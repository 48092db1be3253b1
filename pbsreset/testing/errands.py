"""What a test run asks of the scheduler. With sudo, these functions run in the root process."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pbsreset.baselines import differences
from pbsreset.core import engine
from pbsreset.core.inspection import configurable
from pbsreset.core.installation import opened
from pbsreset.errors import PbsResetError
from pbsreset.plugin.model import Configuration, Request, job_number
from pbsreset.plugin.scheduler import Configure, ListJobs
from pbsreset.results import Report
from pbsreset.testing import job_lines

# Beyond this many, jobs are counted and not named: listing them would slow the reset down.
_MOST_JOBS_NAMED = 1000


class Snapshot(NamedTuple):
    configuration: Configuration
    """Empty for a guest, and on a scheduler without baselines."""
    jobs: frozenset[str]
    """The numbers of the jobs and reservations."""
    with_processes: frozenset[str]
    """The numbers of the jobs that have processes, be they listed or not."""


def locate(request: Request) -> tuple[str, Path]:
    """The server and the home to which the environment leads."""
    with opened(request) as installation:
        return installation.site.server, installation.site.home.resolve()


def snapshot(request: Request) -> Snapshot:
    with opened(request) as installation:
        scheduler, configuration, listed, alive = installation.scheduler, {}, [], []
        installation.find_hosts()
        if isinstance(scheduler, Configure) and not request.guest:
            with configurable(installation):
                configuration = scheduler.configuration()
        if isinstance(scheduler, ListJobs):
            installation.processes.survey()
            marks = installation.processes.marks().values()
            alive = [mark.job for found in marks for mark in found if mark.processes]
            listed = [job.id for job in scheduler.list_jobs()]
        return Snapshot(
            configuration, *(frozenset(map(job_number, ids)) for ids in (listed, alive))
        )


def reset(request: Request, name_leaks: bool) -> tuple[Report, list[str] | None]:
    """The report, and a line for each job or process that was left. None if they were not named."""
    leaks = None

    def look_first(_consequences: str) -> bool:
        nonlocal leaks
        with suppress(PbsResetError), opened(request) as installation:
            workload = installation.workload_if_known()
            if ListJobs in installation.capabilities and workload:
                installation.find_hosts()
                leaks = (
                    job_lines.leaks(installation) if workload.total <= _MOST_JOBS_NAMED else None
                )
        return True

    # Look in place of asking to confirm, since that happens only if there is something to do.
    return engine.reset(request, look_first if name_leaks else None, None), leaks


def describe_jobs(request: Request) -> list[str]:
    with opened(request) as installation:
        scheduler, workload = installation.scheduler, installation.workload_if_known()
        if workload is None:
            return ["the server does not answer"]
        if isinstance(scheduler, ListJobs) and workload.total <= _MOST_JOBS_NAMED:
            return job_lines.details(scheduler.list_jobs())
        return [str(workload)] if workload.total else []


def save_with_changes(
    request: Request, name: str, layers: Sequence[list[differences.Difference]]
) -> None:
    """Save the request's baseline under another name, with these changes made to it."""
    assert request.baseline
    with opened(request) as installation, configurable(installation):
        base = installation.baselines.load(request.baseline)
        configuration = base.configuration
        for layer in layers:
            configuration = differences.applied(configuration, layer)
        installation.baselines.save(name, None, configuration, base.other_hosts)


def delete_baselines(request: Request, name: str) -> None:
    """Delete this one if it exists, and those named NAME.SOMETHING."""
    with opened(replace(request, baseline=None)) as installation, configurable(installation):
        for found in installation.baselines.names():
            if f"{found}.".startswith(f"{name}."):
                installation.baselines.delete(found)
