"""One reset: guard, lock, look, choose, run the steps, resume, report."""

import os
import time
from collections.abc import Callable
from dataclasses import replace

from pbsreset.core import guards, registry
from pbsreset.core.installation import Installation, opened
from pbsreset.core.model import EndState, Request
from pbsreset.core.procedure import Procedure
from pbsreset.core.report import Report
from pbsreset.core.scheduler import Configure
from pbsreset.core.strategy import Situation
from pbsreset.errors import PbsResetError, Refused

Confirm = Callable[[str], bool]

INTERRUPTED = "interrupted; run pbsreset again to finish"


def reset(
    request: Request, confirm: Confirm | None, progress: Callable[[str], None] | None
) -> Report:
    began = time.monotonic()
    report = Report(end_state=request.end_state, dry_run=request.dry_run)
    installation, procedures = None, list[Procedure]()

    def final_report(error: str | None) -> Report:
        summary = _summarise(report, installation, procedures) if installation else report
        return replace(summary, ok=error is None, error=error, seconds=time.monotonic() - began)

    try:
        with opened(request, progress) as installation:
            guards.check_privilege(installation.site, request)
            guards.check_not_production(installation.site, request)
            with installation.locked():
                procedures += _prepare(installation, request)
                if not request.dry_run:
                    _ask(confirm, installation, procedures)
                    for procedure in procedures:
                        procedure.execute()
    except PbsResetError as error:
        error.report = final_report(str(error))
        raise
    except KeyboardInterrupt as interrupt:
        # The command prints this, since its warnings say what could not be put back.
        vars(interrupt)["report"] = final_report(INTERRUPTED)
        raise
    return final_report(None)


def _prepare(installation: Installation, request: Request) -> list[Procedure]:
    """The procedure asked for, after one that finishes a half-replaced home if there is one."""
    procedures = [_choose(installation, request)]
    journal, seen = installation.session.journal, procedures[0].situation
    if journal.unfinished and seen.workload and not seen.problems:
        # Someone has mended the home since, and may have configured it.
        journal.unfinished = None
    if (unfinished := journal.unfinished) and not procedures[0].plan.cold:
        if request.user or request.only:
            raise Refused(
                "an earlier reset of everything is unfinished; run pbsreset once by itself"
            )
        earlier = replace(
            request,
            strategy=unfinished["strategy"],
            end_state=EndState(unfinished["end_state"]),
            baseline=unfinished["baseline"],
            canary=False,
        )
        installation.session.warn(f"finishing an interrupted {earlier.strategy} first")
        procedures.insert(0, _choose(installation, earlier))
    return procedures


def _choose(installation: Installation, request: Request) -> Procedure:
    situation = _look(installation, request)
    strategy = registry.strategy(request.strategy, installation.session.warn)
    procedure = Procedure(installation, situation, strategy.plan(situation))
    procedure.check()
    return procedure


def _look(installation: Installation, request: Request) -> Situation:
    scheduler, baseline, drift = installation.scheduler, None, list[str]()
    if request.baseline is not None:
        installation.require(Configure)
        baseline = installation.baselines.load(request.baseline)
    other_hosts = installation.find_hosts(also=baseline.other_hosts if baseline else ())
    guards.check_not_production(installation.site, request, other_hosts)
    if request.end_state is EndState.DEFAULTS and isinstance(scheduler, Configure):
        baseline = installation.baselines.defaults(other_hosts)
    workload = installation.workload_if_known()
    if baseline and workload and isinstance(scheduler, Configure):
        drift += scheduler.drift(baseline.configuration)
    installation.processes.survey()
    if job := installation.processes.own_job:
        raise Refused(f"pbsreset is running inside job {job} and would end itself; run it outside")
    with installation.impatient():
        problems = installation.health.problems()
    return Situation(
        request=request,
        scheduler=installation.name,
        site=installation.site,
        capabilities=installation.capabilities,
        workload=workload,
        job_processes=len(installation.processes.alive),
        problems=problems,
        uninspected_hosts=tuple(installation.session.hosts.uninspected),
        baseline=baseline,
        drift=tuple(drift),
    )


def _ask(confirm: Confirm | None, installation: Installation, procedures: list[Procedure]) -> None:
    if confirm is None or not any(procedure.steps() for procedure in procedures):
        return
    asked_at = time.monotonic()
    if not confirm("\n".join(procedure.consequences() for procedure in procedures)):
        raise Refused("not confirmed; nothing was changed")
    installation.session.deadline.extend(time.monotonic() - asked_at)


def _summarise(report: Report, installation: Installation, procedures: list[Procedure]) -> Report:
    report = replace(
        report,
        scheduler=installation.name,
        processes_killed=installation.processes.killed,
        repaired=tuple(installation.health.repaired),
        suspects=tuple(installation.processes.suspects),
        uninspected_hosts=dict(installation.session.hosts.uninspected),
        warnings=tuple(installation.session.warnings),
    )
    if not procedures:
        return report
    last = procedures[-1]
    removed = max((one.removed for one in procedures), key=lambda workload: workload.total)
    archives = [str(one.archive.path) for one in procedures if os.path.exists(one.archive.path)]
    if report.dry_run:
        steps = [step.name for procedure in procedures for step in procedure.steps()]
    else:
        steps = [name for procedure in procedures for name in procedure.steps_begun]
    return replace(
        report,
        strategy=last.strategy,
        reason=last.reason,
        steps=tuple(steps),
        jobs_removed=removed.jobs,
        history_removed=removed.history,
        reservations_removed=removed.reservations,
        drift=last.situation.drift,
        archive=archives[-1] if archives else None,
    )
