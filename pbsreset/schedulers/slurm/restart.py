"""Has slurmctld forget its jobs. No command does that, so it is stopped and its state is cut."""

from __future__ import annotations

import signal
from contextlib import suppress
from functools import cached_property

from pbsreset.plugin import Configuration, Refused, ResetFailed
from pbsreset.schedulers.slurm import runtime
from pbsreset.schedulers.slurm.cluster import SlurmCluster
from pbsreset.schedulers.slurm.onhost import jobs, layout, state
from pbsreset.schedulers.slurm.onhost.layout import CONTROLLER

STOPPED = "daemons"
"""The section of the remembered settings that says that they may have to be started."""
_SETTINGS, _NEXT_JOB = "settings before the restart", "next job"
# A cold route waits no longer for an ailing slurmctld.
_ASKING_SECONDS = 1.0


class Restart:
    def __init__(self, cluster: SlurmCluster) -> None:
        self._cluster, self._context = cluster, cluster.context
        self.is_complete = False
        """Whether this run has started the daemons, and not stopped them since."""
        self._of_old_home: Configuration | None = None

    @cached_property
    def obstacle(self) -> str | None:
        """Why slurmctld must not be restarted by this reset."""
        site, request = self._cluster.site, self._context.request
        if request.spares_jobs or request.guest or not site.privileged:
            return "Slurm can only forget all jobs at once"
        if site.failover or not site.server_is_here:
            return "slurmctld does not run on this host alone"
        if runtime.controller(self._cluster).get("HASH_VAL") != "Match":
            return f"a restart would put changes in {self._cluster.conf.path} into force"
        if not state.can_forget_jobs(self._cluster.here):
            return "this Slurm saves its jobs in an unknown form"
        try:
            self._cluster.check_restart([CONTROLLER])
        except Refused as refusal:
            return str(refusal)
        return None

    def stop(self, with_slurmds: bool) -> None:
        cluster, context = self._cluster, self._context
        settings = runtime.controller(cluster)
        context.keep_fact(_NEXT_JOB, int(settings["NEXT_JOB_ID"]))
        context.keep_fact(
            _SETTINGS, context.fact(_SETTINGS, Configuration) or runtime.read(cluster, settings)
        )
        self.is_complete = False
        context.remember({STOPPED: {CONTROLLER: "running"}})
        if with_slurmds:
            # End them first: slurmctld waits for their answers as it stops, unless they are gone.
            self.stop_slurmds()
        # On SIGTERM it saves its state, which may otherwise be five seconds old.
        cluster.stop([CONTROLLER], {CONTROLLER: signal.SIGTERM})

    def stop_slurmds(self) -> None:
        self._cluster.stop_on(self._cluster.everywhere(layout.slurmds))
        self._cluster.everywhere(jobs.kill_scripts, self._context.deadline.remaining())

    def forget_jobs(self) -> None:
        state.forget_jobs(self._cluster.here, self._context.fact(_NEXT_JOB, int) or 0)

    def note_settings(self) -> None:
        """Before a cold route's first stop, in case it has to go back to the old home."""
        if self._of_old_home is None:
            self._of_old_home = {}
            with suppress(ResetFailed), self._context.deadline.limited(_ASKING_SECONDS):
                self._of_old_home = runtime.read(self._cluster)

    def return_to_noted_settings(self) -> None:
        self._context.keep_fact(_SETTINGS, self._of_old_home)

    def abandon_settings(self) -> None:
        """For a route that ends with other settings than it found."""
        self._context.keep_fact(_SETTINGS, None)

    def start(self) -> list[str]:
        """Start what is not running, and give back what a restart loses, such as node weights."""
        cluster = self._cluster
        done = cluster.revive()
        if earlier := self._context.fact(_SETTINGS, Configuration):
            for complaint in runtime.put_back(cluster, earlier, runtime.read(cluster)):
                self._context.warn(f"the restart of slurmctld lost a setting: {complaint}")
            self.abandon_settings()
        elif cluster.site.server_is_here:
            for name, node in runtime.nodes(cluster).items():
                if runtime.is_lost(node):
                    cluster.scontrol("update", f"nodename={name}", "State=RESUME")
                    done.append(f"resumed node {name}, which was down ({node['Reason']})")
        self.is_complete = True
        return done
