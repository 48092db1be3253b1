"""Back to a baseline or the defaults, by swapping in a cold copy of the home."""

from pbsreset.plugin import EndState, ObservedSituation, Plan, Refused, Restore, Step

from . import cold


class RestoreCopy:
    destroys = "jobs, history, reservations and all changes since the baseline; logs are archived"
    end_states = (EndState.DEFAULTS, EndState.BASELINE)
    may_be_chosen = True

    def plan(self, situation: ObservedSituation) -> Plan:
        situation.require(Restore)
        baseline = situation.baseline
        if baseline is None:
            raise Refused(
                "restore needs --baseline NAME, or the defaults that --strategy wipe records"
            )
        if not (copy := baseline.copy):
            raise Refused(
                f"baseline {baseline.name} has no cold copy: it was imported or saved without one, "
                "or its copy is missing or cut; return to it by a live route, and save it again"
            )
        swap = Step(
            "replace the home with the saved copy",
            lambda context: context.capability(Restore).restore_copy(copy, baseline.configuration),
            replaces_home=True,
        )
        return Plan(
            strategy="restore",
            reason="as asked",
            seconds=situation.site.costs.restore,
            steps=cold.around(swap),
            uses_copy=True,
        )
