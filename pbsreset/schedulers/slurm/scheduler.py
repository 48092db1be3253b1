"""Joins up the parts of the Slurm plugin."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from pbsreset.plugin import (
    Configuration,
    Job,
    PrivateSetup,
    Problem,
    Refused,
    ResetFailed,
    SchedulerContext,
    SchedulerError,
)
from pbsreset.schedulers.slurm.canary import SlurmCanary
from pbsreset.schedulers.slurm.cluster import SlurmCluster
from pbsreset.schedulers.slurm.listing import tag_variables
from pbsreset.schedulers.slurm.onhost import ages, jobs, scripts, state
from pbsreset.schedulers.slurm.removal import STOPPED, Removal
from pbsreset.toolkit.scheduler import ConfigurableScheduler

if TYPE_CHECKING:
    from pbsreset.schedulers.slurm.configurator import SlurmConfigurator

# What the daemons say at every start and stop, and at each change to a partition.
_LOG_NOISE = (
    r"\] (select/\w+: (part_data_create_array|select_p_reconfigure):|Recovered (state|information) "
    r"|No memory enforcing|No parameter for mcs|mcs: MCSParameters|read_slurm_conf: backup_con"
    r"|Running as primary|Reinitializing job accounting|Saving all slurm state|SchedulerParameters="
    r"|CPU frequency setting not|No \w+ state file |error: NOTE: Trying backup "
    r"|error: Could not open \w+ state file .*: No such file)"
)
# A repair or a cold route waits no longer for an ailing slurmctld.
_ASKING_SECONDS = 1.0


class Slurm(ConfigurableScheduler):
    has_reservations = True
    own_programs = jobs.OWN_PROGRAMS
    log_noise = _LOG_NOISE
    cluster: SlurmCluster
    jobs: Removal
    _has_purged = False

    def __init__(self, context: SchedulerContext) -> None:
        cluster = SlurmCluster(context)
        super().__init__(cluster.site, cluster, Removal(cluster))

    @staticmethod
    def private(context: SchedulerContext) -> PrivateSetup:
        from pbsreset.schedulers.slurm.private import PrivateSlurm

        return PrivateSlurm(context)

    def make_configurator(self) -> SlurmConfigurator:
        from pbsreset.schedulers.slurm.configurator import SlurmConfigurator

        return SlurmConfigurator(self.cluster, self.jobs.restart)

    def tag_variables(self, tag: str, environment: Mapping[str, str]) -> dict[str, str]:
        return tag_variables(self.cluster.conf, tag, environment)

    def list_jobs(self) -> Sequence[Job]:
        return self.jobs.listing.for_people()

    def dormant_hosts(self) -> Sequence[str]:
        return self.cluster.dormant_hosts()

    def older_than(self, moment: float) -> Sequence[str]:
        # Finished jobs count only if this reset can make slurmctld forget them.
        with_finished = self.jobs.listing.older_than(moment, with_finished=True)
        if with_finished and self.jobs.restart.obstacle:
            return self.jobs.listing.older_than(moment, with_finished=False)
        return with_finished

    def stored_before(self, moment: float) -> Sequence[str]:
        return [f"job {job}" for job in ages.jobs_stored_before(self.cluster.here, moment)]

    def disarm(self) -> None:
        self.jobs.disarm(self.cluster.nodes())

    def _cancel_reboots_if_answered(self) -> None:
        with suppress(ResetFailed), self.context.deadline.limited(_ASKING_SECONDS):
            self.jobs.deferred.cancel_reboots(self.cluster.nodes())

    def canary(self) -> SlurmCanary:
        return SlurmCanary(self.cluster)

    def run_canary(self) -> None:
        super().run_canary()
        # Slurm cannot forget one job alone, so beside others the canary stays listed as finished.
        if self.context.request.waits or self.jobs.restart.obstacle:
            return
        if len(self.jobs.listing.jobs()) == 1:
            self.jobs.forget_history()

    def health(self) -> Sequence[Problem]:
        return super().health() or self.jobs.delays()

    def repair(self) -> Sequence[str]:
        # A reboot also waits for a dead slurmd.
        self._cancel_reboots_if_answered()
        return self.jobs.restart.start()

    def check_purge(self) -> None:
        # Ask a dead or frozen slurmctld later, once the route has brought it back.
        if not self.cluster.server_problem() and (obstacle := self.jobs.restart.obstacle):
            raise Refused(f"will not purge: {obstacle}")
        self.cluster.check_restart()

    def stop_for_purge(self) -> None:
        if obstacle := self.jobs.restart.obstacle:
            raise ResetFailed(f"will not purge: {obstacle}")
        self.jobs.clear_triggers()
        self.context.remember({STOPPED: {"slurmctld": "running"}})
        self.jobs.restart.stop(with_slurmds=True)

    def purge(self) -> None:
        self.jobs.drop_jobs()
        self._has_purged = True
        if self.cluster.has_database:
            self.context.warn("slurmdbd never hears of these jobs' end; see: sacctmgr show runaway")

    def start(self) -> None:
        super().start()
        if self._has_purged:
            self.jobs.delete_reservations()

    def check_rebuild(self, kept: Sequence[str]) -> None:
        super().check_rebuild(kept)
        if self.context.request.baseline is None:
            try:
                # Have Slurm parse the files, with a command that needs no slurmctld.
                self.cluster.commands.run("scontrol", "show", "hostnames", "any")
            except SchedulerError as error:
                raise Refused(
                    f"the daemons would not start again with these files: {error}"
                ) from None

    def stop(self) -> None:
        # The old home may come back, and would then have the reboot without the job.
        self._cancel_reboots_if_answered()
        self.jobs.restart.note_settings()
        super().stop()
        self.cluster.everywhere(scripts.kill, self.context.deadline.remaining())

    def rebuild(self) -> None:
        self.jobs.restart.abandon_settings()
        self.cluster.everywhere(state.clear)
        if self.cluster.has_database:
            self.context.warn(
                "slurmdbd's history and accounts remain, and job numbers start again, "
                "so sacct may show an old job under a new job's number"
            )

    def bring_back_old_home(self, token: str) -> None:
        super().bring_back_old_home(token)
        self.cluster.read_conf_again()
        self.jobs.restart.return_to_noted_settings()

    def restore_copy(self, file: Path, wanted: Configuration) -> None:
        # Write the files first, since they say which folders the daemons will use.
        known = self.cluster.conf.nodes()
        self.configurator.write_files(wanted)
        self.cluster.read_conf_again()
        if self.cluster.conf.nodes() != known:
            # The first stop has missed the slurmd of any node whose line, or include, was gone.
            self.cluster.stop()
        self.rebuild()
