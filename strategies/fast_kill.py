"""The forced path: kill the processes, and drop the jobs without waiting for them to end."""

from pbsreset.plugin import EndState, Force, ObservedSituation, Plan, Step, StepContext, Workload


class FastKill:
    destroys = "jobs, history and reservations, by force; epilogues and end hooks may not run"
    end_states = tuple(EndState)
    may_be_chosen = True

    def plan(self, situation: ObservedSituation) -> Plan:
        situation.require(Force)
        costs, workload = situation.site.costs, situation.workload or Workload()
        return Plan(
            strategy="fast-kill",
            reason="as asked",
            seconds=costs.fixed
            + workload.running * costs.force_running
            + workload.not_running * costs.force_queued,
            steps=(
                Step("record each job's processes", StepContext.record_processes),
                Step("kill the processes and force-delete the jobs", _force),
            ),
        )


def _force(context: StepContext) -> None:
    context.repeat_until_empty(
        lambda: context.capability(Force).force_cancel(context.kill_processes)
    )
