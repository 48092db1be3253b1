"""Torque's baselines: reads the configuration, restores it, and checks an imported one."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import product

from pbsreset.plugin import Configuration, Mistake, Portability, Refused, ResetFailed, hint
from pbsreset.schedulers.pbs_family.private import Access
from pbsreset.schedulers.pbs_family.server import leads_nowhere, node_states, with_a_destination
from pbsreset.schedulers.pbs_family.spelling import Speller
from pbsreset.schedulers.torque.daemons import TorqueCluster
from pbsreset.schedulers.torque.onhost.layout import (
    MOM_CONFIG,
    NEEDED_FILES,
    TorqueLayout,
    is_configuration,
    is_setting,
    scheduler_files,
)
from pbsreset.schedulers.torque.vocabulary import ATTRIBUTES, OF_QUEUE_TYPE, RESOURCES
from pbsreset.toolkit import machine
from pbsreset.toolkit.configuration import (
    hosts_of,
    in_order_of,
    kind_of,
    name_of,
    of_kind,
    out_of_order,
    stale_files,
)
from pbsreset.toolkit.configurator import Configurator
from pbsreset.toolkit.onhost import file_records, files

# What a new server has by itself, and scheduling, without which no job would run.
_SERVER = {
    **dict.fromkeys(["scheduling", "poll_jobs", "down_on_error", "mom_job_sync"], "True"),
    **dict.fromkeys(["moab_array_compatible", "note_append_on_error"], "True"),
    **dict.fromkeys(["tcp_timeout", "job_stat_rate", "keep_completed"], "300"),
    **dict.fromkeys(["timeout_for_job_delete", "timeout_for_job_requeue"], "120"),
} | {"log_events": "2047", "mail_from": "adm", "node_check_rate": "150", "nppcu": "1"}
_PORTS = {"mom_service_port": "15002", "mom_manager_port": "15003"}
_ALWAYS_SET = {"server": ["node_check_rate"], "node": ["np", *_PORTS], "file": ["mode", "owner"]}
# The server shows nothing for these.
_UNSHOWN = [("gpus", "0"), ("state", "free")]
# A host keeps its server's address, which a private Torque changes.
_LOCAL_LINES = {
    "server_name": "",
    "pbs_environment": "PBS_DEFAULT=",
    MOM_CONFIG: r"(?i)\s*\$(pbsserver|clienthost|mom_host|alias_server_name)",
    r"torque\.cfg": r"(?i)\s*(SERVERHOST|QSUBHOST|TRQ_IFNAME|HOST_NAME_SUFFIX)\b",
}
_LOCAL_ATTRIBUTES = ("server_name", "lock_file")
_USUAL_FILES = [*NEEDED_FILES, "torque.cfg", MOM_CONFIG, "mom_priv/prologue", "mom_priv/epilogue"]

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


def portability(layout: TorqueLayout, here: str, present: Configuration) -> Portability:
    node = {"np": "1"} | _PORTS | layout.mom_ports()
    access = Access.of(layout.home)
    with_access = access.enforced if access else dict
    installed = {"server": with_access(_SERVER)}

    def check(typed: Configuration) -> Configuration:
        wanted = in_order_of(_checked(typed, present), present, "node")
        return wanted | {"server": with_access(wanted["server"])}

    for section in of_kind(present, "node"):
        installed[section] = node | {k: v for k, v in present[section].items() if k in _PORTS}
    blank = {"mode": "0644", "owner": f"{os.geteuid()}:{os.getegid()}"}
    for name, text in {"server_name": "", **scheduler_files(layout)}.items():
        installed[f"file {here} {name}"] = blank | {"content": text}
    return Portability(
        installed,
        lambda section: node if kind_of(section) == "node" else {},
        _LOCAL_LINES,
        kinds=tuple(ATTRIBUTES),
        check=check,
    )


def _checked(typed: Configuration, present: Configuration) -> Configuration:
    if "server" not in typed:
        raise Mistake("[server] cannot be removed", "server")
    wanted = typed | _needed_files(typed, present)
    for section in typed:
        if section not in present:
            _check_name(section)
        for key in _ALWAYS_SET.get(kind_of(section), []):
            if key not in typed[section]:
                raise Mistake(f"{key} always has a value; set it instead", section, key)
        if kind_of(section) in ATTRIBUTES:
            wanted[section] = dict(_spelled(section, typed[section], present.get(section, {})))
    wanted["server"] = {
        **{key: value for key, value in wanted["server"].items() if key not in _LOCAL_ATTRIBUTES},
        **{key: value for key, value in present["server"].items() if key in _LOCAL_ATTRIBUTES},
    }
    for section in of_kind(wanted, "queue"):
        _check_queue(section, wanted[section])
    queues = list(map(name_of, of_kind(wanted, "queue")))
    if (queue := wanted["server"].get("default_queue")) and queue not in queues:
        meant = hint(queue, queues) or f"; add [queue {queue:.60}]"
        raise Mistake(f"there is no queue {queue:.60}{meant}", "server", "default_queue")
    return wanted


def _needed_files(typed: Configuration, present: Configuration) -> Configuration:
    """The present text of each needed file for which the import has only host-local lines."""
    found = {}
    for host, name in product(hosts_of(typed), NEEDED_FILES):
        section = f"file {host} {name}"
        lines = typed.get(section, {}).get("content", "").splitlines()
        if section in present and all(re.match(_LOCAL_LINES[name], line) for line in lines):
            record = typed.get(section, present[section])
            found[section] = record | {"content": present[section]["content"]}
    return found


def _check_name(section: str) -> None:
    kind, name = kind_of(section), name_of(section)
    if kind == "server":
        raise Mistake("write [server], with no name", section)
    if kind == "queue" and not re.fullmatch(r"[A-Za-z][\w.-]{0,14}", name, re.ASCII):
        raise Mistake(f"a queue needs a name of up to 15 characters, not {name!r:.60}", section)
    if kind == "node" and not (re.fullmatch(r"\w[\w.-]*", name) and machine.addresses(name)):
        raise Mistake(f"{name!r:.60} is no host with an address; write {{{{host}}}}", section)
    if kind == "file" and not is_configuration(path := section.split(" ", 2)[2]):
        raise Mistake(f"a baseline does not record {path:.80}{hint(path, _USUAL_FILES)}", section)


def _spelled(
    section: str, values: dict[str, str], shown: dict[str, str]
) -> Iterator[tuple[str, str]]:
    for typed, value in values.items():
        # Trust what the server itself shows: another release may have other attributes.
        if shown.get(typed) == value:
            yield typed, value
            continue
        try:
            key, speller = _attribute(kind_of(section), typed)
        except ValueError as error:
            raise Mistake(str(error), section, typed) from None
        try:
            value = speller(value)
        except ValueError as error:
            raise Mistake(f"{key} cannot be {value!r:.60}; {error}", section, typed) from None
        if not value or "\0" in value:
            raise Mistake(f"{key} needs a value; or write: unset {key}", section, typed)
        if (key, value) not in _UNSHOWN:
            yield key, value


def _attribute(kind: str, typed: str) -> tuple[str, Speller]:
    name, dot, part = typed.partition(".")
    name = _known(name, ATTRIBUTES[kind], f"a baseline's {kind} has no attribute")
    has_parts = name.startswith(("resources_", "req_information_"))
    if has_parts != bool(dot):
        raise ValueError(f"write {name}{'.RESOURCE' if has_parts else ''} = VALUE")
    if not name.startswith("resources_"):
        return name + dot + part, ATTRIBUTES[kind][name]
    resource = _known(part, RESOURCES, "Torque has no resource")
    return f"{name}.{resource}", RESOURCES[resource]


def _known(word: str, known: Iterable[str], complaint: str) -> str:
    for one in known:
        if one.lower() == word.lower():
            return one
    raise ValueError(f"{complaint} {word:.60}{hint(word, known)}")


def _check_queue(section: str, values: dict[str, str]) -> None:
    kind, is_enabled = values.get("queue_type"), values.get("enabled") == "True"
    if is_enabled and not kind:
        raise Mistake("an enabled queue needs queue_type = Execution, or Route", section)
    for other, attributes in OF_QUEUE_TYPE.items():
        for key in values:
            if kind not in (None, other) and key.partition(".")[0] in attributes:
                raise Mistake(f"{key} needs queue_type = {other}", section, key)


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
        # Ask the server for the nodes: a change such as a new np does not reach their file.
        for name, node in server.status("node").items():
            values = {key: node[key] for key in _NODE_KEYS if node.get(key)}
            offline = {"state": "offline"} if "offline" in node_states(node) else {}
            found[f"node {name}"] = values | offline
        return found

    def portability(self, present: Configuration) -> Portability:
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

    def ordered_kinds(self, wanted: Configuration) -> Collection[str]:
        """A job gets the first node that fits. The queues' order changes at any restart."""
        return ("node",)

    def unread_files(
        self, names: Mapping[str, list[str]], moment: float
    ) -> Mapping[str, list[str]]:
        asked = {
            host: ({name: _readers_of([name]) for name in names[host] if is_setting(name)}, moment)
            for host in names
        }
        return self.cluster.each(file_records.newer_than_readers, asked)

    def converge(self, wanted: Configuration, present: Configuration) -> None:
        stale = [name for host in hosts_of(wanted) for name in stale_files(wanted, present, host)]
        stale += ["server_priv/nodes"] if self._nodes_need_restart(wanted, present) else []
        stuck = _UNSET_BY_RESTART & (present["server"].keys() - wanted["server"].keys())
        stale += ["server_priv/serverdb"] if stuck else []
        if readers := _readers_of(stale):
            if "pbs_server" in readers:
                self.save_nodes(present)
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
        return bool(out_of_order(wanted, present, "node")) or any(
            set(self.differing(node, wanted.get(node, {}), present.get(node, {})))
            - _SET_WHILE_RUNNING
            for node in of_kind(wanted | present, "node")
        )

    def save_nodes(self, present: Configuration) -> None:
        """Write the running server's nodes to their file, so that they outlive it.

        The server itself does not when np changes, not even as it shuts down.
        """
        # Neither a full disk nor a value that the file cannot hold may stop the cure for it.
        with suppress(OSError, ResetFailed):
            if of_kind(present, "node"):
                self._write_nodes_file(present)

    def write_nodes(self, wanted: Configuration) -> None:
        """The server must be stopped."""
        self._write_nodes_file(wanted)
        self.cluster.replace_nodes(list(map(name_of, of_kind(wanted, "node"))))

    def _write_nodes_file(self, nodes: Configuration) -> None:
        text = "".join(_node_line(name_of(one), nodes[one]) for one in of_kind(nodes, "node"))
        files.write(self._nodes_file, os.fsencode(text), 0o644)

    def _drop_from_database(self, attributes: Iterable[str]) -> None:
        """Remove attributes from serverdb, the XML file in which the server saves each change.

        The server must be stopped.
        """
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


def _readers_of(names: list[str]) -> list[str]:
    starts = [start for start in _READERS if any(name.startswith(start) for name in names)]
    return sorted({daemon for start in starts for daemon in _READERS[start]})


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
