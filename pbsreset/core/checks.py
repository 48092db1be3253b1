"""Checks that a plan has all that it needs, before it changes anything."""

import math

from pbsreset.baselines.store import check_copy
from pbsreset.core import guards
from pbsreset.core.archive import Archive
from pbsreset.core.installation import OpenInstallation, has_full_disk
from pbsreset.errors import Message, Option, Refused
from pbsreset.plugin.model import EndState
from pbsreset.plugin.recovery import KeepOldHome
from pbsreset.plugin.scheduler import Canary, Configure, Purge, Rebuild
from pbsreset.plugin.strategy import ObservedSituation, Plan

# The estimates are for a quiet machine, so a cold route needs this many times as long.
_TIME_MARGIN = 1.25


def check(
    installation: OpenInstallation, situation: ObservedSituation, plan: Plan, archive: Archive
) -> None:
    """Raise Refused if the plan cannot be carried out safely."""
    if situation.workload and situation.workload.obstacle:
        raise Refused(situation.workload.obstacle)
    if situation.request.canary:
        situation.require(Canary)
    if plan.restarts:
        situation.require(Purge)
        assert isinstance(installation.scheduler, Purge)
        installation.scheduler.check_purge()
        check_time(installation, situation, plan)
    if plan.cold:
        _check_cold(installation, situation, plan, archive)
    elif situation.request.end_state is not EndState.EMPTY and not situation.baseline:
        situation.require(Configure)
        if situation.site.wipe_keeps_files:
            raise Refused(f"only a wipe reaches {situation.scheduler}'s defaults; use wipe")
        raise Refused(
            f"{plan.strategy or situation.request.strategy} cannot reach the defaults until a "
            "wipe has recorded them; run once: pbsreset --strategy wipe"
        )


def _check_cold(
    installation: OpenInstallation, situation: ObservedSituation, plan: Plan, archive: Archive
) -> None:
    scheduler = installation.scheduler
    situation.require(Rebuild)
    assert isinstance(scheduler, Rebuild)
    guards.check_home_may_be_replaced(situation.site)
    if situation.workload is None and not installation.journal.unfinished:
        # A live route starts the server and asks it. A cold one never does.
        installation.guard.check_age(None)
    if situation.request.spared:
        raise Refused("replacing the home would lose jobs that are to stay; use qdel or fast-kill")
    if situation.request.server_only and situation.uninspected_hosts:
        raise Refused(
            Message(
                f"the home on {', '.join(situation.uninspected_hosts)} cannot be replaced with ",
                Option("server_only"),
                "; return to a baseline by qdel or fast-kill",
            )
        )
    if not installation.journal.unfinished:
        try:
            scheduler.check_rebuild(archive.kept)
        except Refused as refusal:
            if behind := ", ".join(installation.replacement.hosts_to_bring_back):
                advice = f"{behind} may be half replaced; run pbsreset once by itself"
                raise Refused(f"{refusal}\n  {advice}") from None
            raise
    # On a full disk, free space is checked later, after the route has cut the jobs' output.
    archive.check(scheduler.log_files(), with_room=not has_full_disk(situation.problems))
    if isinstance(scheduler, KeepOldHome):
        scheduler.check_means()
    if situation.baseline and plan.uses_copy:
        check_copy(situation.baseline)
    check_time(installation, situation, plan)


def seconds_needed(situation: ObservedSituation, plan: Plan) -> float:
    """The time to allow a plan that stops the daemons: its estimate, or a restore's or wipe's."""
    costs = situation.site.costs
    return (plan.seconds or (costs.restore if plan.uses_copy else costs.rebuild)) * _TIME_MARGIN


def check_time(installation: OpenInstallation, situation: ObservedSituation, plan: Plan) -> None:
    needed, left = seconds_needed(situation, plan), installation.context.deadline.remaining()
    if left < needed:
        work = "replacing the home" if plan.cold else "restarting the daemons"
        raise Refused(
            Message(
                f"{work} may take {math.ceil(needed)} s, and {left:.1f} s are left; give a longer ",
                Option("timeout"),
            )
        )
