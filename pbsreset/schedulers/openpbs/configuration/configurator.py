"""Reads an installation's configuration, and brings it back."""

from __future__ import annotations

from contextlib import suppress

from pbsreset.plugin import Configuration, Refused, ResetFailed
from pbsreset.schedulers.openpbs.cluster import PbsCluster
from pbsreset.schedulers.openpbs.configuration import reading, sections
from pbsreset.schedulers.openpbs.configuration.convergence import UNREAD, Convergence
from pbsreset.schedulers.openpbs.onhost import conf, config_files
from pbsreset.toolkit.configuration import (
    differences,
    dump,
    files_of,
    hosts_of,
    of_kind,
    on_hosts,
)
from pbsreset.toolkit.machine import is_this_host
from pbsreset.toolkit.onhost import files

_DESCRIBE_SECONDS = 2.0


class Configurator:
    def __init__(self, cluster: PbsCluster) -> None:
        self._cluster, self._context, self._server = cluster, cluster.context, cluster.server

    def drift(self, wanted: Configuration) -> list[str]:
        present = self.read(wanted)
        return differences(
            on_hosts(wanted, self._context.hosts.reachable()), present, sections.differing
        )

    def converge(self, wanted: Configuration) -> None:
        present = self.read(wanted)
        Convergence(self._cluster, on_hosts(wanted, self._context.hosts.reachable()), present).run()

    def write_files(self, wanted: Configuration) -> None:
        hosts = hosts_of(wanted)
        present, writes = reading.files(self._cluster, hosts, wanted), {}
        for host in hosts:
            was, now = files_of(wanted, host), files_of(present, host)
            # Always rewrite a usage file: the copy's last decay is so old that another is due.
            stale = {name for name in was | now if was.get(name) != now.get(name)}
            stale.update(filter(config_files.is_usage, was | now))
            writes[host] = ({name: was.get(name) for name in stale},)
        self._cluster.each(config_files.write, writes)
        self._context.keep_fact(UNREAD, None)

    def describe(self) -> str:
        found: Configuration = {}
        gaps = []
        try:
            with self._context.deadline.limited(_DESCRIBE_SECONDS):
                found = reading.objects(self._server)
        except (ResetFailed, OSError) as error:
            gaps.append(f"# Incomplete: only files could be read ({error}).\n\n")
            with suppress(OSError):
                found = _left_by_the_server()
        try:
            found |= reading.files(self._cluster, self._context.hosts.reachable(), found)
        except OSError as error:
            gaps.append(f"# Incomplete: the hosts' files could not be read ({error}).\n\n")
        return "".join(gaps) + dump(found)

    def read(self, wanted: Configuration | None = None) -> Configuration:
        """Given `wanted`, only the hosts and the schedulers' folders that it names are read."""
        settings = conf.load()
        if not is_this_host(settings.server_host):
            raise Refused(f"baselines need the server's files; run this on {settings.server}")
        found = reading.objects(self._server)
        hosts = self._context.hosts.reachable() if wanted is None else hosts_of(wanted)
        found |= reading.files(self._cluster, hosts, wanted or found)
        # Scan for further schedulers, which is slow, only if something points to one.
        known = (wanted or {}) | found
        if len(of_kind(known, "sched")) > 1 or any(" sched_priv_" in name for name in known):
            found |= reading.further_schedulers(self._cluster, hosts)
        return found


def _left_by_the_server() -> Configuration:
    folder, found = reading.hooks_folder(), {}
    found["custom resources"] = {"content": files.text(f"{folder.parent}/resourcedef")}
    for name in sorted({file.stem for file in folder.glob("*.[HP][KY]")}):
        attributes = {"content": files.text(f"{folder}/{name}.HK")}
        found[f"hook {name}"] = reading.hook_texts(folder, name) | attributes
    return found
