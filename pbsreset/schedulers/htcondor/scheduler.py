"""Joins up the parts of the HTCondor plugin."""

from collections.abc import Sequence

from pbsreset.plugin import Refused, SchedulerContext
from pbsreset.schedulers.htcondor import config, dags, spool
from pbsreset.schedulers.htcondor.canary import CondorCanary
from pbsreset.schedulers.htcondor.pool import Pool
from pbsreset.schedulers.htcondor.removal import Removal
from pbsreset.toolkit.scheduler import DescribedScheduler


class HTCondor(DescribedScheduler):
    own_programs = ("condor_",)
    cluster: Pool

    def __init__(self, context: SchedulerContext) -> None:
        pool = Pool(context, config.load(context))
        site = pool.config.site()
        super().__init__(site, pool, Removal(pool, site))

    def canary(self) -> CondorCanary:
        return CondorCanary(self.cluster)

    def check_rebuild(self, kept: Sequence[str]) -> None:
        if others := self.context.hosts.others:
            raise Refused(
                f"htcondor does not support wipes of a pool with other hosts ({others[0]}) yet; "
                "use qdel or fast-kill"
            )
        spool.check(self.cluster.config, list(kept))
        self.cluster.check_restart()

    def describe(self) -> str:
        return self.cluster.config.dump

    def stop(self) -> None:
        dags.record(self.cluster)
        super().stop()

    def rebuild(self) -> None:
        spool.clear(self.cluster.config)
