"""Joins up the parts of the Slurm plugin."""

from __future__ import annotations

import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from pbsreset.plugin import (
    Configuration,
    Job,
    JobOutput,
    PrivateSetup,
    Problem,
    Refused,
    ResetFailed,
    SchedulerContext,
    SchedulerError,
)
from pbsreset.schedulers.slurm.cluster import SlurmCluster
from pbsreset.schedulers.slurm.inventory import tag_variables
from pbsreset.schedulers.slurm.jobs import STOPPED, SlurmJobs
from pbsreset.schedulers.slurm.onhost import ages, jobs, state
from pbsreset.schedulers.slurm.onhost.layout import CONTROLLER

if TYPE_CHECKING:
    from pbsreset.schedulers.slurm.canary import SlurmCanary
    from pbsreset.schedulers.slurm.configurator import SlurmConfigurator

# What the daemons say at every start and stop, and at each change to a partition.
_LOG_NOISE = (
    r"\] (select/\w+: (part_data_create_array|select_p_reconfigure):|Recovered (state|information) "
    r"|No memory enforcing|No parameter for mcs|mcs: MCSParameters|read_slurm_conf: backup_con"
    r"|Running as primary|Reinitializing job accounting|Saving all slurm state|SchedulerParameters="
    r"|CPU frequency setting not|No \w+ state file |error: NOTE: Trying backup "
    r"|error: Could not open \w+ state file .*: No such file)"
    # munged's remarks, which it makes about credentials at every request.
    r"|^\S+ \S+ [+-]\d{4} (Info|Notice): "
)
# How long a repair or a cold route waits for a slurmctld that may be broken.
_ASKING_SECONDS = 1.0
# How long a cold route lets a slurmctld that has answered take to end the jobs.
_ENDING_SECONDS = 15.0
_KEEPS_NODES = "node_state stays"


class Slurm(SlurmJobs):
    own_programs = jobs.OWN_PROGRAMS
    log_noise = _LOG_NOISE
    configurator: SlurmConfigurator
    _has_purged = False
    _may_decline_stop = False
    """Whether `stop` may still fail for the sake of slurmdbd's history.

    Only a cold route's first stop may. A later one is needed to finish or undo a new home.
    """

    def __init__(self, context: SchedulerContext) -> None:
        super().__init__(SlurmCluster(context))

    @staticmethod
    def private(context: SchedulerContext) -> PrivateSetup:
        from pbsreset.schedulers.slurm.private.setup import PrivateSlurm

        return PrivateSlurm(context)

    def make_configurator(self) -> SlurmConfigurator:
        from pbsreset.schedulers.slurm.configurator import SlurmConfigurator

        return SlurmConfigurator(self.cluster, self.restart)

    def tag_variables(self, tag: str, environment: Mapping[str, str]) -> dict[str, str]:
        return tag_variables(self.cluster.conf, tag, environment)

    def list_jobs(self) -> Sequence[Job]:
        return self.inventory.for_people()

    def job_outputs(self) -> Sequence[JobOutput]:
        return self.inventory.outputs()

    def end_job(self, job: str, how: str, grace: float) -> None:
        from pbsreset.schedulers.slurm.ending import Ending

        Ending(self.cluster).end(job, how, grace)

    def dormant_hosts(self) -> Sequence[str]:
        return self.cluster.dormant_hosts()

    def older_than(self, moment: float) -> Sequence[str]:
        # Finished jobs count only if this reset can make slurmctld forget them.
        with_finished = self.inventory.older_than(moment, with_finished=True)
        if with_finished and self.restart.obstacle:
            return self.inventory.older_than(moment, with_finished=False)
        return with_finished

    def stored_before(self, moment: float) -> Sequence[str]:
        return [f"job {job}" for job in ages.jobs_stored_before(self.cluster.here, moment)]

    def disarm(self) -> None:
        self._disarm(self.cluster.nodes())

    def _cancel_reboots_if_answered(self) -> None:
        with suppress(ResetFailed), self.context.deadline.limited(_ASKING_SECONDS):
            self.deferred.cancel_reboots(self.cluster.nodes())

    def canary(self) -> SlurmCanary:
        from pbsreset.schedulers.slurm.canary import SlurmCanary

        return SlurmCanary(self.cluster)

    def run_canary(self) -> None:
        super().run_canary()
        # Slurm cannot forget one job alone, so beside others the canary stays listed as finished.
        if self.context.request.waits or self.restart.obstacle:
            return
        if len(self.inventory.jobs()) == 1:
            self.forget_history()

    def health(self) -> Sequence[Problem]:
        return super().health() or self.delays()

    def repair(self) -> Sequence[str]:
        # Cancel pending reboots first: one may only be waiting for a dead slurmd to come back.
        self._cancel_reboots_if_answered()
        return [*self.restart.start(), *self.cluster.undrain_nodes()]

    def check_purge(self) -> None:
        # Ask a dead or frozen slurmctld later, once the route has brought it back.
        if not self.cluster.server_problem() and (obstacle := self.restart.obstacle):
            raise Refused(f"will not purge: {obstacle}")
        self.cluster.check_restart()

    def stop_for_purge(self) -> None:
        if obstacle := self.restart.obstacle:
            raise ResetFailed(f"will not purge: {obstacle}")
        self.record_ends()
        self.require_recorded_ends()
        self.context.remember({STOPPED: {"slurmctld": "running"}})
        self.restart.stop(with_slurmds=True)

    def purge(self) -> None:
        self.drop_jobs()
        self._has_purged = True

    def start(self) -> None:
        super().start()
        if self._has_purged:
            self.delete_reservations()
        # slurmctld tears down the burst buffers of the jobs that it no longer has.
        for _ in self.context.deadline.poll("burst buffers to be torn down"):
            if not self.buffered():
                break

    def check_rebuild(self, kept: Sequence[str]) -> None:
        super().check_rebuild(kept)
        if self.cluster.keeps_history and (obstacle := self.cluster.slurmdbd.obstacle()):
            raise Refused(f"a slurmctld with no state needs slurmdbd to start: {obstacle}")
        if self.cluster.unlisted.are_unknown and ages.traces(self.cluster.here, []).jobs:
            raise Refused(
                "slurmctld does not answer, and neither node_state nor its log says which nodes "
                "its jobs run on; start it, and restart the slurmd of each cloud or dynamic node"
            )
        self._may_decline_stop = True
        if self.context.request.baseline is None:
            try:
                # Have Slurm parse the files, with a command that needs no slurmctld.
                self.cluster.commands.run("scontrol", "show", "hostnames", "any")
            except SchedulerError as error:
                raise Refused(
                    f"the daemons would not start again with these files: {error}"
                ) from None

    def stop(self) -> None:
        # Cancel pending reboots first. After a rollback they would run, since their jobs are gone.
        self._cancel_reboots_if_answered()
        self.restart.note_settings()
        with self.context.deadline.limited(_ASKING_SECONDS):
            if self.context.request.baseline and self.cluster.unlisted.need_node_state():
                self.context.keep_fact(_KEEPS_NODES, True)
        cluster = self.cluster
        if cluster.keeps_history:
            cluster.slurmdbd.repair()
        has_records = cluster.keeps_history or cluster.conf["BurstBufferType"]
        if has_records and cluster.unlisted.listed:
            with suppress(ResetFailed), self.context.deadline.limited(_ENDING_SECONDS):
                self.record_ends()
        if self._may_decline_stop:
            self.require_recorded_ends()
            self._may_decline_stop = False
        if has_records and cluster.unlisted.listed:
            self.restart.stop_slurmds()
            # On SIGTERM it saves the next job's number, and which burst buffers there are.
            cluster.stop([CONTROLLER], {CONTROLLER: signal.SIGTERM})
        super().stop()
        self.cluster.everywhere(jobs.kill_scripts, self.context.deadline.remaining())

    def rebuild(self) -> None:
        self.restart.abandon_settings()
        self.restart.note_dropped_jobs()
        first_job = 0
        if self.cluster.keeps_history:
            # sacct would show an old job in the place of a new one that had its number.
            highest = self.cluster.slurmdbd.highest_job()
            first_job = max(highest + 1, state.next_job(self.cluster.here))
        self.cluster.everywhere(state.clear, bool(self.context.fact(_KEEPS_NODES)))
        # The new slurmctld will not know a node that was cut from slurm.conf, so leave it stopped.
        self.cluster.read_conf_again()
        if self.cluster.own_database:
            self.cluster.own_database.renew()
        elif first_job:
            state.number_jobs_from(self.cluster.here, first_job, self.site.version)
            kept = "job history" if self.context.request.baseline else "job history and accounts"
            self.context.warn(f"slurmdbd keeps its {kept}, so job numbers go on")

    def bring_back_old_home(self, token: str) -> None:
        super().bring_back_old_home(token)
        self.cluster.read_conf_again()
        self.restart.return_to_noted_settings()

    def restore_copy(self, file: Path, wanted: Configuration) -> None:
        # Write the files first, since they say which folders the daemons will use.
        known = self.cluster.conf.nodes()
        self.configurator.write_files(wanted)
        self.cluster.read_conf_again()
        if self.cluster.conf.nodes() != known:
            # The first stop has missed the slurmd of any node whose line, or include, was gone.
            self.cluster.stop()
        self.rebuild()
        self.configurator.provide_qos(wanted)
