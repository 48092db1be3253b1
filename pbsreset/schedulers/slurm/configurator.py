"""Slurm's baselines: its configuration files, and what scontrol has changed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from pbsreset.plugin import Configuration, Portability, Refused
from pbsreset.schedulers.slurm import confinement, runtime
from pbsreset.schedulers.slurm.cluster import SlurmCluster
from pbsreset.schedulers.slurm.onhost import state
from pbsreset.schedulers.slurm.onhost.conf import COMPANIONS
from pbsreset.schedulers.slurm.restart import Restart
from pbsreset.toolkit.configuration import hosts_of
from pbsreset.toolkit.configurator import Configurator


class SlurmConfigurator(Configurator[SlurmCluster]):
    def __init__(self, cluster: SlurmCluster, restart: Restart) -> None:
        super().__init__(cluster)
        self._restart = restart

    def objects(self) -> Configuration:
        return runtime.read(self.cluster)

    def differing(
        self, section: str, wanted: Mapping[str, str], present: Mapping[str, str]
    ) -> list[str]:
        # Files that are in force are never worse than saved ones that were not yet.
        settled = runtime.FILES if present.get(runtime.FILES) == runtime.IN_FORCE else None
        return [key for key in super().differing(section, wanted, present) if key != settled]

    def portability(self, present: Configuration) -> Portability:
        kinds = (runtime.CONTROLLER, "node", "partition")
        local_lines = {r".*\.conf": rf"(?i)\s*({confinement.LOCAL_KEYS})\s*="}
        anywhere = Portability(local_lines=local_lines, kinds=kinds)
        # Only a private Slurm has a munged of its own.
        if not self.cluster.here.has_munged:
            return anywhere
        return replace(anywhere, check=partial(confinement.check, self.cluster.conf))

    def write_files(
        self, wanted: Configuration, present: Configuration | None = None
    ) -> dict[str, list[str]]:
        """A file that is only read because a newer line includes it is somebody's, and stays."""
        present = self.files(hosts_of(wanted), wanted) if present is None else present
        ours = {
            section: record
            for section, record in present.items()
            if section in wanted or _is_read_unasked(section.split(" ", 2)[-1])
        }
        return super().write_files(wanted, ours)

    def converge(self, wanted: Configuration, present: Configuration) -> None:
        is_current = present[runtime.CONTROLLER][runtime.FILES] == runtime.IN_FORCE
        if is_current and not self._has_stale_files(wanted, present):
            runtime.put_back(self.cluster, wanted, present)
            if not self._has_stale_objects(wanted):
                return
        # Start again from the files, which is also the only way to unset some values.
        self._reload(wanted, present)
        for complaint in runtime.put_back(self.cluster, wanted, self.objects()):
            self.context.warn(complaint)

    def _has_stale_files(self, wanted: Configuration, present: Configuration) -> bool:
        names = [name for name in {**wanted, **present} if name.startswith("file ")]
        return any(wanted.get(name) != present.get(name) for name in names)

    def _has_stale_objects(self, wanted: Configuration) -> bool:
        present = self.objects()
        names = [name for name in {**wanted, **present} if not name.startswith("file ")]
        return any(self.differing(n, wanted.get(n, {}), present.get(n, {})) for n in names)

    def _reload(self, wanted: Configuration, present: Configuration) -> None:
        cluster = self.cluster
        if not cluster.site.server_is_here or cluster.site.failover or self._is_unstoppable():
            self.write_files(wanted, present)
            cluster.scontrol("reconfigure")
            cluster.await_server()
            return
        # Restart the daemons: reconfiguring cannot change plugins, and a new node kills slurmctld.
        with self._restart.stopped(with_slurmds=True):
            self._restart.abandon_settings()
            self.write_files(wanted, present)
            cluster.read_conf_again()
            if not self.context.request.spares_jobs:
                self._restart.forget_jobs()
            state.forget(cluster.here, state.SETTINGS)

    def _is_unstoppable(self) -> bool:
        try:
            self.cluster.check_restart()
        except Refused:
            return True
        return False


def _is_read_unasked(name: str) -> bool:
    return name in COMPANIONS or name.startswith("plugstack.conf.d/")
