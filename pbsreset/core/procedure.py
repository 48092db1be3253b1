"""A strategy's plan, with the steps that the core puts around every plan."""

from contextlib import suppress

from pbsreset.core import guards, signals
from pbsreset.core.archive import Archive
from pbsreset.core.baselines import DEFAULTS
from pbsreset.core.deadline import TIDYING_SECONDS
from pbsreset.core.installation import Installation, readable_errors
from pbsreset.core.model import EndState, Workload, counted
from pbsreset.core.run import Run
from pbsreset.core.scheduler import Canary, Configure, Rebuild, Repair
from pbsreset.core.strategy import Plan, Situation, Step
from pbsreset.errors import HostsUninspected, PbsResetError, Refused, ResetFailed, SchedulerError

_MOST_REPAIRS = 3


class Procedure:
    def __init__(self, installation: Installation, situation: Situation, plan: Plan) -> None:
        self._installation = installation
        self._session = installation.session
        self._scheduler = installation.scheduler
        self.situation = situation
        self.plan = plan
        self.reason = plan.reason
        self.archive = Archive(self._session, installation.site)
        self.steps_begun: list[str] = []
        self.removed = Workload()
        self._found = situation.workload
        self._retrying = False

    @property
    def strategy(self) -> str:
        return self.plan.strategy or self.situation.request.strategy

    def check(self) -> None:
        """Raise Refused if the plan cannot be carried out safely."""
        self._check(self.plan)

    def _check(self, plan: Plan) -> None:
        situation, scheduler = self.situation, self._scheduler
        if situation.workload and situation.workload.obstacle:
            raise Refused(situation.workload.obstacle)
        if situation.request.canary:
            situation.require(Canary)
        if plan.cold:
            situation.require(Rebuild)
            assert isinstance(scheduler, Rebuild)
            guards.check_home_may_be_replaced(situation.site)
            if not self._session.journal.unfinished:
                scheduler.check_rebuild(self.archive.kept)
            self.archive.check(scheduler.log_files())
            if situation.baseline and plan.uses_copy:
                situation.baseline.check_copy()
        elif situation.request.end_state is not EndState.EMPTY and not situation.baseline:
            situation.require(Configure)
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
            lost += [f"all configuration that differs from {target}", *situation.drift[:20]]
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
            steps.append(Step("run a canary job", lambda run: run.capability(Canary).run_canary()))
        return steps

    def execute(self) -> None:
        self._installation.health.accept_events(self.situation.problems)
        self._session.forecast = self._give_way_to_a_quicker_copy
        repairs = 0
        try:
            while True:
                try:
                    with readable_errors():
                        return self._run_steps()
                except ResetFailed as failure:
                    repairs += 1
                    if not (repairs <= _MOST_REPAIRS and self._repaired_after(failure)):
                        self._fall_back(failure)
                    self._retrying = True
        except BaseException:
            self._put_back_what_can_be()
            raise

    def _run_steps(self) -> None:
        installation, journal = self._installation, self._session.journal
        run = Run(installation, self.situation, self.archive, self.plan.fallback is not None)
        for step in self.steps():
            self._session.progress(step.name)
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
            step.action(run)
            if step.replaces_home:
                journal.unfinished = None
                journal.save()
        if journal.pending:
            journal.notes = {}
            installation.processes.forget()
            journal.save()
        installation.require_all_hosts()

    def _live_steps(self) -> list[Step]:
        situation = self.situation
        ailing = any(problem.happened_at is None for problem in situation.problems)
        busy = not situation.workload or situation.workload.total or situation.job_processes
        if not (
            busy or ailing or situation.drift or self._session.journal.pending or self._retrying
        ):
            return []
        steps = []
        # Notes outlast a run only if it was cut off before its new home had started.
        unwell = ailing or self._session.journal.notes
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
            steps.append(Step("resume scheduling", lambda run: self._resume()))
        return steps

    def _cold_steps(self) -> list[Step]:
        steps = list(self.plan.steps)
        if self.plan.uses_copy:
            steps.append(Step("undo any remaining differences", self._configure))
        steps.append(Step("verify that no job or process is left", self._verify_empty))
        if not self.plan.uses_copy and Configure in self.situation.capabilities:
            steps.append(Step("record the defaults", self._record_defaults))
        return steps

    def _repair(self, run: Run) -> None:
        run.note_processes()
        self._installation.health.repair()
        if self.situation.workload is None:
            # Only now can the server say which hosts it has.
            hosts = self._installation.find_hosts()
            guards.check_not_production(self.situation.site, self.situation.request, hosts)

    def _pause(self, run: Run) -> None:
        self._scheduler.pause()
        self._found = self._found or self._scheduler.look()

    def _verify_empty(self, run: Run) -> None:
        left = self._scheduler.look()
        if left.total:
            raise ResetFailed(f"still there: {left}")
        self.removed = self._found or self.removed
        processes = self._installation.processes
        processes.survey()
        if processes.alive:
            # These were started, or came to light, after the strategy had noted the others.
            run.note_processes()
            run.kill_processes()
            processes.survey()
        if processes.alive:
            raise ResetFailed(f"still alive: {', '.join(processes.alive[:10])}")

    def _configure(self, run: Run) -> None:
        assert self.situation.baseline
        wanted, journal = self.situation.baseline.configuration, self._session.journal
        run.capability(Configure).configure(wanted)
        journal.settings = {
            section: values for section, values in journal.settings.items() if section not in wanted
        }

    def _resume(self) -> None:
        journal = self._session.journal
        if journal.settings:
            self._scheduler.resume(journal.settings)
            journal.settings = {}
        journal.save()

    def _record_defaults(self, run: Run) -> None:
        self._verify_health(run)
        self._installation.save_baseline(DEFAULTS)

    def _verify_health(self, run: Run) -> None:
        self._installation.require_all_hosts()
        self._installation.health.settle()

    def _verify_configuration(self, run: Run) -> None:
        assert self.situation.baseline
        if drift := run.capability(Configure).drift(self.situation.baseline.configuration):
            raise ResetFailed("\n  ".join(["the configuration still differs:", *drift]))

    def _give_way_to_a_quicker_copy(self, seconds_left: float) -> None:
        """A job costs several times as much on one machine as on another, and a copy does not."""
        cold = self.plan.fallback
        if not cold or not cold.uses_copy or self.situation.uninspected_hosts:
            return
        if seconds_left > cold.seconds:
            with suppress(Refused):
                self._check(cold)
                raise ResetFailed(f"removing the rest would take about {seconds_left:.0f} s")

    def _repaired_after(self, failure: ResetFailed) -> bool:
        """A daemon can die under a live route. Once it is back, the route may be tried again."""
        if self.plan.cold or not isinstance(failure, SchedulerError):
            return False
        with suppress(ResetFailed), readable_errors():
            if self._installation.health.repair():
                self._session.warn(f"tried again after: {failure}")
                return True
        return False

    def _fall_back(self, failure: ResetFailed) -> None:
        """Switch to the next plan that may be used, or raise the failure."""
        failed = self.plan
        out_of_reach = isinstance(failure, HostsUninspected)
        if failed.fallback is None or out_of_reach or not self._session.deadline.remaining():
            raise failure
        cause = str(failure).splitlines()[0].rstrip(":")
        self.reason += f"; {self.strategy} gave way: {cause}"
        self.plan = failed.fallback
        try:
            self.check()
        except Refused as refusal:
            self._session.warn(f"could not fall back to {self.strategy}: {refusal}")
            self.plan = failed
            raise failure from None

    def _put_back_what_can_be(self) -> None:
        journal, scheduler = self._session.journal, self._scheduler
        if journal.unfinished:
            self._session.warn("the home is half replaced; run pbsreset again to finish")
            return
        try:
            with signals.postponed(), self._session.deadline.replaced(TIDYING_SECONDS):
                if self.plan.cold and isinstance(scheduler, Rebuild):
                    scheduler.start()
                self._resume()
        except (PbsResetError, OSError) as error:
            self._session.warn(f"could not put everything back ({error}); the next run will")
