"""The nodes that only slurmctld can place: dynamic, cloud, future, or cut from slurm.conf.

A restart of slurmctld that drops node_state forgets them. Their slurmds are restarted with it, and
so register again.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import NamedTuple

from pbsreset.plugin import Configuration, ResetFailed, SchedulerContext, TimedOut
from pbsreset.schedulers.slurm import runtime
from pbsreset.schedulers.slurm.onhost import ages, edits, registration
from pbsreset.schedulers.slurm.onhost.conf import Node, expand
from pbsreset.toolkit.configuration import name_of, of_kind

CREATED = "CreatedNodes"
"""The controller's key for the nodes of `scontrol create node` that are not up."""
_NONE = "none"
_STOPPED_FACT = "stopped nodes that slurm.conf does not list"
_WITHOUT_SLURMD = {"FUTURE", "POWERED_DOWN", "POWERING_DOWN", "NOT_RESPONDING", "UNKNOWN"}
# A restarted slurmd registers at once. One that has not by then is left to the health check.
_REGISTER_SECONDS = 10.0
# For each key of `scontrol show node` that a slurmd must register with, its name in a node's line.
_SHAPE = {
    "CPUTot": "CPUs",
    "Sockets": "Sockets",
    "CoresPerSocket": "CoresPerSocket",
    "ThreadsPerCore": "ThreadsPerCore",
    "RealMemory": "RealMemory",
    "AvailableFeatures": "Feature",
    "Gres": "Gres",
    "Port": "Port",
}
# What a test may have set on a node that came up by itself.
_SET_BY_HAND = ("Reason", "Comment", "Extra")


class Awake(NamedTuple):
    node: Node
    options: list[str]
    """What its slurmd is started with if nothing is known of an earlier one."""
    is_unfixed: bool
    """Whether it is a cloud or dynamic node, whose slurmd a change to slurm.conf does not end."""


class UnlistedNodes:
    def __init__(self, cluster: runtime.Controller, context: SchedulerContext) -> None:
        self._cluster, self._context = cluster, context
        self._seen: dict[str, Awake] = {}
        self._found_on_hosts: dict[str, Awake] = {}
        self._perhaps_cut: dict[str, Awake] = {}
        """Nodes that only the log names, and that may have been cut from slurm.conf since. They are
        emptied, but count as dynamic only if a `slurmd -Z` is found for them."""
        self._dormant: list[Node] = []
        self.listed: dict[str, runtime.Values] = {}
        """The last answer of slurmctld, with all its nodes. Empty if it did not answer."""
        self.are_unknown = False
        """Whether there may be such nodes, and neither slurmctld nor its files tell of them."""

    @property
    def awake(self) -> dict[str, Awake]:
        """Those that have a slurmd, or had one until a reset stopped it."""
        return self._perhaps_cut | self._confirmed()

    def _confirmed(self) -> dict[str, Awake]:
        return self._found_on_hosts | self._seen | self._stopped()

    def slurmd_options(self, names: Collection[str]) -> dict[str, list[str] | None]:
        """The options of each of these nodes' slurmds. None for one that is not to be started."""
        confirmed = {name: one.options for name, one in self._confirmed().items()}
        options = dict.fromkeys(self._perhaps_cut) | confirmed
        return {name: options[name] for name in names if name in options}

    def _stopped(self) -> dict[str, Awake]:
        return self._context.fact(_STOPPED_FACT, dict[str, Awake]) or {}

    def take_in_listed(self) -> None:
        self.are_unknown, self._perhaps_cut = False, {}
        self._take_in(self.listed)

    def _take_in(self, listed: Mapping[str, runtime.Values]) -> None:
        conf, here = self._cluster.conf, self._context.hosts.here
        self._seen, self._dormant = {}, conf.nodes(on_demand=True)
        for name in sorted(listed.keys() - {node.name for node in conf.nodes()}):
            about, flags = listed[name], runtime.flags(listed[name])
            node = _node(name, about)
            silent = flags & _WITHOUT_SLURMD
            # A dynamic node of this host cannot have left, so its slurmd has died.
            has_died = _is_registered(about) and node.host == here and silent == {"NOT_RESPONDING"}
            if (runtime.is_busy(about) or has_died or not silent) and "POWERING_UP" not in flags:
                self._seen[name] = Awake(node, _options(about), _is_unfixed(about))
            else:
                self._dormant.append(node)

    def take_in_saved(self) -> None:
        """Read the nodes from slurmctld's saved state and its log, since it does not answer."""
        conf, seen = self._cluster.conf, self._seen
        self.listed, self._dormant = {}, conf.nodes(on_demand=True)
        if not (conf["MaxNodeCount"] or self._dormant):
            return
        on_demand, folder = {node.name: node for node in self._dormant}, conf["StateSaveLocation"]
        saved = registration.saved(folder)
        nodes = {n: one for n, one in (saved or {}).items() if n in on_demand or _is_unfixed(one)}
        # It saves the nodes seconds after it has started a job, and minutes after one has come up.
        saved_at = 0.0 if saved is None else os.path.getmtime(f"{folder}/node_state")
        log, unedited_since = conf["SlurmctldLogFile"], edits.in_force_since(conf)
        used = ages.nodes_used_since(log, saved_at)
        # A node that slurmctld used while it ran with the present slurm.conf was not cut from it.
        not_cut = ages.nodes_used_since(log, unedited_since) if unedited_since else set()
        self.are_unknown = saved is None and not used
        if not conf["MaxNodeCount"]:
            used &= on_demand.keys()
        for name in used - {node.name for node in conf.nodes()}:
            if name in nodes or name in on_demand or name in not_cut:
                _, host, address = on_demand.get(name, Node(name, name, name))
                kind = "CLOUD" if name in on_demand else "DYNAMIC_NORM"
                place = nodes.get(name, {"NodeHostName": host, "NodeAddr": address})
                nodes[name] = place | {"State": f"ALLOCATED+{kind}"}
            else:
                node = _node(name, (saved or {}).get(name, {}))
                self._perhaps_cut[name] = Awake(node, options=[], is_unfixed=False)
        self._take_in(nodes)
        self._seen |= seen

    def take_in_running(self, by_host: Mapping[str, list[str]]) -> None:
        """Add the nodes of the slurmds that were found, which slurmctld may have deleted."""
        self._found_on_hosts |= {
            name: Awake(Node(name, host, host), ["-Z"], True)
            for host, names in by_host.items()
            for name in names
        }

    def drop_those_cut_from_the_file(self) -> None:
        self._seen = {name: one for name, one in self._seen.items() if one.is_unfixed}

    def dormant(self) -> list[Node]:
        nodes = [node for node in self._dormant if node.name not in self.awake]
        return nodes + [Node(name, name, name) for name in self._hidden()]

    def _hidden(self) -> list[str]:
        """slurmctld hides a dynamic cloud node that is powered down, except in its partitions."""
        conf, names = self._cluster.conf, set[str]()
        if conf["MaxNodeCount"]:
            with suppress(ResetFailed):
                for partition in runtime.partitions(self._cluster).values():
                    names |= _names(partition.get("Nodes", ""))
        known = {node.name for node in [*conf.nodes(), *self._dormant]} | self.awake.keys()
        return sorted(names - known - self.listed.keys())

    def created(self) -> runtime.Values:
        """The controller's value for CREATED, where nodes can be created at all."""
        conf = self._cluster.conf
        if not conf["MaxNodeCount"]:
            return {}
        on_demand = {node.name for node in conf.nodes(on_demand=True)}
        made = [name for name, about in self.listed.items() if _is_created(about)]
        return {CREATED: ",".join(sorted({*made, *self._hidden()} - on_demand)) or _NONE}

    def need_node_state(self) -> bool:
        """Whether restarting the slurmds would not bring all of them back as they are."""
        if not self.listed:
            return False
        context, unfixed = self._context, [one for one in self.awake.values() if one.is_unfixed]
        return (
            bool(unfixed and context.request.spares_jobs)
            or any(one.node.host in context.hosts.uninspected for one in unfixed)
            or any("POWERING_UP" in runtime.flags(about) for about in self.listed.values())
            or self.created().get(CREATED, _NONE) != _NONE
        )

    def note_stopped(self, names: Collection[str]) -> None:
        """Journal them before their slurmds stop, since nothing else may know them afterwards."""
        stopped = {
            name: one for name, one in self.awake.items() if one.is_unfixed and name in names
        }
        if stopped.keys() - self._stopped().keys():
            rows = {
                name: [list(one.node), one.options, True]
                for name, one in (self._stopped() | stopped).items()
            }
            self._context.keep_fact(_STOPPED_FACT, rows)

    def missing(self, nodes: Mapping[str, runtime.Values]) -> list[str]:
        """Those whose slurmd a reset has restarted, and that slurmctld does not show as up."""
        return [
            name
            for name, one in self._stopped().items()
            if one.node.host not in self._context.hosts.uninspected
            and (name not in nodes or runtime.is_powered_down(nodes[name]))
        ]

    def await_registration(self) -> None:
        """Also give each cloud node the address that its ResumeProgram had given it."""
        if not (stopped := self._stopped()):
            return
        deadline, nodes = self._context.deadline, dict[str, runtime.Values]()
        with suppress(TimedOut), deadline.limited(_REGISTER_SECONDS):
            for _ in deadline.poll("the nodes to register"):
                if not self.missing(nodes := self._cluster.nodes()):
                    break
        for name in stopped.keys() & nodes.keys():
            _, host, address = stopped[name].node
            if "CLOUD" in runtime.flags(nodes[name]) and nodes[name].get("NodeAddr") != address:
                place = f"NodeAddr={address}", f"NodeHostName={host}"
                self._cluster.scontrol("update", f"nodename={name}", *place)

    def expected(self, wanted: Configuration, present: Configuration) -> Configuration:
        """The baseline, with the nodes that have come and gone by themselves since it was saved.

        A cloud node is powered up and down on demand, and a slurmd that has registered itself is
        not shown to be a test's.
        """
        wanted = {section: dict(values) for section, values in wanted.items()}
        controller, now = wanted.get(runtime.CONTROLLER, {}), present[runtime.CONTROLLER]
        created, saved = _names(now.get(CREATED, "")), _names(controller.get(CREATED, ""))
        saved |= created & set(map(name_of, of_kind(wanted, "node")))
        if CREATED in now and CREATED in controller:
            controller[CREATED] = ",".join(sorted(saved)) or _NONE
        elif CREATED in now:
            controller[CREATED], saved = now[CREATED], created
        elif not saved:
            controller.pop(CREATED, None)
        on_demand = saved & created | {node.name for node in self._cluster.conf.nodes(True)}
        newcomers = set()
        for name in on_demand | {one for one in self.listed if _is_registered(self.listed[one])}:
            section = f"node {name}"
            if section in present and section not in wanted:
                values = {k: one for k, one in present[section].items() if k not in _SET_BY_HAND}
                wanted[section] = values | {"State": runtime.UP}
                newcomers.add(name)
            elif section not in present and name in on_demand:
                wanted.pop(section, None)
        for section in of_kind(wanted, "partition") if newcomers else ():
            members = present.get(section, {}).get("Nodes", "")
            if _names(members) - newcomers == _names(wanted[section].get("Nodes", "")) - newcomers:
                wanted[section] |= {"Nodes": members} if members else {}
        return wanted

    def delete_added(self, wanted: Configuration, present: Configuration) -> None:
        """Delete the nodes that were created since the baseline, and that are not up."""
        was, now = (_names(one[runtime.CONTROLLER].get(CREATED, "")) for one in (wanted, present))
        for name in sorted(now - was) if CREATED in wanted[runtime.CONTROLLER] else ():
            if f"node {name}" not in present:
                self._cluster.scontrol("delete", f"nodename={name}")


def _node(name: str, about: Mapping[str, str]) -> Node:
    host = about.get("NodeHostName", name)
    return Node(name, host, about.get("NodeAddr", host))


def _names(hostlist: str) -> set[str]:
    return set(expand(hostlist)) - {_NONE, "(null)"}


def _is_unfixed(node: Mapping[str, str]) -> bool:
    return bool(re.search("CLOUD|DYNAMIC", node["State"]))


def _is_dynamic(node: Mapping[str, str]) -> bool:
    return bool(runtime.flags(node) & {"DYNAMIC", "DYNAMIC_NORM"})


def _is_created(node: Mapping[str, str]) -> bool:
    return _is_dynamic(node) and bool(runtime.flags(node) & {"FUTURE", "CLOUD"})


def _is_registered(node: Mapping[str, str]) -> bool:
    return _is_dynamic(node) and not _is_created(node)


def _options(node: Mapping[str, str]) -> list[str]:
    if "DYNAMIC_FUTURE" in runtime.flags(node):
        return ["-F"]
    # Slurm adds the sockets to which a GRES is bound, in brackets.
    values = {key: re.sub(r"\(.*?\)", "", node.get(shown, "")) for shown, key in _SHAPE.items()}
    line = " ".join(f"{key}={value}" for key, value in values.items() if value)
    return ["-Z", *(["--conf", line] if line else [])] if _is_dynamic(node) else []
