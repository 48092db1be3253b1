"""The calls that remove nothing: status, wait, and the handling of baselines."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from pbsreset.baselines import differences
from pbsreset.core import guards
from pbsreset.core.health import unhealthy
from pbsreset.core.installation import OpenInstallation
from pbsreset.core.journal import Journal
from pbsreset.core.routing import Auto, first_route
from pbsreset.errors import PbsResetError, Refused, TimedOut
from pbsreset.plugin.scheduler import Canary, Configure
from pbsreset.plugin.strategy import ObservedSituation
from pbsreset.results import Problem, Status


def status(installation: OpenInstallation) -> Status:
    context, site = installation.context, installation.site
    installation.find_hosts()
    workload = installation.workload_if_known()
    with installation.short_timeout():
        problems = installation.health.problems() + installation.health.stale_records(workload)
    installation.processes.survey()
    for doubt in installation.processes.hidden:
        context.warn(doubt)
    if Journal.exists(site.home):
        context.warn("a reset is under way, or was cut off and may have left scheduling off")
    sees_enough = context.request.server_only or not context.hosts.uninspected
    found = Status(
        ok=workload is not None and not problems and sees_enough,
        scheduler=installation.name,
        version=site.version,
        server=site.server,
        home=str(site.home),
        workload=workload,
        job_processes=len(installation.processes.alive),
        problems=problems,
        suspects=tuple(installation.processes.suspects),
        uninspected_hosts=dict(context.hosts.uninspected),
        warnings=tuple(context.warnings),
    )
    if problems or workload is None:
        return replace(found, remedy=_remedy(installation, found))
    return found if sees_enough else replace(found, remedy=context.hosts.remedy())


def _remedy(installation: OpenInstallation, found: Status) -> str:
    """What a plain reset would do. It reuses `found`, so as not to wait for a hung server twice."""
    site, context = installation.site, installation.context
    situation = ObservedSituation(
        request=context.request,
        scheduler=installation.name,
        site=site,
        capabilities=installation.capabilities,
        workload=found.workload,
        job_processes=found.job_processes,
        problems=found.problems,
        uninspected_hosts=tuple(found.uninspected_hosts),
    )
    try:
        steps = first_route(installation, situation, Auto()).steps()
        guards.check_privilege(site, context.request)
        installation.guard.check_server()
        installation.guard.check_hosts(context.hosts.others)
        if found.workload:
            installation.guard.check_age(found.workload)
    except PbsResetError as refusal:
        return f"`pbsreset` would be refused: {refusal}"
    if not steps:
        return "`pbsreset` would only take note of this, after which it no longer counts"
    return f"`pbsreset` would keep the configuration, and {'; '.join(step.name for step in steps)}"


def wait(installation: OpenInstallation) -> Status:
    context, scheduler = installation.context, installation.scheduler
    if context.request.canary:
        installation.require(Canary)
    problems: tuple[Problem, ...] = ()
    try:
        for _ in context.deadline.poll("health"):
            installation.find_hosts()
            problems = installation.health.problems()
            if all(problem.happened_at for problem in problems):
                break
            context.progress(f"waiting for {problems[0].part}")
    except TimedOut as error:
        raise TimedOut(f"timed out; {unhealthy(problems)}" if problems else str(error)) from None
    if problems:
        raise unhealthy(problems)
    installation.require_all_hosts()
    if context.request.canary and isinstance(scheduler, Canary):
        with installation.locked():
            scheduler.run_canary()
    return status(installation)


@contextmanager
def configurable(installation: OpenInstallation) -> Iterator[Configure]:
    """The scheduler, at a moment when no reset has anything switched off."""
    installation.require(Configure)
    assert isinstance(installation.scheduler, Configure)
    require_privilege(installation)
    with installation.locked():
        yield installation.scheduler


def require_privilege(installation: OpenInstallation) -> None:
    if not installation.site.privileged:
        raise Refused("baselines hold hooks and private files, so this needs root")


def save_baseline(installation: OpenInstallation, name: str, cold_copy: bool) -> None:
    with configurable(installation):
        journal = installation.journal
        if journal.settings or journal.unfinished:
            raise Refused("an earlier reset was interrupted; run pbsreset to finish it, then save")
        installation.find_hosts()
        installation.save_baseline(name, cold_copy)


def diff_baseline(installation: OpenInstallation, name: str) -> list[object]:
    """What the scheduler's `drift` gives, and a difference for each host that it cannot cover."""
    with configurable(installation) as scheduler:
        baseline = installation.baselines.load(name)
        installation.find_hosts(also=baseline.other_hosts)
        installation.context.baseline_saved_at = installation.baselines.saved_at(name)
        drift = scheduler.drift(baseline.configuration)
        installation.require_all_hosts()
        hosts = installation.context.hosts.reachable()
        return [*drift, *differences.unrecorded_hosts(baseline.configuration, hosts)]
