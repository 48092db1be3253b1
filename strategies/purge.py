"""The path for any load: stop the daemons, drop the stored jobs all at once, and start again."""

from pbsreset.plugin import EndState, ObservedSituation, Plan, Purge, Refused, Step, StepContext

from . import cold


class PurgeJobs:
    destroys = "jobs, history and reservations, with no record of their end; the daemons restart"
    end_states = tuple(EndState)
    may_be_chosen = True

    def plan(self, situation: ObservedSituation) -> Plan:
        situation.require(Purge)
        if situation.request.spares_jobs or situation.request.only:
            raise Refused("purge drops every job and reservation; to keep some, use fast-kill")
        if situation.site.failover or not situation.site.server_is_here:
            raise Refused("purge runs on the server's host, and not on a failover pair")
        if situation.uninspected_hosts:
            raise Refused(f"purge has to reach every host, also {situation.uninspected_hosts[0]}")
        return Plan(
            strategy="purge",
            reason="as asked",
            seconds=situation.site.costs.purge,
            restarts=True,
            steps=(
                # Record them before the stop too: a job's cgroup may be known only by its daemon.
                Step("record each job's processes", StepContext.record_processes),
                Step(
                    "stop the daemons", lambda context: context.capability(Purge).stop_for_purge()
                ),
                Step("kill the jobs' processes", cold.kill),
                Step("drop the stored jobs", lambda context: context.capability(Purge).purge()),
                Step("start the daemons", lambda context: context.capability(Purge).start()),
            ),
        )
