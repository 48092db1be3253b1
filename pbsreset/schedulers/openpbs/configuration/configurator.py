"""Reads an installation's configuration, and brings it back."""

import signal
from contextlib import suppress

from pbsreset.errors import ResetFailed
from pbsreset.plugin import Configuration, Session
from pbsreset.schedulers.openpbs.cluster import Cluster
from pbsreset.schedulers.openpbs.onhost import config_files, daemons
from pbsreset.schedulers.openpbs.server import Server

_KINDS = ("resource", "server", "queue", "node", "sched", "hook", "pbshook")
_CHANGING = {
    *("server_state", "server_host", "total_jobs", "state_count", "license_count", "pbs_version"),
    *("resources_assigned", "hasnodes", "ntype", "pcpus", "jobs", "resv", "license", "state"),
    *("last_state_change_time", "last_used_time", "resend_term_delay", "power_provisioning"),
}


class Configurator:
    def __init__(self, session: Session, server: Server, cluster: Cluster) -> None:
        self._session = session
        self._server = server

    def read(self) -> Configuration:
        found = self._files()
        for kind in _KINDS:
            for name, values in self._server.status(kind).items():
                found["server" if kind == "server" else f"{kind} {name}"] = {
                    key: values[key] for key in values if key.partition(".")[0] not in _CHANGING
                }
        return found

    def _files(self) -> Configuration:
        found = self._session.hosts.everywhere(config_files.read, ["sched_priv"])
        return {f"file {host} {name}": found[host][name] for host in found for name in found[host]}

    def drift(self, wanted: Configuration) -> list[str]:
        present = self.read()
        return [
            f"{name} differs" for name in wanted | present if wanted.get(name) != present.get(name)
        ]

    def converge(self, wanted: Configuration) -> None:
        if self._write(wanted):
            self._session.hosts.everywhere(daemons.send, ["pbs_mom", "pbs_sched"], signal.SIGHUP)
        present = self.read()
        for section in sorted(wanted, key=lambda section: section.startswith("sched ")):
            kind, _, name = section.partition(" ")
            if kind in _KINDS:
                if section not in present:
                    self._server.manage("create", kind, name)
                old, new = present.get(section, {}), wanted[section]
                changes = {key: new.get(key) for key in new | old if new.get(key) != old.get(key)}
                self._server.assign(section, changes)
        for section in reversed([section for section in present if section not in wanted]):
            kind, _, name = section.partition(" ")
            if kind in _KINDS:
                self._server.manage("delete", kind, name)

    def write_files(self, wanted: Configuration) -> None:
        self._write(wanted)

    def _write(self, wanted: Configuration) -> bool:
        present = self._files()
        changed = [
            s for s in wanted | present if s[:5] == "file " and wanted.get(s) != present.get(s)
        ]
        for section in changed:
            _, host, name = section.split(" ", 2)
            self._session.hosts.each(config_files.write, {host: [{name: wanted.get(section)}]})
        return bool(changed)

    def describe(self) -> str:
        found = self._files()
        with suppress(ResetFailed), self._session.deadline.limited(2):
            found = self.read()
        return "".join(f"{section}: {values}\n" for section, values in found.items())
