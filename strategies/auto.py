"""Chooses among the other strategies, says why, and keeps the next one in reserve."""

from dataclasses import replace

from pbsreset.plugin import EndState, Force, Plan, Refused, Situation

from .fast_kill import FastKill
from .qdel import Qdel
from .restore import RestoreCopy
from .wipe import Wipe

DEFAULT_THRESHOLD = 100


class Auto:
    destroys = "what the strategy that it picks destroys; never configuration that is to be kept"
    end_states = tuple(EndState)

    def plan(self, situation: Situation) -> Plan:
        if situation.request.end_state is EndState.EMPTY:
            return _live(situation)
        if situation.baseline is None:
            return replace(Wipe().plan(situation), reason="the defaults are not recorded")
        live = _live(situation)
        cold = _cold(situation)
        if cold is None:
            return live
        if situation.workload is None:
            return replace(cold, reason="the server does not answer")
        if cold.seconds < live.seconds and not situation.uninspected_hosts:
            return replace(cold, reason=f"quicker than removing {situation.workload}")
        return _ending_with(live, cold)


def _live(situation: Situation) -> Plan:
    request, workload = situation.request, situation.workload
    if request.kill_rate is not None:
        return replace(FastKill().plan(situation), reason="a kill rate is set")
    gentle = Qdel().plan(situation)
    if Force not in situation.capabilities:
        return replace(gentle, reason=f"{situation.scheduler} has no forced removal")
    forced = FastKill().plan(situation)
    if workload is None:
        return replace(forced, reason="the server cannot say how many jobs there are")
    gentle = replace(gentle, fallback=forced)
    if request.threshold is None and request.end_state is not EndState.EMPTY:
        quickest = min(gentle, forced, key=lambda plan: plan.seconds)
        return replace(quickest, reason=f"quickest for {workload}")
    threshold = DEFAULT_THRESHOLD if request.threshold is None else request.threshold
    count = f"job count {workload.jobs:,}"
    if workload.jobs > threshold:
        return replace(forced, reason=f"{count} is over the threshold of {threshold:,}")
    return replace(gentle, reason=f"{count} is within the threshold of {threshold:,}")


def _cold(situation: Situation) -> Plan | None:
    if situation.site.failover or not situation.site.server_is_here:
        return None
    wipe = Wipe().plan(situation) if situation.request.end_state is EndState.DEFAULTS else None
    try:
        return replace(RestoreCopy().plan(situation), fallback=wipe)
    except Refused:
        return wipe


def _ending_with(plan: Plan, last: Plan) -> Plan:
    return replace(plan, fallback=_ending_with(plan.fallback, last) if plan.fallback else last)
