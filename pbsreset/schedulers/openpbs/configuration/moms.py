"""Waits for what the server and the MoMs tell each other in their own time."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping

from pbsreset.plugin import Configuration
from pbsreset.schedulers.openpbs.cluster import PbsCluster
from pbsreset.schedulers.openpbs.configuration import sections
from pbsreset.schedulers.openpbs.configuration.reloading import MOM
from pbsreset.schedulers.openpbs.configuration.sections import ARCH, Pair
from pbsreset.schedulers.openpbs.onhost import config_files
from pbsreset.schedulers.pbs_family.server import node_states
from pbsreset.toolkit.machine import is_this_host
from pbsreset.toolkit.onhost import daemon_control

_SILENT = {"down", "state-unknown", "initializing"}
# Restart a MoM that is this late. One that has lost its server calls ever more rarely, while a
# new one calls within two seconds, and is then sent whatever it has missed.
_RESTART_AFTER_SECONDS = 5.0
_LONGEST_WAIT_SECONDS = 30.0


class Moms:
    def __init__(self, cluster: PbsCluster, wanted: Configuration) -> None:
        context = cluster.context
        self._cluster, self._context, self._server = cluster, context, cluster.server
        self._wanted = wanted
        self._hooks: set[str] = set()
        self.vnodes: dict[str, list[str]] = {}
        """The wanted vnodes of each host that is within reach, its own first."""
        for mom, vnodes in sections.vnodes_by_mom(wanted).items():
            if mom in context.hosts.others or is_this_host(mom):
                host = mom if mom in context.hosts.others else context.hosts.here
                self.vnodes.setdefault(host, []).extend(vnodes)

    def _nodes(self) -> Configuration:
        found = self._server.status("node", attributes=["state", "resources_available"])
        return {f"node {name}": values for name, values in found.items()}

    def _heard(self, nodes: Configuration) -> list[str]:
        return [
            host
            for host, (own, *_) in self.vnodes.items()
            if own in nodes and not node_states(nodes[own]) & _SILENT
        ]

    def _await(self, what: str, find_late: Callable[[], list[str]]) -> bool:
        """Whether it took a wait."""
        deadline = self._context.deadline
        late: list[str] = []
        may_restart, had_to_wait = True, False
        with deadline.limited(_LONGEST_WAIT_SECONDS):
            for waited in deadline.poll(lambda: f"pbs_mom on {', '.join(late)} to {what}"):
                if not (late := sorted(find_late())):
                    break
                had_to_wait = True
                if may_restart and waited > _RESTART_AFTER_SECONDS:
                    may_restart = False
                    self._cluster.stop_on({host: [MOM] for host in late})
                    self._cluster.revive()
        return had_to_wait

    def await_reports(self, released: Collection[Pair]) -> bool:
        """Until the server has each MoM's description of its host."""

        def find_late() -> list[str]:
            nodes = self._nodes()
            seen = self.vnodes.keys() - self._context.hosts.uninspected.keys()
            return [host for host in seen if self._is_late(host, nodes, released)]

        return self._await("report", find_late)

    def _is_late(self, host: str, nodes: Configuration, released: Collection[Pair]) -> bool:
        own, *further = self.vnodes[host]
        if own not in nodes or node_states(nodes[own]) & _SILENT:
            if "state" not in self._wanted[own]:
                return True
            # Wait for an offline host only if it runs a MoM.
            return MOM in self._cluster.each(daemon_control.running, {host: ()}).get(host, ())
        if (own, ARCH) in released and ARCH not in nodes[own]:
            return True
        return any(node_states(nodes.get(vnode, {})) == {"down"} for vnode in further)

    def watch_hook(
        self, name: str, wanted: Mapping[str, str] | None, present: Mapping[str, str] | None
    ) -> None:
        if _runs_on_moms(wanted) or _runs_on_moms(present):
            self._hooks.add(name)

    def await_hooks(self) -> None:
        """Until the MoMs that are up have the server's version of each hook that is watched."""
        names, self._hooks = sorted(self._hooks), set()
        if not names:
            return
        asked = dict.fromkeys(self._heard(self._nodes()), ("mom_priv", names))

        def find_late() -> list[str]:
            hooks = self._server.status("hook") | self._server.status("pbshook")
            # Include deleted hooks: the server keeps their files until the MoMs have confirmed.
            shared = [name for name in names if name not in hooks or _runs_on_moms(hooks[name])]
            originals = config_files.hook_checksums(self._cluster.here, "server_priv", shared)
            lingers = any(file.rpartition(".")[0] not in hooks for file in originals)
            if lingers:
                return list(asked)
            copies = self._cluster.each(config_files.hook_checksums, asked)
            return [host for host in copies if copies[host] != originals]

        self._await(f"take the changes to hook {', '.join(names)}", find_late)


def _runs_on_moms(hook: Mapping[str, str] | None) -> bool:
    return any(event.startswith("exec") for event in sections.events(hook or {}))
