"""The ordinary path: jobs get their signals, and epilogues and end hooks run."""

from pbsreset.plugin import EndState, ObservedSituation, Plan, Refused, Step, StepContext, Workload


class Qdel:
    destroys = "jobs, history and reservations, the ordinary way; then processes that escaped"
    end_states = tuple(EndState)
    may_be_chosen = True

    def plan(self, situation: ObservedSituation) -> Plan:
        if situation.request.kill_rate is not None:
            raise Refused("under qdel the scheduler sets the pace; use --kill-rate with fast-kill")
        costs, workload = situation.site.costs, situation.workload or Workload()
        return Plan(
            strategy="qdel",
            reason="as asked",
            gentle=True,
            seconds=costs.fixed
            + workload.running * costs.cancel_running
            + workload.not_running * costs.cancel_queued,
            steps=(
                Step("record each job's processes", StepContext.record_processes),
                Step("delete the jobs and wait for them to end", _delete),
                Step("kill the processes that outlived their job", StepContext.kill_processes),
            ),
        )


def _delete(context: StepContext) -> None:
    context.repeat_until_empty(context.scheduler.cancel)
