"""Reads OpenPBS's configuration, and brings it back."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

from pbsreset.plugin import Configuration, Portability, Refused
from pbsreset.schedulers.openpbs.cluster import PbsCluster
from pbsreset.schedulers.openpbs.configuration import reading, sections
from pbsreset.schedulers.openpbs.configuration.convergence import UNREAD, Convergence
from pbsreset.schedulers.openpbs.onhost import conf, config_files
from pbsreset.toolkit.configuration import file_sections, files_of, hosts_of, of_kind, stale_files
from pbsreset.toolkit.configurator import Configurator
from pbsreset.toolkit.machine import is_this_host
from pbsreset.toolkit.onhost import files


class PbsConfigurator(Configurator[PbsCluster]):
    differing = staticmethod(sections.differing)

    def objects(self) -> Configuration:
        return reading.objects(self.cluster.server)

    def converge(self, wanted: Configuration, present: Configuration) -> None:
        Convergence(self.cluster, wanted, present).run(self.trying_files(wanted, present))

    def go_back(self, wanted: Configuration, earlier: Configuration) -> None:
        """Restart only the daemons that were given new files: a new server loses node comments."""
        unread = self.context.fact(UNREAD, dict[str, list[str]]) or {}
        self.cluster.disconnect()
        self.cluster.stop_on({host: names for host, names in unread.items() if names})
        self.write_files(earlier)
        self.cluster.start_stopped()

    def files(self, hosts: Iterable[str], known: Configuration) -> Configuration:
        """With those in the folders of the known schedulers."""
        folders = list(reading.scheduler_folders(known).values())
        return file_sections(self.cluster.each(config_files.read, dict.fromkeys(hosts, (folders,))))

    def read(self, wanted: Configuration | None = None) -> Configuration:
        if not is_this_host(conf.load().server_host):
            raise Refused(f"baselines need the server's files; run this on {conf.load().server}")
        found = super().read(wanted)
        # Scan for further schedulers, which is slow, only if something points to one.
        known = (wanted or {}) | found
        if len(of_kind(known, "sched")) > 1 or any(" sched_priv_" in name for name in known):
            found |= reading.further_schedulers(self.cluster, hosts_of(found))
        return found

    def write_files(
        self, wanted: Configuration, present: Configuration | None = None
    ) -> dict[str, list[str]]:
        present = self.files(hosts_of(wanted), wanted)
        stale = {host: stale_files(wanted, present, host) for host in hosts_of(wanted)}
        # Always rewrite a usage file: the copy's last decay is so old that another is due.
        for host, records in stale.items():
            was = files_of(wanted, host)
            records |= {name: was[name] for name in filter(config_files.is_usage, was)}
        self.cluster.each(config_files.write, {host: (stale[host],) for host in stale})
        self.context.keep_fact(UNREAD, None)
        return {host: sorted(records) for host, records in stale.items()}

    def portability(self, present: Configuration) -> Portability:
        # Imported late, since only export and import need it.
        from pbsreset.schedulers.openpbs.configuration import installed

        return installed.portability(self.cluster, present)

    def objects_on_disk(self) -> Configuration:
        folder, found = reading.hooks_folder(), {}
        with suppress(OSError):
            found["custom resources"] = {"content": files.text(f"{folder.parent}/resourcedef")}
            for name in sorted({file.stem for file in folder.glob("*.[HP][KY]")}):
                attributes = {"content": files.text(f"{folder}/{name}.HK")}
                found[f"hook {name}"] = reading.hook_texts(folder, name) | attributes
        return found
