"""Every decision about routes: which to take, when to leave it, and which comes next.

1. `Auto` ranks the strategies' plans, and chains them as fallbacks.
2. A route gives way to its fallback if its jobs stop going, or if a cold copy would be quicker.
3. A route that failed is run again if the cause has been removed.
4. Otherwise it falls back, but only to a route that can cure that failure in the time left.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from pbsreset.core import checks, registry
from pbsreset.core.installation import OpenInstallation, readable_errors
from pbsreset.core.retreat import retreat
from pbsreset.core.route import Route, Stage
from pbsreset.errors import HostsUninspected, Refused, ResetFailed, SchedulerError, TimedOut
from pbsreset.plugin import (
    EndState,
    ObservedSituation,
    Plan,
    Purge,
    Rebuild,
    Restore,
    Strategy,
    Workload,
)
from pbsreset.plugin.recovery import DropRecords

# Up to this many jobs, `auto` lets them end the ordinary way.
DEFAULT_THRESHOLD = 100
# A route is run again at most this often, since a daemon may die each time.
_MOST_REPAIRS = 3
# With a fallback at hand, jobs that have not gone away for this long are not waited for.
_PATIENCE_SECONDS, _PATIENCE_FOR_RECORDS_SECONDS = 3.0, 12.0
# With none, the route fails after this long. A server looks at a reservation every 30 s.
_HOPELESS_SECONDS, _HOPELESS_WITH_RESERVATIONS_SECONDS = 15.0, 45.0
# How long one request may go unanswered: with a route in reserve that could help, and with none.
# A setting takes milliseconds, unless a hook holds it up for its 30 s. A removal covers 1,000 jobs.
_SILENCE_SECONDS = {Stage.SETTING: (6.0, 40.0), Stage.REMOVING: (30.0, math.inf)}


class Auto:
    destroys = "what the strategy that it picks destroys; never configuration that is to be kept"
    end_states = tuple(EndState)

    def plan(self, situation: ObservedSituation) -> Plan:
        # Of two that take as long, prefer the one that keeps the home.
        plans = sorted(_offers(situation), key=lambda plan: (plan.seconds, plan.cold))
        live = [plan for plan in plans if not (plan.cold or plan.restarts)]
        cold = [plan for plan in plans if plan.cold]
        if situation.request.end_state is EndState.DEFAULTS and not situation.baseline:
            return _chained(cold, "the defaults are not recorded")
        if situation.site.failover or not situation.site.server_is_here or situation.request.spared:
            cold = []
        if cold and situation.workload is None:
            return _chained(cold, "the server does not answer")
        live, reason = _ranked(live, situation)
        if purge := _quickest_restart(plans, situation):
            forced = [plan for plan in live if not plan.gentle]
            return _chained([purge, *forced, *cold], f"quicker than removing {situation.workload}")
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
    if not any(plan.cold == needs_cold and not plan.restarts for plan in plans):
        raise Refused("; ".join(refusals))
    return plans


def _quickest_restart(plans: list[Plan], situation: ObservedSituation) -> Plan | None:
    """The first plan, if it restarts the daemons and the load is large enough to justify that."""
    request, workload = situation.request, situation.workload or Workload()
    # Count subjobs and history too, unless the user gave a threshold: that one counts jobs.
    is_large = workload.running + workload.not_running > DEFAULT_THRESHOLD
    if request.threshold is not None:
        is_large = workload.jobs > request.threshold
    return plans[0] if plans[0].restarts and is_large and request.kill_rate is None else None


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
    # Keep to the threshold with hosts unseen: only an ordinary delete waits for a job's end there.
    sees_hosts = not (request.server_only and situation.uninspected_hosts)
    if request.threshold is None and request.end_state is not EndState.EMPTY and sees_hosts:
        quicker = [plan for plan in gentle if plan.seconds <= forced[0].seconds]
        return quicker + forced, f"quickest for {workload}"
    threshold = DEFAULT_THRESHOLD if request.threshold is None else request.threshold
    if workload.jobs > threshold:
        return forced, f"job count {workload.jobs:,} is over the threshold of {threshold:,}"
    return gentle + forced, f"job count {workload.jobs:,} is within the threshold of {threshold:,}"


def _chained(plans: list[Plan], reason: str) -> Plan:
    fallback = _chained(plans[1:], reason) if plans[1:] else None
    return replace(plans[0], reason=reason, fallback=fallback)


def first_route(
    installation: OpenInstallation, situation: ObservedSituation, strategy: Strategy
) -> Route:
    """The strategy's route, checked. If `auto`'s is refused, it goes without what that needs."""
    offered = situation
    while True:
        route = Route(installation, situation, strategy.plan(offered))
        try:
            route.check(route.plan)
            return route
        except Refused as refusal:
            has_live = route.plan.restarts or (route.plan.cold and situation.baseline)
            if not (has_live and isinstance(strategy, Auto)) or installation.journal.unfinished:
                raise
            installation.context.warn(f"could not use {route.strategy}: {refusal}")
        needed = {Purge} if route.plan.restarts else {Rebuild, Restore}
        if not needed & offered.capabilities:
            raise Refused(f"{route.strategy} cannot be used")
        offered = replace(offered, capabilities=offered.capabilities - needed)


def _in_reserve(plan: Plan) -> Iterator[Plan]:
    while plan.fallback:
        plan = plan.fallback
        yield plan


def possible_fallbacks(route: Route) -> list[Plan]:
    """Those that would not be refused now. Checking takes time, so a plain run does not ask."""
    possible = []
    for plan in _in_reserve(route.plan) if route.steps() else ():
        with suppress(Refused):
            route.check(plan)
            possible.append(plan)
    return possible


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
                self._too_slow, killed = None, self._installation.processes.killed
                try:
                    with readable_errors():
                        return self._route.run(self._check_pace, self._set_patience)
                except ResetFailed as failure:
                    repairs += 1
                    if not (repairs <= _MOST_REPAIRS and self._cause_removed(failure, killed)):
                        self._fall_back(failure)
        except BaseException:
            self._context.patience_seconds = math.inf
            retreat(self._installation, daemons_stopped=self._route.plan.cold)
            raise
        finally:
            self._context.patience_seconds = math.inf

    def _set_patience(self, stage: Stage) -> None:
        """Do not let one request use up the time that a cold route would need."""
        route = self._route
        seconds_with, seconds = _SILENCE_SECONDS.get(stage, (math.inf, math.inf))
        cold = next((plan for plan in _in_reserve(route.plan) if plan.cold), None)
        if route.plan.fallback and stage is Stage.REMOVING:
            seconds = seconds_with
        if cold and not route.plan.cold and stage in _SILENCE_SECONDS:
            needed = checks.seconds_needed(route.situation, cold)
            spare = self._context.deadline.remaining() - needed
            # Go by half of the spare time, unless that is too short to tell a hang from a delay.
            seconds = min(seconds_with, spare / 2) if spare / 2 >= 1 else seconds
        self._context.patience_seconds = seconds

    def _copy_is_quicker(self, seconds_left: float) -> bool:
        """Stop deleting if restoring the copy would finish sooner."""
        cold = self._route.plan.fallback
        usable = cold and cold.uses_copy and not self._route.situation.uninspected_hosts
        if cold and usable and seconds_left > cold.seconds and not self._too_slow:
            with suppress(Refused):
                self._route.check(cold)
                self._too_slow = f"removing the rest would take about {seconds_left:.0f} s"
        return self._too_slow is not None

    def _check_pace(self, left: Workload, seconds_stalled: float, arriving: bool) -> None:
        """End the route if its removal was stopped, or has stalled for too long."""
        route, only_records = self._route, left.total == left.on_hosts
        if self._too_slow:
            raise ResetFailed(self._too_slow)
        # Give records on hosts more time if this route can drop them.
        can_drop = only_records and isinstance(self._installation.scheduler, DropRecords)
        patience = _PATIENCE_FOR_RECORDS_SECONDS if can_drop else _PATIENCE_SECONDS
        if route.plan.fallback and seconds_stalled > patience:
            raise ResetFailed(f"{left} stopped going away")
        # Go on waiting for jobs that may take their time: for their signals, or an epilogue.
        # Released plugins cannot say whether they give jobs that time, and count on the deadline.
        request = route.situation.request
        is_known = self._context.limits_commands and registry.is_built_in_strategy(request.strategy)
        may_linger = left.running and (route.plan.gentle or request.spares_jobs or not is_known)
        limit = _HOPELESS_WITH_RESERVATIONS_SECONDS if left.reservations else _HOPELESS_SECONDS
        if seconds_stalled > limit and not may_linger:
            if arriving:
                advice = "new jobs keep coming, from no job's process; stop what submits them"
            elif only_records:
                advice = "restart the execution daemon, or run pbsreset as root for all users"
            else:
                can_purge = Purge in route.situation.capabilities and not route.plan.restarts
                harder = "fast-kill" if route.plan.gentle else "purge" if can_purge else "wipe"
                advice = f"try --strategy {harder}"
            lines = [f"{left} stopped going away {seconds_stalled:.0f} s ago; {advice}"]
            raise TimedOut("\n  ".join([*lines, *map(str, self._installation.health.problems())]))

    def _cause_removed(self, failure: ResetFailed, killed_before: int) -> bool:
        """Whether a live route is worth another try, as after starting a daemon that died."""
        route, installation = self._route, self._installation
        if route.plan.cold:
            return False
        # An escaped process may have submitted a job in its last moment.
        if route.stage is Stage.CONFIRMING and installation.processes.killed > killed_before:
            return True
        with suppress(ResetFailed), readable_errors():
            if isinstance(failure, SchedulerError) and installation.repair():
                self._context.warn(f"tried again after: {failure}")
                return True
        return False

    def _cures(self, failure: ResetFailed) -> list[Plan]:
        """The plans in reserve that would not meet the same failure."""
        route, plans = self._route, list(_in_reserve(self._route.plan))
        if not plans or isinstance(failure, HostsUninspected) or route.stage is Stage.COMMON:
            return []
        if route.stage in (Stage.REMOVING, Stage.CONFIRMING):
            return plans
        # A new home helps a daemon that will not run on the old one, but no node or disk.
        if route.stage is Stage.SETTLING and not self._installation.has_dead_daemons():
            return []
        # All live routes start daemons and change settings in the same way.
        return [plan for plan in plans if plan.cold]

    def _fall_back(self, failure: ResetFailed) -> None:
        """Switch to the next plan that may cure the failure, or raise it if there is none."""
        route = self._route
        for plan in self._cures(failure) if self._context.deadline.remaining() else []:
            try:
                route.check(plan)
            except Refused as refusal:
                name = plan.strategy or route.strategy
                self._context.warn(f"could not fall back to {name}: {refusal}")
                continue
            cause = str(failure).splitlines()[0].rstrip(":")
            route.reason += f"; {route.strategy} gave way: {cause}"
            route.switch_to(plan)
            return
        raise failure
