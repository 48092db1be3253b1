"""Joins up the parts of the HTCondor plugin."""

import glob
import os
import pwd
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from pbsreset.plugin import Job, JobOutput, PrivateSetup, Refused, SchedulerContext
from pbsreset.schedulers.htcondor import queue_log
from pbsreset.schedulers.htcondor.daemons import (
    Pool,
    job_id,
    load_config,
    site_facts,
    tag_variables,
)
from pbsreset.schedulers.htcondor.jobs import CondorCanary, CondorJobs, record_dags
from pbsreset.schedulers.htcondor.onhost import layout

if TYPE_CHECKING:
    from pbsreset.schedulers.htcondor.configurator import CondorConfigurator


class HTCondor(CondorJobs):
    own_programs = ("condor_",)

    def __init__(self, context: SchedulerContext) -> None:
        pool = Pool(context, load_config(context))
        facts = site_facts(pool.config)
        super().__init__(pool, facts)

    @staticmethod
    def private(context: SchedulerContext) -> PrivateSetup:
        from pbsreset.schedulers.htcondor.private import PrivateHTCondor

        return PrivateHTCondor(context)

    def tag_variables(self, tag: str, environment: Mapping[str, str]) -> dict[str, str]:
        return tag_variables(self.cluster.config, tag, environment)

    def list_jobs(self) -> list[Job]:
        return self.cluster.list_jobs()

    def job_outputs(self) -> list[JobOutput]:
        """Of the jobs in the queue. One that has finished has left it."""
        found = []
        for ad in self.cluster.jobs("true", "Owner", "Iwd", "Out", "Err"):
            files = [os.path.join(ad.get("Iwd", ""), ad.get(key, "")) for key in ("Out", "Err")]
            with suppress(KeyError):
                uid = pwd.getpwnam(ad["Owner"]).pw_uid
                found.append(JobOutput(job_id(ad), uid, list(map(glob.escape, files))))
        return found

    def dormant_hosts(self) -> Sequence[str]:
        return self.cluster.dormant_hosts()

    def older_than(self, moment: float) -> Sequence[str]:
        return [
            f"job {cluster}"
            for cluster, queued in self.cluster.queued_at.items()
            if isinstance(queued, int) and queued < moment
        ]

    def stored_before(self, moment: float) -> Sequence[str]:
        dates = queue_log.submission_times(queue_log.path(self.cluster.config))
        return [f"job {cluster}" for cluster, queued in dates.items() if queued < moment]

    def canary(self) -> CondorCanary:
        return CondorCanary(self.cluster)

    def check_rebuild(self, kept: Sequence[str]) -> None:
        hosts = self.context.hosts
        asked = {host: (list(kept), host == hosts.here) for host in hosts.reachable()}
        objections = self.cluster.each(layout.objection, asked)
        objections |= dict.fromkeys(self.cluster.foreign_hosts, "it belongs to another pool")
        for host, objection in objections.items():
            if objection:
                raise Refused(f"will not wipe {host}: {objection}")
        self.cluster.check_restart()

    def describe(self) -> str:
        return f"{self.cluster.config.dump}\n{super().describe()}"

    def stop(self) -> None:
        record_dags(self.cluster)
        super().stop()

    def rebuild(self) -> None:
        self.cluster.everywhere(layout.clear)

    def make_configurator(self) -> "CondorConfigurator":
        from pbsreset.schedulers.htcondor.configurator import CondorConfigurator

        return CondorConfigurator(self.cluster)
