"""Reads Torque's configuration, and brings it back.

Most changes to nodes are undone through their file and a restart of the server. It cannot unset
their attributes, crashes when their GPUs are set to 0, and leaves a new one unusable for 15 s.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping

from pbsreset.plugin import Configuration, Portability, Refused, ResetFailed
from pbsreset.schedulers.pbs_family.server import leads_nowhere, node_states, with_a_destination
from pbsreset.schedulers.torque.cluster import TorqueCluster
from pbsreset.schedulers.torque.onhost.layout import NEEDED_FILES, is_setting
from pbsreset.toolkit.configuration import hosts_of, name_of, of_kind, stale_files
from pbsreset.toolkit.configurator import Configurator
from pbsreset.toolkit.onhost import files

_NOT_CONFIGURATION = {
    *("server_state", "total_jobs", "state_count", "resources_assigned", "pbs_version"),
    *("next_job_number", "net_counter", "mtime"),
}
_NODE_OPTIONS = ("np", "gpus", "mom_service_port", "mom_manager_port", "TTL", "acl", "requestid")
_NODE_KEYS = (*_NODE_OPTIONS, "properties", "note")
_SET_WHILE_RUNNING = {"np", "note", "state"}
# A running server ignores an unset of the first, and goes on acting on the others' old values.
_UNSET_BY_RESTART = {"scheduler_iteration", "server_name", "default_gpu_mode"}
# The server lists the members of these in an order of its own.
_SETS = ("acl_", "managers", "operators", "gres_modifiers", "hostlist")
# Which daemons read a file only as they start, by how its name begins. A restarted server takes
# its nodes for down until their next report, so the MoMs are restarted with it.
_READERS = {
    "mom_priv/config": ["pbs_mom"],
    "mom_priv/mom.layout": ["pbs_mom"],
    "sched_priv/": ["pbs_sched"],
    "server_priv/": ["pbs_server", "pbs_mom"],
    "pbs_environment": ["pbs_server", "pbs_mom", "pbs_sched"],
    "server_name": ["pbs_server", "pbs_mom", "pbs_sched", "trqauthd"],
}


class TorqueConfigurator(Configurator[TorqueCluster]):
    def objects(self) -> Configuration:
        site = self.cluster.site
        if not site.server_is_here:
            raise Refused(f"baselines need the server's files; run this on {site.server}")
        if re.search(r"(?m)^[^#\n]*num_node_boards", files.text(self._nodes_file)):
            raise Refused("baselines do not cover nodes that are split into NUMA boards")
        server = self.cluster.server
        found = {"server": _settings(server.attributes())}
        found |= {f"queue {name}": _settings(one) for name, one in server.status("queue").items()}
        # Ask the server for the nodes: it writes many changes to their file only as it ends.
        for name, node in server.status("node").items():
            values = {key: node[key] for key in _NODE_KEYS if node.get(key)}
            offline = {"state": "offline"} if "offline" in node_states(node) else {}
            found[f"node {name}"] = values | offline
        return found

    def portability(self, present: Configuration) -> Portability:
        from pbsreset.schedulers.torque.portability import portability  # A reset does not need it.

        return portability(self.cluster.here, self.context.hosts.here, present)

    def read(self, wanted: Configuration | None = None) -> Configuration:
        if wanted is not None and "server" not in wanted:
            raise Refused("this baseline has no [server] section; import its file again")
        return super().read(wanted)

    def files(self, hosts: Iterable[str], known: Configuration) -> Configuration:
        """Overlook a needed file, or a site's own, that a baseline lacks: neither is removed."""
        baseline_hosts = hosts_of(known)

        def stays(section: str) -> bool:
            _, host, name = section.split(" ", 2)
            return host in baseline_hosts and (name in NEEDED_FILES or not is_setting(name))

        found = super().files(hosts, known)
        return {name: one for name, one in found.items() if name in known or not stays(name)}

    def differing(
        self, section: str, wanted: Mapping[str, str], present: Mapping[str, str]
    ) -> list[str]:
        return [
            key
            for key in super().differing(section, wanted, present)
            if not key.startswith(_SETS)
            or set(wanted.get(key, "").split(",")) != set(present.get(key, "").split(","))
        ]

    def converge(self, wanted: Configuration, present: Configuration) -> None:
        stale = [name for host in hosts_of(wanted) for name in stale_files(wanted, present, host)]
        stale += ["server_priv/nodes"] if self._nodes_need_restart(wanted, present) else []
        stuck = _UNSET_BY_RESTART & (present["server"].keys() - wanted["server"].keys())
        stale += ["server_priv/serverdb"] if stuck else []
        starts = [start for start in _READERS if any(name.startswith(start) for name in stale)]
        if readers := sorted({daemon for start in starts for daemon in _READERS[start]}):
            # Stop the daemons before writing. If this run is killed, the next one starts dead
            # daemons, but could not tell that a running one has old settings.
            self.cluster.disconnect()
            self.cluster.stop(readers)
        self.write_files(wanted, present)
        if "pbs_server" in readers:
            self.write_nodes(wanted)
        if stuck:
            self._drop_from_database(stuck)
        if readers:
            with self.trying_files(wanted, present):
                self.cluster.revive()
            present = self.objects()
        self._converge_queues(wanted, present)
        self._converge_nodes(wanted, present)
        # Turn scheduling on last, so that the first cycle finds everything else as it was.
        self._assign("server", wanted["server"], present["server"], last="scheduling")

    @property
    def _nodes_file(self) -> str:
        return f"{self.cluster.programs.home}/server_priv/nodes"

    def _nodes_need_restart(self, wanted: Configuration, present: Configuration) -> bool:
        return any(
            set(self.differing(node, wanted.get(node, {}), present.get(node, {})))
            - _SET_WHILE_RUNNING
            for node in of_kind(wanted | present, "node")
        )

    def write_nodes(self, wanted: Configuration) -> None:
        """The server must be stopped."""
        nodes = {name_of(section): wanted[section] for section in of_kind(wanted, "node")}
        text = "".join(_node_line(name, values) for name, values in nodes.items())
        files.write(self._nodes_file, os.fsencode(text), 0o644)
        self.cluster.replace_nodes(list(nodes))

    def _drop_from_database(self, attributes: Iterable[str]) -> None:
        """The server must be stopped. It saves each change at once, as XML."""
        path = f"{self.cluster.programs.home}/server_priv/serverdb"
        text = re.sub(rf"<({'|'.join(attributes)})>[^<]*</\1>\n?", "", files.text(path))
        files.write(path, os.fsencode(text), 0o600)

    def _converge_queues(self, wanted: Configuration, present: Configuration) -> None:
        server, kept = self.cluster.server, {}
        for section in of_kind(present, "queue"):
            kind = present[section].get("queue_type")
            if section in wanted and wanted[section].get("queue_type") == kind:
                kept[section] = present[section]
            else:
                server.manage("delete", "queue", name_of(section))
        for section in of_kind(wanted, "queue"):
            if section not in kept:
                kept[section] = {k: v for k, v in wanted[section].items() if k == "queue_type"}
                server.create("queue", name_of(section), kept[section])
            # Set `enabled` last: a routing queue needs its destinations first.
            was, now = wanted[section], kept[section]
            if was.get("enabled") != now.get("enabled") and leads_nowhere(was):
                lent = with_a_destination(section, was)
                self._assign(section, lent, now, last="enabled")
                now = lent
            self._assign(section, was, now, last="enabled")

    def _converge_nodes(self, wanted: Configuration, present: Configuration) -> None:
        for section in set(of_kind(wanted, "node")) & present.keys():
            was = wanted[section]
            changes = {
                "state": ("state", "+=" if "state" in was else "-=", "offline"),
                "np": ("np", "=", was.get("np", "1")),
                "note": ("note", "=", was.get("note", "")),
            }
            for key in changes.keys() & self.differing(section, was, present[section]):
                self.cluster.server.manage("set", "node", name_of(section), [changes[key]])

    def _assign(
        self, section: str, was: Mapping[str, str], now: Mapping[str, str], last: str
    ) -> None:
        # Unset first, since a limit that is in the way could make the server refuse a value.
        keys = sorted(self.differing(section, was, now), key=lambda key: (key == last, key in was))
        self.cluster.server.assign(section, {key: was.get(key) for key in keys})


def _settings(shown: Mapping[str, str]) -> dict[str, str]:
    return {
        key: value
        for key, value in shown.items()
        if value and key.partition(".")[0] not in _NOT_CONFIGURATION
    }


def _node_line(name: str, values: Mapping[str, str]) -> str:
    words = [name, *(f"{key}={values[key]}" for key in _NODE_OPTIONS if key in values)]
    words += filter(None, values.get("properties", "").split(","))
    if any(word.split() != [word] for word in words):
        raise ResetFailed(f"node {name} has a value with a blank, which its file cannot hold")
    return " ".join(words) + "\n"
