"""Slurm's baselines: its configuration files, and what scontrol has changed."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from functools import partial

from pbsreset.plugin import Configuration, Mistake, Portability, Refused, ResetFailed
from pbsreset.schedulers.slurm import confinement, locations, runtime
from pbsreset.schedulers.slurm.cluster import SlurmCluster
from pbsreset.schedulers.slurm.onhost import edits, state
from pbsreset.schedulers.slurm.onhost.conf import COMPANIONS, INCLUDE, lines_in
from pbsreset.schedulers.slurm.restart import Restart
from pbsreset.toolkit.configuration import hosts_of, of_kind
from pbsreset.toolkit.configurator import Configurator


class SlurmConfigurator(Configurator[SlurmCluster]):
    def __init__(self, cluster: SlurmCluster, restart: Restart) -> None:
        super().__init__(cluster)
        self._restart, self._restarts = restart, False

    def objects(self) -> Configuration:
        found = runtime.read(self.cluster)
        # Count a file that was edited, even back to what it was, if a restart can settle that.
        # It would otherwise keep every later reset from forgetting finished jobs.
        if edits.unread(self.cluster.here) and self._can_restart():
            found[runtime.CONTROLLER][runtime.FILES] = runtime.CHANGED
        return found

    def differing(
        self, section: str, wanted: Mapping[str, str], present: Mapping[str, str]
    ) -> list[str]:
        # Files that are in force are never worse than saved ones that were not yet.
        settled = [runtime.FILES] if present.get(runtime.FILES) == runtime.IN_FORCE else []
        # Nor is a node that has been powered up since.
        settled += [] if runtime.POWER in present else [runtime.POWER]
        return [key for key in super().differing(section, wanted, present) if key not in settled]

    def portability(self, present: Configuration) -> Portability:
        local = "(?i)" + "|".join([locations.LOCAL_LINE, *map(re.escape, confinement.OWN_LINES)])
        return Portability(
            local_lines={r"(?!.*\.(lua|yaml)$).*": local},
            kinds=(runtime.CONTROLLER, "node", "partition"),
            check=partial(self._check, present),
            logical_lines=locations.LOGICAL_LINE.findall,
            main_file=os.path.basename(self.cluster.conf.path),
            is_only_included=lambda section: not _is_read_unasked(section),
        )

    def _check(self, present: Configuration, wanted: Configuration) -> Configuration:
        conf = self.cluster.conf
        main = f"file {self.context.hosts.here} {os.path.basename(conf.path)}"
        for line in map(str.strip, lines_in(wanted[main]["content"])):
            if line and "=" not in line and not INCLUDE.match(line):
                raise Mistake("is not KEY=VALUE", main, "content", line)
        # Only a private Slurm has a munged of its own.
        if self.cluster.here.has_munged:
            wanted = confinement.with_own_private_data(confinement.check(conf, wanted), main)
        for kind in (runtime.CONTROLLER, "node"):
            if not of_kind(wanted, kind):
                raise Mistake(f"there is no {kind} section; start from an export", kind)
        return locations.kept(conf, present, wanted)

    def write_files(
        self, wanted: Configuration, present: Configuration | None = None
    ) -> dict[str, list[str]]:
        """A file that is only read because a newer line includes it is somebody's, and stays."""
        elsewhere = locations.controller_elsewhere(wanted, self.context.hosts.here)
        if elsewhere and self.cluster.site.server_is_here:
            raise ResetFailed(
                f"this baseline would point Slurm's commands at the controller on {elsewhere}; "
                "save or import it again"
            )
        present = self.files(hosts_of(wanted), wanted) if present is None else present
        ours = {
            section: record
            for section, record in present.items()
            if section in wanted or _is_read_unasked(section)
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
        # Restart if possible: reconfiguring cannot change plugins, and a new node kills slurmctld.
        self._restarts = self._can_restart()
        with self.trying_files(wanted, present):
            if self._restarts:
                self._restart_with(wanted, present)
            else:
                self.write_files(wanted, present)
                cluster.read_conf_again()
                cluster.scontrol("reconfigure")
                cluster.await_server()
                if self._restart.only_edits_hinder:
                    self.context.warn("finished jobs stay listed until the next reset")

    def _restart_with(self, wanted: Configuration, present: Configuration) -> None:
        with self._restart.stopped(with_slurmds=True):
            self._restart.abandon_settings()
            self.write_files(wanted, present)
            self.cluster.read_conf_again()
            if not self.context.request.spares_jobs:
                self._restart.forget_jobs()
            state.forget(self.cluster.here, state.SETTINGS)

    def go_back(self, wanted: Configuration, earlier: Configuration) -> None:
        if self._restarts:
            self.cluster.stop()
        super().write_files(earlier, wanted)
        self.cluster.read_conf_again()
        self._restart.start()
        runtime.put_back(self.cluster, earlier, self.objects())

    def _can_restart(self) -> bool:
        site = self.cluster.site
        if site.failover or not (site.server_is_here and site.privileged):
            return False
        try:
            self.cluster.check_restart()
        except Refused:
            return False
        return True


def _is_read_unasked(section: str) -> bool:
    name = section.split(" ", 2)[-1]
    return name in COMPANIONS or name.startswith("plugstack.conf.d/")
