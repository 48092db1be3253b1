"""A route: a strategy's plan, with the checks and steps that the core puts around every plan."""

import logging
from collections.abc import Callable

from pbsreset.core import guards
from pbsreset.core.archive import Archive
from pbsreset.core.baselines import DEFAULTS, check_copy
from pbsreset.core.emptying import Emptying
from pbsreset.core.installation import OpenInstallation
from pbsreset.errors import PbsResetError, Refused, ResetFailed
from pbsreset.plugin.model import EndState
from pbsreset.plugin.scheduler import Canary, Configure, Rebuild, Repair
from pbsreset.plugin.strategy import ObservedSituation, Plan, Step, StepContext
from pbsreset.results import Workload, counted
from pbsreset.system import signals
from pbsreset.system.deadline import TIDYING_SECONDS

_MOST_LINES_SHOWN = 20

_log = logging.getLogger(__name__)


class Route:
    """The router replaces `plan` when it falls back. What was done so far carries over."""

    def __init__(
        self, installation: OpenInstallation, situation: ObservedSituation, plan: Plan
    ) -> None:
        self._installation = installation
        self._context = installation.context
        self._scheduler = installation.scheduler
        self.situation = situation
        self.plan = plan
        self.reason = plan.reason
        self.archive = Archive(self._context, installation.site)
        self.steps_begun: list[str] = []
        self.removed = Workload()
        self._found = situation.workload

    @property
    def strategy(self) -> str:
        return self.plan.strategy or self.situation.request.strategy

    def check(self, plan: Plan) -> None:
        """Raise Refused if the plan cannot be carried out safely."""
        situation, scheduler = self.situation, self._scheduler
        if situation.workload and situation.workload.obstacle:
            raise Refused(situation.workload.obstacle)
        if situation.request.canary:
            situation.require(Canary)
        if plan.cold:
            situation.require(Rebuild)
            assert isinstance(scheduler, Rebuild)
            guards.check_home_may_be_replaced(situation.site)
            if not self._installation.journal.unfinished:
                scheduler.check_rebuild(self.archive.kept)
            self.archive.check(scheduler.log_files())
            if situation.baseline and plan.uses_copy:
                check_copy(situation.baseline)
        elif situation.request.end_state is not EndState.EMPTY and not situation.baseline:
            situation.require(Configure)
            if situation.site.wipe_keeps_files:
                raise Refused(f"only a wipe reaches {situation.scheduler}'s defaults; use wipe")
            raise Refused(
                f"{self.strategy} cannot reach the defaults until a wipe has recorded them; "
                "run once: pbsreset --strategy wipe"
            )

    def consequences(self) -> str:
        situation, request = self.situation, self.situation.request
        lost = [str(situation.workload or "all jobs (the server cannot say how many)")]
        lost.append(counted(situation.job_processes, "job process"))
        if request.end_state is not EndState.EMPTY:
            target = f"baseline {request.baseline}" if request.baseline else "the defaults"
            lost += [
                f"all configuration that differs from {target}",
                *situation.drift[:_MOST_LINES_SHOWN],
            ]
        if self.plan.cold:
            lost.append(f"the contents of {situation.site.home}; logs go to {self.archive.path}")
        whose = f", for user {request.user}" if request.user else ""
        heading = f"{self.strategy} on {situation.site.server}{whose} will destroy:"
        return "\n  ".join([heading, *lost])

    def steps(self) -> list[Step]:
        """What a dry run prints, and what a real run executes."""
        situation = self.situation
        steps = self._cold_steps() if self.plan.cold else self._live_steps()
        if steps:
            steps.append(Step("verify health", self._verify_health))
        if steps and situation.baseline and (self.plan.uses_copy or not self.plan.cold):
            steps.append(Step("verify the configuration", self._verify_configuration))
        if situation.request.canary:
            steps.append(
                Step("run a canary job", lambda context: context.capability(Canary).run_canary())
            )
        return steps

    def run(self, check_pace: Callable[[Workload, float], None]) -> None:
        installation, journal = self._installation, self._installation.journal
        context = StepContext(
            self._scheduler,
            self.situation,
            self._context.warn,
            installation.processes.record,
            installation.processes.kill,
            Emptying(installation, check_pace).repeat,
            self.archive.add_configuration,
            self.archive.add_logs,
        )
        for step in self.steps():
            _log.debug("step: %s", step.name)
            self._context.progress(step.name)
            self.steps_begun.append(step.name)
            if step.replaces_home:
                request = self.situation.request
                journal.settings = {}
                journal.unfinished = {
                    "strategy": self.strategy,
                    "end_state": request.end_state,
                    "baseline": request.baseline,
                }
                journal.save()
            step.action(context)
            if step.replaces_home:
                journal.unfinished = None
                journal.save()
        if journal.pending:
            journal.facts = {}
            installation.processes.forget()
            journal.save()
        installation.require_all_hosts()

    def _live_steps(self) -> list[Step]:
        situation = self.situation
        ailing = any(problem.happened_at is None for problem in situation.problems)
        busy = not situation.workload or situation.workload.total or situation.job_processes
        if not (
            busy
            or ailing
            or situation.drift
            or self._installation.journal.pending
            or self.steps_begun
        ):
            return []
        steps = []
        # Also repair if facts are left in the journal: a run was cut off before its home started.
        unwell = ailing or self._installation.journal.facts
        if unwell and Repair in situation.capabilities and situation.site.privileged:
            steps.append(Step("start or wake the daemons that need it", self._repair))
        if situation.site.privileged:
            steps.append(Step("pause scheduling", self._pause))
        steps += [
            *self.plan.steps,
            Step("verify that no job or process is left", self._verify_empty),
        ]
        if situation.baseline:
            steps.append(Step("undo the differences from the baseline", self._configure))
        if situation.site.privileged:
            steps.append(Step("resume scheduling", lambda context: self._resume()))
        return steps

    def _cold_steps(self) -> list[Step]:
        steps = list(self.plan.steps)
        if self.plan.uses_copy:
            steps.append(Step("undo any remaining differences", self._configure))
        steps.append(Step("verify that no job or process is left", self._verify_empty))
        has_defaults = not self.situation.site.wipe_keeps_files
        if has_defaults and not self.plan.uses_copy and Configure in self.situation.capabilities:
            steps.append(Step("record the defaults", self._record_defaults))
        return steps

    def _repair(self, context: StepContext) -> None:
        context.record_processes()
        self._installation.health.repair()
        if self.situation.workload is None:
            # Check the production guard again, now that the server can name its hosts.
            hosts = self._installation.find_hosts()
            guards.check_not_production(self.situation.site, self.situation.request, hosts)

    def _pause(self, context: StepContext) -> None:
        self._scheduler.pause()
        self._found = self._found or self._scheduler.look()

    def _verify_empty(self, context: StepContext) -> None:
        left = self._scheduler.look()
        if left.total:
            raise ResetFailed(f"still there: {left}")
        self.removed = self._found or self.removed
        processes = self._installation.processes
        processes.survey()
        if processes.alive:
            # Kill those that started, or came to light, after the strategy recorded the others.
            context.record_processes()
            context.kill_processes()
            processes.survey()
        if processes.alive:
            raise ResetFailed(f"still alive: {', '.join(processes.alive[:_MOST_LINES_SHOWN])}")

    def _configure(self, context: StepContext) -> None:
        assert self.situation.baseline
        wanted, journal = self.situation.baseline.configuration, self._installation.journal
        context.capability(Configure).configure(wanted)
        journal.settings = {
            section: values for section, values in journal.settings.items() if section not in wanted
        }

    def _resume(self) -> None:
        journal = self._installation.journal
        if journal.settings:
            self._scheduler.resume(journal.settings)
            journal.settings = {}
        journal.save()

    def _record_defaults(self, context: StepContext) -> None:
        self._verify_health(context)
        self._installation.save_baseline(DEFAULTS)

    def _verify_health(self, context: StepContext) -> None:
        self._installation.require_all_hosts()
        self._installation.health.settle()

    def _verify_configuration(self, context: StepContext) -> None:
        assert self.situation.baseline
        if drift := context.capability(Configure).drift(self.situation.baseline.configuration):
            raise ResetFailed("\n  ".join(["the configuration still differs:", *drift]))

    def put_back_what_can_be(self) -> None:
        journal, scheduler = self._installation.journal, self._scheduler
        if journal.unfinished:
            self._context.warn("the home is half replaced; run pbsreset again to finish")
            return
        try:
            with signals.postponed(), self._context.deadline.replaced(TIDYING_SECONDS):
                if self.plan.cold and isinstance(scheduler, Rebuild):
                    scheduler.start()
                self._resume()
        except (PbsResetError, OSError) as error:
            self._context.warn(f"could not put everything back ({error}); the next run will")
