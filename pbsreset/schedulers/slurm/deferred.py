"""Calls off the reboots and power-downs that wait for a node's jobs to end."""

from __future__ import annotations

from collections.abc import Mapping

from pbsreset.plugin import ResetFailed
from pbsreset.schedulers.slurm import runtime
from pbsreset.schedulers.slurm.cluster import SlurmCluster
from pbsreset.schedulers.slurm.listing import Listing
from pbsreset.schedulers.slurm.onhost import state
from pbsreset.schedulers.slurm.onhost.conf import expand
from pbsreset.schedulers.slurm.restart import Restart

Nodes = Mapping[str, runtime.Values]

# The reason that `scontrol update State=POWER_DOWN_ASAP` gives the drain that it adds.
_DRAINED_FOR_POWER = "POWER_DOWN_ASAP"


class DeferredActions:
    def __init__(self, cluster: SlurmCluster, listing: Listing, restart: Restart) -> None:
        self._cluster, self._listing, self._restart = cluster, listing, restart
        self._context = cluster.context

    def cancel_reboots(self, nodes: Nodes) -> None:
        for name in self._flagged(nodes, "REBOOT_REQUESTED"):
            self._cluster.scontrol("cancel_reboot", name)
            self._context.warn(
                f"cancelled the pending reboot of node {name}, which this reset would set off"
            )

    def cancel_power_downs(self, nodes: Nodes) -> None:
        """No command does that, so slurmctld is restarted without its record of the nodes."""
        if obstacle := self.obstacle(nodes):
            raise ResetFailed(obstacle)
        if not (waiting := self._awaiting_power_down(nodes)):
            return
        for name in waiting:
            if nodes[name].get("Reason") == _DRAINED_FOR_POWER:
                self._cluster.scontrol("update", f"nodename={name}", "State=UNDRAIN")
        with self._restart.stopped(with_slurmds=False):
            state.forget(self._cluster.here, ["node_state"])
        self._context.warn(
            f"cancelled the pending power-down of {', '.join(waiting)}, "
            "which this reset would set off"
        )

    def obstacle(self, nodes: Nodes) -> str | None:
        """Why a power-down that the removal would set off cannot be cancelled."""
        if not (waiting := self._awaiting_power_down(nodes)):
            return None
        cause = self._restart.obstacle
        in_file = {node.name for node in self._cluster.conf.nodes()}
        for name, node in nodes.items():
            if name not in in_file or (runtime.is_powered_down(node) and name not in waiting):
                cause = cause or f"that would lose the state of node {name}"
        return cause and (
            f"node {waiting[0]} will be powered down once its jobs end; only a restart of "
            f"slurmctld cancels that, and {cause}; cancel those jobs yourself, or use "
            "--strategy wipe"
        )

    def _awaiting_power_down(self, nodes: Nodes) -> list[str]:
        # On a shared cluster the site asked for this action, so a test's jobs must not delay it.
        if self._context.request.guest:
            return []
        return [name for name in self._flagged(nodes, "POWER_DOWN") if runtime.is_busy(nodes[name])]

    def _flagged(self, nodes: Nodes, flag: str) -> list[str]:
        """In a narrowed scope, only the nodes that run one of its jobs."""
        found = [name for name, node in nodes.items() if flag in runtime.flags(node)]
        if not (found and self._context.request.spares_jobs):
            return found
        running = [job for job in self._listing.jobs() if not job.is_finished]
        used = {name for job in running for name in expand(job.nodes)}
        return [name for name in found if name in used]
