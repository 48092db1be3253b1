"""The forced path: kill the processes, and drop the jobs without waiting for them to end."""

from pbsreset.plugin import EndState, Force, Plan, Run, Situation, Step, Workload


class FastKill:
    destroys = "jobs, history and reservations, by force; epilogues and end hooks may not run"
    end_states = tuple(EndState)

    def plan(self, situation: Situation) -> Plan:
        situation.require(Force)
        costs, workload = situation.site.costs, situation.workload or Workload()
        return Plan(
            strategy="fast-kill",
            reason="as asked",
            seconds=workload.running * costs.force_running
            + workload.not_running * costs.force_queued,
            steps=(
                Step("note each job's processes", Run.note_processes),
                Step("kill the processes and force-delete the jobs", _force),
            ),
        )


def _force(run: Run) -> None:
    run.repeat_until_empty(lambda: run.capability(Force).force_cancel(run.kill_processes))
