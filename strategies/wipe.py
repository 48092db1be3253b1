"""Back to the defaults, by having the scheduler build a new home."""

from pbsreset.plugin import EndState, Plan, Rebuild, Situation, Step

from . import cold


class Wipe:
    destroys = "jobs, history, reservations and all configuration; logs are archived"
    end_states = (EndState.DEFAULTS,)

    def plan(self, situation: Situation) -> Plan:
        situation.require(Rebuild)
        rebuild = Step(
            "replace the home with a new one",
            lambda run: run.capability(Rebuild).rebuild(),
            replaces_home=True,
        )
        return Plan(
            strategy="wipe",
            reason="as asked",
            seconds=situation.site.costs.rebuild,
            steps=cold.around(rebuild),
        )
