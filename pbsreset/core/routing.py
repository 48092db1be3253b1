"""Every decision about routes: which to take, when to leave it, and which comes next.

1. `Auto` ranks the strategies' plans, and chains them as fallbacks.
2. A route gives way to its fallback if its jobs stop going, or if a cold copy would be quicker.
3. A route that failed is run again if a daemon had died, and otherwise falls back.
"""

from contextlib import suppress
from dataclasses import replace

from pbsreset.core import registry
from pbsreset.core.installation import OpenInstallation, readable_errors
from pbsreset.core.route import Route
from pbsreset.errors import HostsUninspected, Refused, ResetFailed, SchedulerError
from pbsreset.plugin import EndState, ObservedSituation, Plan, Workload

DEFAULT_THRESHOLD = 100
_MOST_REPAIRS = 3
# With a fallback at hand, jobs that have not gone away for this long are not waited for.
_PATIENCE_SECONDS = 3.0


class Auto:
    destroys = "what the strategy that it picks destroys; never configuration that is to be kept"
    end_states = tuple(EndState)

    def plan(self, situation: ObservedSituation) -> Plan:
        plans = sorted(_offers(situation), key=lambda plan: plan.seconds)
        live = [plan for plan in plans if not plan.cold]
        cold = [plan for plan in plans if plan.cold]
        if situation.request.end_state is EndState.DEFAULTS and not situation.baseline:
            return _chained(cold, "the defaults are not recorded")
        if situation.site.failover or not situation.site.server_is_here:
            cold = []
        if cold and situation.workload is None:
            return _chained(cold, "the server does not answer")
        live, reason = _ranked(live, situation)
        if cold and cold[0].seconds < live[0].seconds and not situation.uninspected_hosts:
            return _chained(cold, f"quicker than removing {situation.workload}")
        return _chained(live + cold, reason)


def _offers(situation: ObservedSituation) -> list[Plan]:
    """The plan of each strategy that may be chosen, can serve, and gives an estimate."""
    request, plans, refusals = situation.request, [], []
    for name, strategy in registry.strategies(lambda warning: None).items():
        if getattr(strategy, "may_be_chosen", False) and request.end_state in strategy.end_states:
            try:
                plan = strategy.plan(situation)
            except Refused as refusal:
                refusals.append(str(refusal))
                continue
            if plan.seconds > 0 and not (plan.cold and request.end_state is EndState.EMPTY):
                plans.append(replace(plan, strategy=plan.strategy or name))
    needs_cold = request.end_state is EndState.DEFAULTS and not situation.baseline
    if not any(plan.cold == needs_cold for plan in plans):
        raise Refused("; ".join(refusals))
    return plans


def _ranked(live: list[Plan], situation: ObservedSituation) -> tuple[list[Plan], str]:
    """The live plans in the order to try them, and why. A gentle one never follows a forced one."""
    request, workload = situation.request, situation.workload
    gentle = [plan for plan in live if plan.gentle]
    forced = [plan for plan in live if not plan.gentle]
    if request.kill_rate is not None:
        return forced or gentle, "a kill rate is set"
    if not forced:
        return gentle, f"{situation.scheduler} has no forced removal"
    if workload is None:
        return forced, "the server cannot say how many jobs there are"
    if request.threshold is None and request.end_state is not EndState.EMPTY:
        quicker = [plan for plan in gentle if plan.seconds <= forced[0].seconds]
        return quicker + forced, f"quickest for {workload}"
    threshold = DEFAULT_THRESHOLD if request.threshold is None else request.threshold
    if workload.jobs > threshold:
        return forced, f"job count {workload.jobs:,} is over the threshold of {threshold:,}"
    return gentle + forced, f"job count {workload.jobs:,} is within the threshold of {threshold:,}"


def _chained(plans: list[Plan], reason: str) -> Plan:
    fallback = _chained(plans[1:], reason) if plans[1:] else None
    return replace(plans[0], reason=reason, fallback=fallback)


class Router:
    """Takes one route to its end state, by its fallbacks if need be."""

    def __init__(self, installation: OpenInstallation, route: Route) -> None:
        self._installation = installation
        self._context = installation.context
        self._route = route
        self._too_slow: str | None = None

    def run(self) -> None:
        self._installation.health.accept_events(self._route.situation.problems)
        self._context.should_give_way = self._copy_is_quicker
        repairs = 0
        try:
            while True:
                self._too_slow = None
                try:
                    with readable_errors():
                        return self._route.run(self._check_pace)
                except ResetFailed as failure:
                    repairs += 1
                    if not (repairs <= _MOST_REPAIRS and self._repaired_after(failure)):
                        self._fall_back(failure)
        except BaseException:
            self._route.put_back_what_can_be()
            raise

    def _copy_is_quicker(self, seconds_left: float) -> bool:
        """Stop deleting if restoring the copy would finish sooner."""
        cold = self._route.plan.fallback
        usable = cold and cold.uses_copy and not self._route.situation.uninspected_hosts
        if cold and usable and seconds_left > cold.seconds and not self._too_slow:
            with suppress(Refused):
                self._route.check(cold)
                self._too_slow = f"removing the rest would take about {seconds_left:.0f} s"
        return self._too_slow is not None

    def _check_pace(self, left: Workload, seconds_stalled: float) -> None:
        """End the route if its removal was stopped, or has stalled and there is a fallback."""
        if self._too_slow:
            raise ResetFailed(self._too_slow)
        if self._route.plan.fallback and seconds_stalled > _PATIENCE_SECONDS:
            raise ResetFailed(f"{left} stopped going away")

    def _repaired_after(self, failure: ResetFailed) -> bool:
        """Start a daemon that died under a live route, and say whether there was one."""
        if self._route.plan.cold or not isinstance(failure, SchedulerError):
            return False
        with suppress(ResetFailed), readable_errors():
            if self._installation.health.repair():
                self._context.warn(f"tried again after: {failure}")
                return True
        return False

    def _fall_back(self, failure: ResetFailed) -> None:
        """Switch to the next plan, or raise the failure if there is none that may be used."""
        route, fallback = self._route, self._route.plan.fallback
        out_of_reach = isinstance(failure, HostsUninspected)
        if fallback is None or out_of_reach or not self._context.deadline.remaining():
            raise failure
        route.reason += f"; {route.strategy} gave way: {str(failure).splitlines()[0].rstrip(':')}"
        try:
            route.check(fallback)
        except Refused as refusal:
            name = fallback.strategy or route.strategy
            self._context.warn(f"could not fall back to {name}: {refusal}")
            raise failure from None
        route.plan = fallback
