"""What holds for auto's plan in every situation, whatever the costs are."""

import random
from dataclasses import fields, replace
from pathlib import Path

import pytest

from pbsreset.core.routing import DEFAULT_THRESHOLD, Auto
from pbsreset.plugin import (
    Costs,
    EndState,
    Force,
    ObservedSituation,
    Rebuild,
    Refused,
    SiteFacts,
    Workload,
)
from pbsreset.plugin.model import Baseline, Request
from pbsreset.plugin.scheduler import CAPABILITIES


def random_situation(draw):
    jobs = draw.choice([0, 1, DEFAULT_THRESHOLD, DEFAULT_THRESHOLD + 1, draw.randrange(10**6)])
    workload = Workload(jobs=jobs, running=draw.randint(0, jobs), history=draw.choice([0, 10**5]))
    end_state = draw.choice(list(EndState))
    recorded = end_state is EndState.BASELINE or (
        end_state is EndState.DEFAULTS and draw.random() < 0.7
    )
    return ObservedSituation(
        request=Request(
            end_state=end_state,
            threshold=draw.choice([None, None, 0, jobs, max(0, jobs - 1)]),
            kill_rate=draw.choice([None, None, None, 5.0]),
        ),
        scheduler="some",
        site=SiteFacts(
            version="1",
            server="head",
            home=Path("/home"),
            server_is_here=draw.random() < 0.9,
            failover=draw.random() < 0.1,
            privileged=True,
            job_variable="JOB",
            costs=Costs(**{field.name: 10 ** draw.uniform(-4, 2) for field in fields(Costs)}),
        ),
        capabilities=frozenset(kind for kind in CAPABILITIES if draw.random() < 0.85),
        workload=workload if draw.random() < 0.85 else None,
        uninspected_hosts=draw.choice([(), (), ("far",)]),
        baseline=Baseline("b", {}, [], draw.choice([None, Path("copy")])) if recorded else None,
    )


def chain(plan):
    return [plan, *chain(plan.fallback)] if plan else []


@pytest.fixture(scope="module")
def plans():
    """Pairs of a situation and its plans, the fallbacks included."""
    draw, found = random.Random(5), []
    for situation in (random_situation(draw) for _ in range(4000)):
        try:
            found.append((situation, chain(Auto().plan(situation))))
        except Refused as refusal:
            assert any(
                name in str(refusal) and kind not in situation.capabilities
                for kind, name in CAPABILITIES.items()
            )
    return found


def those(plans, condition):
    chosen = [(situation, routes) for situation, routes in plans if condition(situation)]
    assert len(chosen) > 20
    return chosen


def test_kept_configuration_is_never_at_the_mercy_of_a_cold_plan(plans):
    for _, routes in those(plans, lambda it: it.request.end_state is EndState.EMPTY):
        assert not any(plan.cold for plan in routes)


def test_a_baseline_is_never_reached_by_a_wipe(plans):
    for situation, routes in those(plans, lambda it: it.request.end_state is EndState.BASELINE):
        assert all(plan.uses_copy and situation.baseline.copy for plan in routes if plan.cold)


def test_unrecorded_defaults_take_a_wipe(plans):
    wanting = those(plans, lambda it: it.request.end_state is EndState.DEFAULTS and not it.baseline)
    assert {tuple(plan.strategy for plan in routes) for _, routes in wanting} == {("wipe",)}


def test_each_plan_has_a_reason_and_is_tried_once_with_live_ones_first(plans):
    for situation, routes in plans:
        names, colds = [plan.strategy for plan in routes], [plan.cold for plan in routes]
        assert routes[0].reason not in ("", "as asked")
        assert len(set(names)) == len(names) and colds == sorted(colds)
        assert "fast-kill" not in names or Force in situation.capabilities
        assert "wipe" not in names or Rebuild in situation.capabilities


def test_the_threshold_separates_qdel_from_fast_kill(plans):
    for situation, routes in those(plans, lambda it: it.workload and Force in it.capabilities):
        request = situation.request
        if request.end_state is EndState.EMPTY and request.kill_rate is None:
            limit = DEFAULT_THRESHOLD if request.threshold is None else request.threshold
            wanted = ["fast-kill"] if situation.workload.jobs > limit else ["qdel", "fast-kill"]
            assert routes[0].restarts or [plan.strategy for plan in routes] == wanted


def test_daemons_are_restarted_only_for_a_large_load_and_when_nothing_is_quicker(plans):
    purging = [(it, routes) for it, routes in plans if any(plan.restarts for plan in routes)]
    assert len(purging) > 20
    for situation, (first, *others) in purging:
        request, workload = situation.request, situation.workload
        limit = DEFAULT_THRESHOLD if request.threshold is None else request.threshold
        assert first.restarts and all(first.seconds <= plan.seconds for plan in others)
        size = workload.total if request.threshold is None else workload.jobs
        assert size > limit and not situation.uninspected_hosts
        for part in ({"user": "alice"}, {"only": "jobs"}):
            narrowed = replace(situation, request=replace(request, **part))
            assert not any(plan.restarts for plan in chain(Auto().plan(narrowed)))


def test_to_a_baseline_no_route_in_reserve_is_quicker_unless_a_threshold_is_set(plans):
    for situation, routes in those(plans, lambda it: it.workload and it.baseline):
        if situation.request.threshold is None and not situation.uninspected_hosts:
            others = [plan.seconds for plan in routes[1:] if plan.strategy != "wipe"]
            assert all(routes[0].seconds <= seconds for seconds in others)


def test_a_home_that_may_not_be_replaced_gets_only_live_plans(plans):
    for situation, routes in those(
        plans, lambda it: it.site.failover or not it.site.server_is_here
    ):
        assert not (situation.baseline and any(plan.cold for plan in routes))


def test_with_a_host_out_of_reach_a_cold_plan_is_not_chosen_for_speed(plans):
    for _, routes in those(plans, lambda it: it.uninspected_hosts and it.workload and it.baseline):
        assert not routes[0].cold


def test_a_lighter_load_never_turns_a_live_plan_cold(plans):
    for situation, routes in those(plans, lambda it: it.workload and it.baseline):
        if not (routes[0].cold or routes[0].restarts):
            assert not Auto().plan(replace(situation, workload=Workload())).cold


def test_a_restart_that_keeps_the_home_beats_a_copy_that_is_no_quicker(plans):
    purging = those(plans, lambda it: it.baseline and it.baseline.copy)
    purging = [situation for situation, routes in purging if routes[0].restarts]
    assert len(purging) > 20
    for situation in purging:
        costs = replace(situation.site.costs, restore=situation.site.costs.purge)
        tied = replace(situation, site=replace(situation.site, costs=costs))
        assert Auto().plan(tied).strategy == "purge"
