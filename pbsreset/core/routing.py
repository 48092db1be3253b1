"""Chooses the route before anything changes: ranks the strategies' plans, and checks the first."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from pbsreset.core import registry
from pbsreset.core.installation import OpenInstallation
from pbsreset.core.steps import Route
from pbsreset.errors import Refused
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

# Up to this many jobs, `auto` lets them end the ordinary way.
DEFAULT_THRESHOLD = 100


class Auto:
    """The default strategy: the best plan of the others, with the rest as its fallbacks."""

    destroys = "what the strategy that it picks destroys; never configuration that is to be kept"
    end_states = tuple(EndState)

    def plan(self, situation: ObservedSituation) -> Plan:
        # Quickest first. In a tie, the plan that keeps the home wins.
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
    # The default threshold counts subjobs and history too. A user's --threshold counts only jobs.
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
    # A return to a baseline takes the quickest plan, unless --server-only leaves hosts uninspected:
    # only an ordinary delete waits until the jobs on those hosts have ended.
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
    """Plan the strategy's route and check it, or raise Refused.

    If `auto` picks a purge or a cold route that fails its checks, `auto` is asked again without
    the capability that the refused plan used.
    """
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


def possible_fallbacks(route: Route) -> list[Plan]:
    """The fallbacks that pass their checks now. That takes time, so only a preview lists them."""
    possible = []
    for plan in route.plans_in_reserve() if route.steps() else ():
        with suppress(Refused):
            route.check(plan)
            possible.append(plan)
    return possible
