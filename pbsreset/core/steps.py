"""The steps of a route: a strategy's own, and those that the core puts around every plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum, auto
from functools import partial

from pbsreset.baselines.store import DEFAULTS
from pbsreset.core import checks, rollback
from pbsreset.core.archive import Archive
from pbsreset.core.installation import OpenInstallation, has_full_disk, readable_errors
from pbsreset.core.journal import Unfinished
from pbsreset.errors import Refused, ResetFailed
from pbsreset.plugin.recovery import KeepOldHome, KeepSiteFiles
from pbsreset.plugin.scheduler import Canary, Configure, Rebuild, Repair
from pbsreset.plugin.strategy import ObservedSituation, Plan, Step, StepContext
from pbsreset.results import Workload

_MOST_LINES_SHOWN, _MOST_FILES_NAMED = 20, 8


class Stage(Enum):
    """What a step is for. After a failure, it tells the runner which fallback could help."""

    SETTING = auto()
    """Starts daemons, or changes settings through the server."""
    REMOVING = auto()
    CONFIRMING = auto()
    """Verifies that the jobs have gone."""
    REPLACING = auto()
    """Makes the new home, and starts it."""
    SETTLING = auto()
    """Waits for health."""
    COMMON = auto()
    """Is the same on every route, so no fallback can cure its failure."""


StagedSteps = list[tuple[Stage, Step]]


def _staged(stage: Stage, name: str, action: Callable[[StepContext], object]) -> tuple[Stage, Step]:
    return stage, Step(name, action)


def _some_of(files_by_host: dict[str, dict[str, str]]) -> str:
    names = sorted({name for files in files_by_host.values() for name in files.values()})
    more = len(names) - _MOST_FILES_NAMED
    return ", ".join(names[:_MOST_FILES_NAMED]) + (f" and {more:,} more" if more > 0 else "")


class Route:
    """A plan and its progress. On a fallback `plan` is replaced, and the progress carries over."""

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
        """Whether it starts by undoing an interrupted replacement that cannot be finished."""
        self.fallbacks: Sequence[Plan] = ()
        """The fallbacks that pass their checks. Set only for a dry run or a confirmation."""

    @property
    def strategy(self) -> str:
        return self.plan.strategy or self.situation.request.strategy

    def plans_in_reserve(self) -> list[Plan]:
        """The plan's fallback, that one's fallback, and so on."""
        plans, plan = [], self.plan
        while plan.fallback:
            plan = plan.fallback
            plans.append(plan)
        return plans

    def check(self, plan: Plan) -> None:
        """Raise Refused if the plan cannot be carried out safely."""
        checks.check(self._installation, self.situation, plan, self.archive)

    def switch_to(self, plan: Plan) -> None:
        if self.plan.cold and self.archive.path.exists():
            # Start a second archive: the failed home's logs have the same names as the old home's.
            self._context.warn(f"the old home's logs are in {self.archive.path}")
            self.archive = Archive(self._context, self._installation.site)
        self.plan = plan

    def steps(self) -> list[Step]:
        """What a dry run prints, and what a real run executes."""
        return [step for _, step in self.staged_steps()]

    def step_context(
        self, repeat_until_empty: Callable[[Callable[[], object]], None]
    ) -> StepContext:
        return StepContext(
            self._scheduler,
            self.situation,
            self._context.warn,
            self._installation.processes.record,
            self._kill_processes,
            repeat_until_empty,
            self._archive_configuration,
            self.archive.move_in,
        )

    def staged_steps(self) -> StagedSteps:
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
        has_problems = any(problem.happened_at is None for problem in situation.problems)
        busy = not situation.workload or situation.workload.total or situation.job_processes
        if not (busy or has_problems or situation.drift or journal.pending or self.steps_begun):
            return []
        steps = []
        if self.goes_back:
            steps.append(_staged(Stage.COMMON, "go back to the old home", self._go_back))
        # Facts in the journal mean that an earlier run was cut off while it restarted daemons.
        needs_repair = has_problems or journal.facts or journal.behind or self.goes_back
        if needs_repair and Repair in situation.capabilities and situation.site.privileged:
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
            # Set it aside before the logs are archived, since a log folder may also hold settings.
            # On a full disk the logs go first, to make room.
            logs_go_last = first > 0 and own[first - 1].action is StepContext.archive_logs
            place = first - (logs_go_last and not has_full_disk(self.situation.problems))
            steps.insert(place, _staged(Stage.COMMON, "set the old home aside", self._set_aside))
        if site_files := self._site_files_to_archive():
            name = f"move the site's own files to the archive: {_some_of(site_files)}"
            steps.append(_staged(Stage.REPLACING, name, self._archive_site_files))
        steps += [
            _staged(Stage.REPLACING, step.name, partial(self._replace, index))
            for index, step in enumerate(own[first:], first)
        ]
        if self.plan.uses_copy:
            name = "undo any remaining differences"
            steps.append(_staged(Stage.SETTING, name, self._configure_new_home))
        steps.append(self._confirmation())
        has_defaults = not self.situation.site.wipe_keeps_files
        if has_defaults and not self.plan.uses_copy and Configure in self.situation.capabilities:
            steps.append(_staged(Stage.COMMON, "record the defaults", self._record_defaults))
        return steps

    def _confirmation(self) -> tuple[Stage, Step]:
        name = "verify that no job or process is left"
        return _staged(Stage.CONFIRMING, name, self._verify_empty)

    def _kill_processes(self) -> None:
        # If this raises, the stage stays COMMON: no fallback can kill a process that will not die.
        stage, self.stage = self.stage, Stage.COMMON
        self._installation.processes.kill()
        self.stage = stage

    def _make_room(self, context: StepContext) -> None:
        situation = self.situation
        if situation.workload is None and situation.request.server is None and not self.plan.cold:
            # Start the server first, so that the production guard can refuse before any kill.
            with suppress(ResetFailed), readable_errors():
                self._repair(context)
            if self._found is None:
                self._installation.guard.check_age(None)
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

    def _archive_configuration(self, text: str) -> None:
        self.archive.add_configuration(text)
        if isinstance(self._scheduler, KeepSiteFiles):
            self.archive.copy_in(self._scheduler.settings_files())

    def _site_files_to_archive(self) -> dict[str, dict[str, str]]:
        """Empty unless the caller named this cold strategy.

        A live route leaves them in place. So must a cold one that `auto` picked in its place, or
        that finishes an interrupted reset first.
        """
        if self._context.request.strategy != self.strategy:
            return {}
        found = self._scheduler.site_files() if isinstance(self._scheduler, KeepSiteFiles) else {}
        return {host: files for host, files in found.items() if files}

    def _archive_site_files(self, context: StepContext) -> None:
        # Journal the replacement first, so that a failure rolls back to the old home, which still
        # has the site's files.
        self._begin_replacement()
        if site_files := self._site_files_to_archive():
            with self._installation.replacement.on_all_hosts():
                self.archive.move_in(site_files)
            context.warn(f"moved the site's own files to the archive: {_some_of(site_files)}")

    def _begin_replacement(self) -> None:
        request = self.situation.request
        unfinished = Unfinished(self.strategy, request.end_state, request.baseline)
        self._installation.replacement.begin(unfinished)

    def _replace(self, index: int, context: StepContext) -> None:
        """Run one of the plan's steps, from the one that replaces the home to the last."""
        replacement, step = self._installation.replacement, self.plan.steps[index]
        if step.replaces_home:
            self._begin_replacement()
        with replacement.on_all_hosts():
            step.action(context)
        # The new home counts as whole after the last step, or at once if no old home was kept.
        is_last = index == len(self.plan.steps) - 1 and not self.plan.uses_copy
        if is_last or not replacement.can_go_back:
            replacement.started()

    def _configure_new_home(self, context: StepContext) -> None:
        """The last step of a restore. Some copies hold no settings, so it may set nearly all."""
        self._configure(context)
        self._installation.replacement.started()

    def _repair(self, context: StepContext) -> None:
        context.record_processes()
        self._installation.health.repair()
        self._guard_again()

    def _guard_again(self) -> None:
        """Check the production guard, now that the server can name its hosts and jobs."""
        guard, hosts = self._installation.guard, self._installation.find_hosts()
        try:
            guard.check_hosts(hosts)
            if self._found is None:
                workload = self._scheduler.look()
                guard.check_age(workload)
                self._found = workload
        except Refused as refusal:
            if not self._installation.has_made_room:
                raise
            # Refused promises that nothing was changed, so fail instead, and allow no fallback.
            self.stage = Stage.COMMON
            raise ResetFailed(
                f"{refusal}\n  the server would not start on the full disk, "
                "so the jobs' processes on this host have been killed already"
            ) from None

    def _pause(self, context: StepContext) -> None:
        if self._found is None:
            self._guard_again()
        self._scheduler.pause()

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
        wanted = self.situation.baseline.configuration
        context.capability(Configure).configure(wanted)
        # These sections now hold the baseline's values, which resuming must not overwrite.
        self._installation.journal.forget_settings(wanted)

    def _resume(self, context: StepContext) -> None:
        rollback.resume(self._installation)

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
            raise ResetFailed("\n  ".join(["the configuration still differs:", *map(str, drift)]))

    def _run_canary(self, context: StepContext) -> None:
        context.capability(Canary).run_canary()
