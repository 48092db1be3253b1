"""The hosts and nodes of an OpenPBS cluster, and what its server says of their health."""

from __future__ import annotations

import os
import signal
import socket
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace

from pbsreset.plugin import (
    Problem,
    ProblemKind,
    ResetFailed,
    SchedulerContext,
    SchedulerError,
    TimedOut,
)
from pbsreset.schedulers.openpbs import looping
from pbsreset.schedulers.openpbs.onhost import conf
from pbsreset.schedulers.openpbs.onhost.layout import (
    PbsLayout,
    discard_jobs,
    running_moms,
    start_further_moms,
)
from pbsreset.schedulers.openpbs.onhost.start_order import mom_starts_early, start_and_hold_mom
from pbsreset.schedulers.openpbs.server import Server
from pbsreset.schedulers.pbs_family.server import (
    NO_NODE,
    Objects,
    former_node,
    is_former_name,
    is_retired,
    is_unusable,
    node_states,
)
from pbsreset.toolkit import machine
from pbsreset.toolkit.cluster import Cluster
from pbsreset.toolkit.onhost import daemon_control
from pbsreset.toolkit.onhost.census import Census

STOPPED = "stopped daemons"
"""The journal's section for daemons that a live route has stopped."""

_GREETING_SECONDS = 3.0
# A MoM that is up has reported all its vnodes well within this time.
_STALE_SECONDS = 4.0


class PbsCluster(Cluster[PbsLayout]):
    layout = PbsLayout
    server_daemons = ("pbs_server", "datastore")
    # A pbs_sched that finds no server waits two seconds before it tries again.
    server_starts_first = True

    def __init__(self, context: SchedulerContext) -> None:
        super().__init__(context)
        self.server = Server(context, self.server_problem)
        self.other_nodes: Objects = {}
        """The first vnode of each other host, with what it takes to create it again."""
        self.has_started_daemons = False
        self._stale_since: dict[str, float] = {}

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
        by_host = {host: name for host, name in by_host.items() if not self._is_former_name(host)}
        others = {host: name for host, name in by_host.items() if not machine.is_this_host(host)}
        is_client = not (settings.starts("MOM") or os.path.isdir(f"{settings.mom_home}/mom_priv"))
        if is_client and len(others) < len(by_host):
            hosts.uninspected[hosts.here] = f"it runs jobs, but {settings.path} is a client's"
        self._note_unknown_moms(nodes)
        self.other_nodes = {
            name: {"Mom": host, "Port": nodes[name].get("Port", "15002")}
            for host, name in others.items()
        }
        return sorted(others)

    def _is_former_name(self, host: str) -> bool:
        """Whether this home's MoM ran under that name, as in a container that was renamed since."""
        return is_former_name(host, f"{conf.load().mom_home}/mom_logs", ";hostname=")

    def _note_unknown_moms(self, nodes: Objects) -> None:
        """Mark this host as uninspected if its nodes use more MoM ports than MoMs can be found."""
        up = [node for node in nodes.values() if "down" not in node_states(node)]
        if len({node.get("Port") for node in up}) < 2:
            return
        ports = self._ports(up).get(self.context.hosts.here, [])
        if len(ports) > 1 and conf.load().is_owner() and len(running_moms(self.here)) < len(ports):
            self.context.hosts.uninspected[self.context.hosts.here] = (
                f"it has MoMs on ports {', '.join(ports)}, and not all can be found; "
                f"put each one's pbs.conf beside {conf.load().path}, as pbs.conf.NAME"
            )

    def _ports(self, nodes: Iterable[Mapping[str, str]]) -> dict[str, list[str]]:
        """The ports of these nodes' MoMs, by host."""
        found: dict[str, set[str]] = {}
        for host, port in {(one.get("Mom", ""), one.get("Port", "15002")) for one in nodes}:
            is_here = host not in self.context.hosts.others and machine.is_this_host(host)
            found.setdefault(self.context.hosts.here if is_here else host, set()).add(port)
        return {host: sorted(ports) for host, ports in found.items()}

    def revive(self) -> list[str]:
        """Also start each further MoM that is dead although it has a node, and end loops."""
        done = [*super().revive(), *self._restart_looping_schedulers()]
        with suppress(SchedulerError):
            ports = self._ports(one for one in self.nodes().values() if is_unusable(one))
            seconds = self.context.deadline.allowance(self.start_seconds)
            asked = {host: (ports[host], seconds) for host in ports}
            for host, names in self.each(start_further_moms, asked).items():
                done += [f"started {name}, which was not running on {host}" for name in names]
        return done

    def start_server(self) -> list[str]:
        """Start the server and the other daemons, in the order that gets a node free soonest."""
        if not any(map(Census(self.here).is_dead, self.server_daemons)):
            return []
        here, deadline = self.context.hosts.here, self.context.deadline
        done = self.start_dead([here], ["pbs_comm"])
        early = [host for host, does in self.everywhere(mom_starts_early).items() if does]
        try:
            # This host comes last, since its call lasts until the server has its datastore.
            seconds = deadline.allowance(self.start_seconds)
            others = {host: (seconds, ()) for host in early if host != here}
            done += self.report_revivals(self.each(start_and_hold_mom, others))
            if here in early:
                beside = {here: (seconds, self.server_daemons)}
                done += self.report_revivals(self.each(start_and_hold_mom, beside))
            else:
                done += self.start_dead([here], self.server_daemons)
            # Start these now: the server's port is open, and they start while it gets ready.
            done += self.start_dead([here], ["pbs_sched", *(["pbs_mom"] * (here not in early))])
            self.await_server()
        finally:
            with deadline.tidying():
                self.each(daemon_control.send, dict.fromkeys(early, (["pbs_mom"], signal.SIGCONT)))
        return done

    def _looping_schedulers(self, schedulers: Objects) -> dict[str, str]:
        """The job on which each loops, by the daemon's name."""
        return {
            "pbs_sched" if name == "default" else f"pbs_sched {name}": job
            for name, about in schedulers.items()
            if (job := looping.looped_job(self.context, self.server, name, about))
        }

    def _restart_looping_schedulers(self) -> list[str]:
        try:
            loops = self._looping_schedulers(self.server.status("sched", "", looping.ATTRIBUTES))
        except SchedulerError:
            return []
        here = self.context.hosts.here
        if loops:
            self.stop_on({here: list(loops)})
            seconds = self.context.deadline.allowance(self.start_seconds)
            self.each(daemon_control.start_stopped, {here: [seconds]})
        return [
            f"restarted {daemon}, which looped on the deleted job {job} on {here}"
            for daemon, job in loops.items()
        ]

    def problems_seen_by_server(self) -> Iterator[Problem]:
        schedulers = self.server.status("sched", attributes=["scheduling", *looping.ATTRIBUTES])
        for daemon, job in self._looping_schedulers(schedulers).items():
            message = f"loops on the deleted job {job}; a reset restarts it"
            yield Problem(daemon, message, kind=ProblemKind.LOOPING)
        for name, about in schedulers.items():
            if about.get("state") != "down":
                continue
            if name == "default" and conf.load().starts("SCHED"):
                yield self.passing("pbs_sched", "not connected to the server")
            elif about.get("scheduling") == "True":
                self.context.warn(f"scheduler {name}, which pbs.conf does not start, is down")
        nodes = self.nodes()
        if not nodes:
            yield NO_NODE
        unusable = {name: node for name, node in nodes.items() if is_unusable(node)}
        now = time.monotonic()
        self._stale_since = {
            name: self._stale_since.get(name, now)
            for name, node in unusable.items()
            if "stale" in node_states(node) and "down" not in node_states(node)
        }
        for name, node in unusable.items():
            if self._is_former_name(node.get("Mom", name)):
                yield former_node(name)
                continue
            cause = node.get("comment", "its pbs_mom does not answer")
            if name in self._stale_since:
                cause = (
                    "its pbs_mom no longer reports it; define it again, "
                    f"or run: qmgr -c 'delete node {name}'"
                )
            daemon = "pbs_server" if name in self.other_nodes else "pbs_mom"
            problem = self.passing(f"node {name}", f"{node['state']} ({cause})", daemon)
            yield replace(problem, passing=now - self._stale_since.get(name, now) < _STALE_SECONDS)

    def start_obstacle(self) -> str | None:
        names = conf.load().values.get("PBS_LEAF_NAME") or socket.gethostname()
        found = {
            one for name in names.split(",") for one in machine.addresses(name.partition(":")[0])
        }
        outer = sorted(one for one in found if not machine.is_loopback(one))
        if any(map(machine.has_route_to, outer)):
            return None
        result = "only to loopback" if found else "to no address"
        result = f"to {outer[0]}, to which there is no route" if outer else result
        return (
            f"{names} resolves {result}, and PBS's daemons need a real address; correct /etc/hosts"
        )

    def after_start(self) -> None:
        """Keep waking a new MoM until its node is up: asleep, it would greet the server later."""
        self.has_started_daemons, self._stale_since = True, {}
        with suppress(TimedOut), self.context.deadline.limited(_GREETING_SECONDS):
            for _ in self.context.deadline.poll("the nodes"):
                if not any(map(is_unusable, self.nodes().values())):
                    return
                daemon_control.send(self.here, running_moms(self.here), signal.SIGCHLD)

    def stop_moms(self, kill: Callable[[], None]) -> None:
        """Stop the MoMs, kill their jobs, and wait until the server shows their nodes as down."""
        self.context.remember({STOPPED: {"pbs_mom": "running"}})
        running = self.everywhere(running_moms)
        self.stop_on({host: sorted({"pbs_mom", *names}) for host, names in running.items()})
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
        self.everywhere(discard_jobs)
        self.start_dead(self.context.hosts.reachable())
        yield
        self.after_start()
