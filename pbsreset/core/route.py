"""A route: a strategy's plan, with the checks and steps that the core puts around every plan."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum, auto
from functools import partial

from pbsreset.core import checks, guards, resuming
from pbsreset.core.archive import Archive
from pbsreset.core.baselines import DEFAULTS
from pbsreset.core.emptying import CheckPace, Emptying
from pbsreset.core.installation import OpenInstallation, has_full_disk, readable_errors
from pbsreset.errors import Refused, ResetFailed
from pbsreset.plugin.recovery import KeepOldHome
from pbsreset.plugin.scheduler import Canary, Configure, Rebuild, Repair
from pbsreset.plugin.strategy import ObservedSituation, Plan, Step, StepContext
from pbsreset.results import Workload

_MOST_LINES_SHOWN = 20

_log = logging.getLogger(__name__)


class Stage(Enum):
    """What a step is for. After a failure, it tells the router which other route could help."""

    SETTING = auto()
    """Starts daemons, or changes settings through the server."""
    REMOVING = auto()
    CONFIRMING = auto()
    """Sees that the jobs have gone."""
    REPLACING = auto()
    """Makes the new home, and starts it."""
    SETTLING = auto()
    """Waits for health."""
    COMMON = auto()
    """Does what any other route would have to do in the same way."""


StagedSteps = list[tuple[Stage, Step]]


def _staged(stage: Stage, name: str, action: Callable[[StepContext], object]) -> tuple[Stage, Step]:
    return stage, Step(name, action)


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
        self.stage = Stage.COMMON
        self.goes_back = False
        """Whether it first returns to the old home, of a replacement that cannot be finished."""
        self.fallbacks: Sequence[Plan] = ()
        """Those that pass their checks. Filled in only for a dry run or a question."""

    @property
    def strategy(self) -> str:
        return self.plan.strategy or self.situation.request.strategy

    def check(self, plan: Plan) -> None:
        """Raise Refused if the plan cannot be carried out safely."""
        checks.check(self._installation, self.situation, plan, self.archive)

    def switch_to(self, plan: Plan) -> None:
        if self.plan.cold and self.archive.path.exists():
            # Begin another archive, since the logs of a home that failed have the same names.
            self._context.warn(f"the old home's logs are in {self.archive.path}")
            self.archive = Archive(self._context, self._installation.site)
        self.plan = plan

    def steps(self) -> list[Step]:
        """What a dry run prints, and what a real run executes."""
        return [step for _, step in self._staged_steps()]

    def run(self, check_pace: CheckPace, enter: Callable[[Stage], None]) -> None:
        """`enter` is told the stage of each step as it begins."""
        installation, journal = self._installation, self._installation.journal
        context = StepContext(
            self._scheduler,
            self.situation,
            self._context.warn,
            installation.processes.record,
            self._kill_processes,
            Emptying(installation, check_pace).repeat,
            self.archive.add_configuration,
            self.archive.add_logs,
        )
        for stage, step in self._staged_steps():
            self.stage = stage
            _log.debug("step: %s", step.name)
            enter(stage)
            self._context.progress(step.name)
            self.steps_begun.append(step.name)
            step.action(context)
        self.stage = Stage.COMMON
        installation.replacement.drop_old_home()
        if journal.pending:
            journal.facts = {}
            if installation.processes.hidden:
                # Keep when the jobs ran, or the next reset would not doubt the same process.
                installation.processes.record()
            else:
                installation.processes.forget()
            journal.save()
        installation.require_all_hosts()
        installation.processes.require_all_seen()

    def _staged_steps(self) -> StagedSteps:
        situation = self.situation
        steps = self._cold_steps() if self.plan.cold else self._live_steps()
        if self._installation.replacement.hosts_to_bring_back and not situation.request.spares_jobs:
            name = "take the hosts that were left half replaced back to their old homes"
            steps.insert(0, _staged(Stage.COMMON, name, self._bring_back_hosts))
        if steps and has_full_disk(situation.problems) and not self.steps_begun:
            name = "kill the jobs' processes and cut their output, since the disk is full"
            steps.insert(0, _staged(Stage.COMMON, name, self._make_room))
        if steps:
            steps.append(_staged(Stage.SETTLING, "verify health", self._verify_health))
        if steps and situation.baseline and (self.plan.uses_copy or not self.plan.cold):
            name = "verify the configuration"
            steps.append(_staged(Stage.SETTING, name, self._verify_configuration))
        if situation.request.canary:
            steps.append(_staged(Stage.COMMON, "run a canary job", self._run_canary))
        return steps

    def _live_steps(self) -> StagedSteps:
        situation, journal = self.situation, self._installation.journal
        ailing = any(problem.happened_at is None for problem in situation.problems)
        busy = not situation.workload or situation.workload.total or situation.job_processes
        if not (busy or ailing or situation.drift or journal.pending or self.steps_begun):
            return []
        steps = []
        if self.goes_back:
            steps.append(_staged(Stage.COMMON, "go back to the old home", self._go_back))
        # Also repair if facts are left in the journal: a run was cut off before its home started.
        unwell = ailing or journal.facts or journal.behind or self.goes_back
        if unwell and Repair in situation.capabilities and situation.site.privileged:
            name = "start or wake the daemons that need it"
            steps.append(_staged(Stage.SETTING, name, self._repair))
        if situation.site.privileged:
            steps.append(_staged(Stage.SETTING, "pause scheduling", self._pause))
        steps += [*((Stage.REMOVING, step) for step in self.plan.steps), self._confirmation()]
        if situation.baseline:
            name = "undo the differences from the baseline"
            steps.append(_staged(Stage.SETTING, name, self._configure))
        if situation.site.privileged:
            steps.append(_staged(Stage.SETTING, "resume scheduling", self._resume))
        return steps

    def _cold_steps(self) -> StagedSteps:
        own = self.plan.steps
        first = next(index for index, step in enumerate(own) if step.replaces_home)
        steps = [(Stage.COMMON, step) for step in own[:first]]
        if isinstance(self._scheduler, KeepOldHome):
            # Do it before the logs go, which may take settings along, unless their room is needed.
            logs_go_last = first > 0 and own[first - 1].action is StepContext.archive_logs
            place = first - (logs_go_last and not has_full_disk(self.situation.problems))
            steps.insert(place, _staged(Stage.COMMON, "set the old home aside", self._set_aside))
        steps += [
            _staged(Stage.REPLACING, step.name, partial(self._replace, index))
            for index, step in enumerate(own[first:], first)
        ]
        if self.plan.uses_copy:
            steps.append(_staged(Stage.SETTING, "undo any remaining differences", self._configure))
        steps.append(self._confirmation())
        has_defaults = not self.situation.site.wipe_keeps_files
        if has_defaults and not self.plan.uses_copy and Configure in self.situation.capabilities:
            steps.append(_staged(Stage.COMMON, "record the defaults", self._record_defaults))
        return steps

    def _confirmation(self) -> tuple[Stage, Step]:
        name = "verify that no job or process is left"
        return _staged(Stage.CONFIRMING, name, self._verify_empty)

    def _kill_processes(self) -> None:
        # Leave the stage changed if this fails: a process that will not die defeats every route.
        stage, self.stage = self.stage, Stage.COMMON
        self._installation.processes.kill()
        self.stage = stage

    def _make_room(self, context: StepContext) -> None:
        situation = self.situation
        if situation.workload is None and situation.request.server is None and not self.plan.cold:
            # Try the server first, so that the production guard can refuse before any job is hurt.
            with suppress(ResetFailed), readable_errors():
                self._repair(context)
        self._installation.make_room()
        if self.plan.cold:
            assert isinstance(self._scheduler, Rebuild)
            try:
                self.archive.check(self._scheduler.log_files())
                checks.check_time(self._installation, self.situation, self.plan)
            except Refused as refusal:
                raise ResetFailed(f"the home was kept: {refusal}") from None

    def _go_back(self, context: StepContext) -> None:
        self._installation.replacement.go_back()
        self.goes_back = False

    def _bring_back_hosts(self, context: StepContext) -> None:
        context.record_processes()
        self._installation.replacement.bring_back_hosts()

    def _set_aside(self, context: StepContext) -> None:
        self._installation.replacement.set_old_home_aside()

    def _replace(self, index: int, context: StepContext) -> None:
        """Run one of the plan's steps, from the one that replaces the home to the last."""
        replacement, request = self._installation.replacement, self.situation.request
        step = self.plan.steps[index]
        if step.replaces_home:
            aim = {"end_state": request.end_state, "baseline": request.baseline}
            replacement.begin({"strategy": self.strategy, **aim})
        with replacement.on_all_hosts():
            step.action(context)
        if step.replaces_home and self.plan.uses_copy:
            replacement.carry_over_own_files()
        # Journal the home as whole after the last step, or at once if there is none to go back to.
        if index == len(self.plan.steps) - 1 or not replacement.can_go_back:
            replacement.started()

    def _repair(self, context: StepContext) -> None:
        context.record_processes()
        self._installation.health.repair()
        if self.situation.workload is None:
            self._guard_again()

    def _guard_again(self) -> None:
        """Check the production guard, now that the server can name its hosts."""
        hosts = self._installation.find_hosts()
        try:
            guards.check_not_production(self.situation.site, self.situation.request, hosts)
        except Refused as refusal:
            if not self._installation.has_made_room:
                raise
            # Fail, since a refusal says that nothing was changed. No other route may go on.
            self.stage = Stage.COMMON
            raise ResetFailed(
                f"{refusal}\n  the server would not start on the full disk, "
                "so the jobs' processes on this host have been killed already"
            ) from None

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
            self.stage = Stage.COMMON
            raise ResetFailed(f"still alive: {', '.join(processes.alive[:_MOST_LINES_SHOWN])}")

    def _configure(self, context: StepContext) -> None:
        assert self.situation.baseline
        wanted, journal = self.situation.baseline.configuration, self._installation.journal
        context.capability(Configure).configure(wanted)
        journal.settings = {
            section: values for section, values in journal.settings.items() if section not in wanted
        }

    def _resume(self, context: StepContext) -> None:
        resuming.resume(self._installation)

    def _record_defaults(self, context: StepContext) -> None:
        self._verify_health(context)
        self._installation.save_baseline(DEFAULTS)

    def _verify_health(self, context: StepContext) -> None:
        self._installation.require_all_hosts()
        restarted = self.plan.cold or self.plan.restarts or self.situation.drift
        self._installation.health.settle(bool(restarted))

    def _verify_configuration(self, context: StepContext) -> None:
        assert self.situation.baseline
        if drift := context.capability(Configure).drift(self.situation.baseline.configuration):
            raise ResetFailed("\n  ".join(["the configuration still differs:", *drift]))

    def _run_canary(self, context: StepContext) -> None:
        context.capability(Canary).run_canary()
