"""The ordinary path: jobs get their signals, and epilogues and end hooks run."""

from pbsreset.plugin import EndState, Plan, Refused, Run, Situation, Step, Workload


class Qdel:
    destroys = "jobs, history and reservations, the ordinary way; then processes that escaped"
    end_states = tuple(EndState)

    def plan(self, situation: Situation) -> Plan:
        if situation.request.kill_rate is not None:
            raise Refused("under qdel the scheduler sets the pace; use --kill-rate with fast-kill")
        costs, workload = situation.site.costs, situation.workload or Workload()
        return Plan(
            strategy="qdel",
            reason="as asked",
            seconds=workload.running * costs.cancel_running
            + workload.not_running * costs.cancel_queued,
            steps=(
                Step("note each job's processes", Run.note_processes),
                Step("delete the jobs and wait for them to end", _delete),
                Step("kill the processes that outlived their job", Run.kill_processes),
            ),
        )


def _delete(run: Run) -> None:
    run.repeat_until_empty(run.scheduler.cancel)
