"""Back to the defaults, by having the scheduler build a new home."""

from pbsreset.plugin import EndState, ObservedSituation, Plan, Rebuild, Step

from . import cold


class Wipe:
    destroys = "jobs, history, reservations and all configuration; logs are archived"
    end_states = (EndState.DEFAULTS,)
    may_be_chosen = True

    def plan(self, situation: ObservedSituation) -> Plan:
        situation.require(Rebuild)
        rebuild = Step(
            "replace the home with a new one",
            lambda context: context.capability(Rebuild).rebuild(),
            replaces_home=True,
        )
        return Plan(
            strategy="wipe",
            reason="as asked",
            seconds=situation.site.costs.rebuild,
            steps=cold.around(rebuild),
        )
