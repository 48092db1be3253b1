"""The hosts and nodes of an OpenPBS cluster, and what its server says of their health."""

from __future__ import annotations

import os
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from pbsreset.plugin import Problem, ResetFailed, SchedulerContext, TimedOut
from pbsreset.schedulers.openpbs.onhost import conf, jobs
from pbsreset.schedulers.openpbs.onhost.layout import PbsLayout
from pbsreset.schedulers.openpbs.server import Server
from pbsreset.schedulers.pbs_family.server import Objects, is_retired, is_unusable, node_states
from pbsreset.toolkit import machine
from pbsreset.toolkit.cluster import Cluster
from pbsreset.toolkit.onhost import supervisor

STOPPED = "stopped daemons"
"""The journal's section for daemons that a live route has stopped."""

_GREETING_SECONDS = 3.0


class PbsCluster(Cluster[PbsLayout]):
    layout = PbsLayout
    server_daemons = ("pbs_server", "datastore")

    def __init__(self, context: SchedulerContext) -> None:
        super().__init__(context)
        self.server = Server(context, self.server_trouble)
        self.other_nodes: Objects = {}
        """The first vnode of each other host, with what it takes to create it again."""

    def ping(self) -> None:
        self.server.attribute("server_state")

    def disconnect(self) -> None:
        self.server.close()

    def nodes(self) -> Objects:
        return self.server.status("node", attributes=["Mom", "Port", "state", "jobs", "comment"])

    def other_hosts(self) -> list[str]:
        settings, hosts = conf.load(), self.context.hosts
        try:
            nodes = self.nodes()
        except ResetFailed:
            nodes = {}
            with suppress(OSError):
                names = os.listdir(f"{settings.home}/server_priv/topology")
                nodes = {name: {"Mom": name} for name in names if machine.addresses(name)}
        by_host: dict[str, str] = {}
        for name, node in nodes.items():
            for host in [] if is_retired(node) else filter(None, node.get("Mom", "").split(",")):
                by_host.setdefault(host, name)
        others = {host: name for host, name in by_host.items() if not machine.is_this_host(host)}
        is_client = not (settings.starts("MOM") or os.path.isdir(f"{settings.mom_home}/mom_priv"))
        if is_client and len(others) < len(by_host):
            hosts.uninspected[hosts.here] = f"it runs jobs, but {settings.path} is a client's"
        self.other_nodes = {
            name: {"Mom": host, "Port": nodes[name].get("Port", "15002")}
            for host, name in others.items()
        }
        return sorted(others)

    def problems_seen_by_server(self) -> Iterator[Problem]:
        for name, about in self.server.status("sched", attributes=["state", "scheduling"]).items():
            if about.get("state") != "down":
                continue
            if name == "default" and conf.load().starts("SCHED"):
                yield self.passing("pbs_sched", "not connected to the server")
            elif about.get("scheduling") == "True":
                self.context.warn(f"scheduler {name}, which pbs.conf does not start, is down")
        for name, node in self.nodes().items():
            if is_unusable(node):
                message = f"{node['state']} ({node.get('comment', 'its pbs_mom does not answer')})"
                daemon = "pbs_server" if name in self.other_nodes else "pbs_mom"
                yield self.passing(f"node {name}", message, daemon)

    def start_obstacle(self) -> str | None:
        names = conf.load().values.get("PBS_LEAF_NAME") or socket.gethostname()
        found = {
            one for name in names.split(",") for one in machine.addresses(name.partition(":")[0])
        }
        if not all(map(machine.is_loopback, found)):
            return None
        return (
            f"{names} resolves {'only to loopback' if found else 'to no address'}, and PBS's "
            "daemons need a real address; correct /etc/hosts"
        )

    def after_start(self) -> None:
        """Keep waking a new MoM until its node is up: asleep, it would greet the server later."""
        with suppress(TimedOut), self.context.deadline.limited(_GREETING_SECONDS):
            for _ in self.context.deadline.poll("the nodes"):
                if not any(map(is_unusable, self.nodes().values())):
                    return
                supervisor.send(self.here, ["pbs_mom"], signal.SIGCHLD)

    def stop_moms(self, kill: Callable[[], None]) -> None:
        """End them, then their jobs, and return once the server has missed them."""
        self.context.remember({STOPPED: {"pbs_mom": "running"}})
        self.stop(["pbs_mom"])
        kill()
        with suppress(TimedOut), self.context.deadline.limited(self.start_seconds):
            for _ in self.context.deadline.poll("the server to miss its MoMs"):
                if all(
                    "down" in node_states(one) for one in self.nodes().values() if "jobs" in one
                ):
                    break

    @contextmanager
    def starting_empty_moms(self) -> Iterator[None]:
        """Run the block in the second or two that new MoMs take to greet the server."""
        self.context.hosts.everywhere(jobs.discard_all)
        self.start_dead(self.context.hosts.reachable())
        yield
        self.after_start()
