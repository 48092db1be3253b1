"""One reset: guard, lock, look, choose, run the steps, resume, report."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from dataclasses import replace

from pbsreset.core import guards, registry
from pbsreset.core.installation import OpenInstallation, has_full_disk, opened
from pbsreset.core.routing import first_route, possible_fallbacks
from pbsreset.core.runner import Runner
from pbsreset.core.steps import Route
from pbsreset.errors import PbsResetError, Refused, SchedulerError, UsageError
from pbsreset.plugin.context import SchedulerContext
from pbsreset.plugin.model import Baseline, EndState, Request
from pbsreset.plugin.scheduler import Configure
from pbsreset.plugin.strategy import ObservedSituation
from pbsreset.results import Report, counted
from pbsreset.toolkit.configuration import hosts_of

Confirm = Callable[[str], bool]
Witness = Callable[[OpenInstallation, ObservedSituation], None]
"""Called just before a reset that has work to do changes anything, with what it has seen."""

INTERRUPTED = "interrupted; run pbsreset again to finish"
_MOST_DIFFERENCES_SHOWN = 20


def reset(
    request: Request,
    confirm: Confirm | None,
    progress: Callable[[str], None] | None,
    witness: Witness | None = None,
) -> Report:
    began = time.monotonic()
    report = Report(end_state=request.end_state, dry_run=request.dry_run)
    installation, routes = None, list[Route]()

    def final_report(error: str | None) -> Report:
        summary = _summarise(report, installation, routes) if installation else report
        return replace(summary, ok=error is None, error=error, seconds=time.monotonic() - began)

    try:
        with opened(request, progress) as installation:
            guards.check_privilege(installation.site, request)
            installation.guard.check_server()
            installation.guard.will_ask = confirm is not None and os.isatty(0)
            with installation.locked():
                routes += _prepare(installation, request)
                for route in routes if request.dry_run or confirm else ():
                    route.fallbacks = possible_fallbacks(route)
                if request.dry_run and installation.guard.to_confirm:
                    installation.context.warn(installation.guard.to_confirm)
                if not request.dry_run:
                    asked_at = time.monotonic()
                    try:
                        _ask(confirm, installation, routes)
                    finally:
                        installation.guard.will_ask = False
                        # Leave the wait for the answer out of the reported time.
                        began += time.monotonic() - asked_at
                    if witness and any(route.steps() for route in routes):
                        witness(installation, routes[-1].situation)
                    for route in routes:
                        Runner(installation, route).run()
    except PbsResetError as error:
        error.report = final_report(str(error))
        raise
    except KeyboardInterrupt as interrupt:
        # Attach the report for the command to print: its warnings say what could not be put back.
        vars(interrupt)["report"] = final_report(INTERRUPTED)
        raise
    return final_report(None)


def _prepare(installation: OpenInstallation, request: Request) -> list[Route]:
    """The route asked for, after one that finishes a half-replaced home if there is one."""
    routes = [_planned(installation, request)]
    journal, seen = installation.journal, routes[0].situation
    if journal.unfinished and seen.workload and not seen.problems:
        # The home works, so somebody may have repaired and configured it since. Keep it.
        installation.context.warn(
            f"an interrupted {journal.unfinished.strategy} left a home that works, "
            "but that may lack some of its configuration"
        )
        journal.replacement_abandoned()
    if (unfinished := journal.unfinished) and not routes[0].plan.cold:
        if request.user or request.only:
            raise Refused(
                "an earlier reset of everything is unfinished; run pbsreset once by itself"
            )
        if request.server_only and seen.uninspected_hosts:
            # Finishing or undoing it on this host alone would leave the others half replaced.
            raise Refused(
                f"an interrupted {unfinished.strategy} has to be finished on every host; "
                "run pbsreset once without --server-only"
            )
        earlier = replace(
            request,
            strategy=unfinished.strategy,
            end_state=unfinished.end_state,
            baseline=unfinished.baseline,
            canary=False,
        )
        try:
            routes.insert(0, _planned(installation, earlier))
            installation.context.warn(f"finishing an interrupted {earlier.strategy} first")
        except (Refused, UsageError) as refusal:
            cause = f"an interrupted {earlier.strategy} cannot be finished ({refusal})"
            if not installation.replacement.can_go_back:
                raise Refused(
                    f"{cause}; replace the home with --strategy wipe, or with --strategy restore"
                ) from None
            installation.context.warn(cause)
            routes[0].goes_back = True
    return routes


def _planned(installation: OpenInstallation, request: Request) -> Route:
    strategy = registry.strategy(request.strategy, installation.context.warn)
    return first_route(installation, _look(installation, request), strategy)


def _look(installation: OpenInstallation, request: Request) -> ObservedSituation:
    scheduler, baseline, drift = installation.scheduler, None, list[str]()
    if request.baseline is not None:
        installation.require(Configure)
        baseline = installation.baselines.load(request.baseline)
    other_hosts = installation.find_hosts(also=baseline.other_hosts if baseline else ())
    installation.guard.check_hosts(other_hosts)
    if request.end_state is EndState.DEFAULTS and isinstance(scheduler, Configure):
        baseline = installation.baselines.defaults(other_hosts)
    if baseline:
        _warn_of_missing_files(installation.context, baseline)
    workload = installation.workload_if_known()
    if workload:
        installation.guard.check_age(workload)
    installation.processes.survey()
    if job := installation.processes.own_job:
        raise Refused(f"pbsreset is running inside job {job} and would end itself; run it outside")
    with installation.short_timeout():
        problems = installation.health.problems()
    if baseline and workload and isinstance(scheduler, Configure):
        installation.context.baseline_saved_at = installation.baselines.saved_at(baseline.name)
        try:
            drift += map(str, scheduler.drift(baseline.configuration))
        except SchedulerError:
            # A daemon that holds some of the settings may be dead or frozen. The reset repairs it,
            # and then compares again.
            if all(problem.happened_at for problem in problems):
                raise
    return ObservedSituation(
        request=request,
        scheduler=installation.name,
        site=installation.site,
        capabilities=installation.capabilities,
        workload=workload,
        job_processes=len(installation.processes.alive),
        problems=problems,
        uninspected_hosts=tuple(installation.context.hosts.uninspected),
        baseline=baseline,
        drift=tuple(drift),
    )


def _warn_of_missing_files(context: SchedulerContext, baseline: Baseline) -> None:
    """A baseline has no files of the other hosts if it was saved with --server-only."""
    with_files = hosts_of(baseline.configuration)
    for host in context.hosts.reachable()[1:] if with_files else ():
        if host in baseline.other_hosts and host not in with_files:
            context.warn(
                f"baseline {baseline.name} has no files of {host}, so they stay as they are"
            )


def _ask(confirm: Confirm | None, installation: OpenInstallation, routes: list[Route]) -> None:
    if confirm is None or not any(route.steps() for route in routes):
        return
    asked_at = time.monotonic()
    lines = [installation.guard.to_confirm, *map(_consequences, routes)]
    if not confirm("\n".join(filter(None, lines))):
        raise Refused("not confirmed; nothing was changed")
    installation.context.deadline.extend(time.monotonic() - asked_at)


def _consequences(route: Route) -> str:
    """What the route will destroy, for the person who is asked to confirm it."""
    situation, request = route.situation, route.situation.request
    home = f"the contents of {situation.site.home}; logs go to {route.archive.path}"
    lost = [str(situation.workload or "all jobs (the server cannot say how many)")]
    lost.append(counted(situation.job_processes, "job process"))
    if request.end_state is not EndState.EMPTY:
        target = f"baseline {request.baseline}" if request.baseline else "the defaults"
        lost += [
            f"all configuration that differs from {target}",
            *situation.drift[:_MOST_DIFFERENCES_SHOWN],
        ]
    if route.plan.cold:
        lost.append(home)
    if has_full_disk(situation.problems):
        lost.append("the jobs' spooled output, since the disk is full")
    for plan in route.fallbacks:
        loss = home if plan.cold else "the same, by force"
        lost.append(f"if it has to fall back to {plan.strategy or route.strategy}: {loss}")
    whose = f", for user {request.user}" if request.user else ""
    heading = f"{route.strategy} on {situation.site.server}{whose} will destroy:"
    return "\n  ".join([heading, *lost])


def _summarise(report: Report, installation: OpenInstallation, routes: list[Route]) -> Report:
    report = replace(
        report,
        scheduler=installation.name,
        server=installation.site.server,
        processes_killed=installation.processes.killed + installation.context.processes_killed,
        repaired=tuple(installation.health.repaired),
        suspects=tuple(installation.processes.suspects),
        uninspected_hosts=dict(installation.context.hosts.uninspected),
        warnings=tuple(installation.context.warnings),
    )
    if not routes:
        return report
    last = routes[-1]
    removed = max((one.removed for one in routes), key=lambda workload: workload.total)
    archives = [str(one.archive.path) for one in routes if os.path.exists(one.archive.path)]
    if report.dry_run:
        steps = [step.name for route in routes for step in route.steps()]
    else:
        steps = [name for route in routes for name in route.steps_begun]
    return replace(
        report,
        strategy=last.strategy,
        reason=last.reason,
        steps=tuple(steps),
        fallbacks=tuple(plan.strategy or last.strategy for plan in last.fallbacks),
        jobs_removed=removed.jobs,
        history_removed=removed.history,
        reservations_removed=removed.reservations,
        drift=last.situation.drift,
        archive=archives[-1] if archives else None,
    )
