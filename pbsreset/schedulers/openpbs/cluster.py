"""The daemons and nodes of all hosts: who they are, how they are, and bringing them back."""

import os
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from pbsreset.errors import ResetFailed, TimedOut
from pbsreset.plugin import Problem, SchedulerError, Session, Site
from pbsreset.schedulers.openpbs.onhost import conf, daemons, jobs
from pbsreset.schedulers.openpbs.server import Objects, Server, node_states
from pbsreset.system import machine

STOPPED = "stopped daemons"
"""The journal's section for daemons that a live route has stopped."""

_UNUSABLE = {"down", "state-unknown", "unknown", "stale", "unresolvable", "initializing"}
# A server whose datastore is broken goes on trying for ever.
_START_SECONDS = 30.0
_GREETING_SECONDS = 3.0


class Cluster:
    def __init__(self, session: Session, site: Site, server: Server) -> None:
        self._session = session
        self._site = site
        self._server = server
        self.other_nodes: Objects = {}
        """The first vnode of each other host, with what it takes to create it again."""

    def nodes(self) -> Objects:
        return self._server.status("node", attributes=["Mom", "Port", "state", "jobs", "comment"])

    def other_hosts(self) -> list[str]:
        try:
            nodes = self.nodes()
        except ResetFailed:
            nodes = {}
            with suppress(OSError):
                names = os.listdir(self._site.home / "server_priv" / "topology")
                nodes = {name: {"Mom": name} for name in names if machine.addresses(name)}
        by_host: dict[str, str] = {}
        for name, node in nodes.items():
            retired = node_states(node) >= {"offline", "down"} and "jobs" not in node
            for host in [] if retired else filter(None, node.get("Mom", "").split(",")):
                by_host.setdefault(host, name)
        others = {host: name for host, name in by_host.items() if not machine.is_this_host(host)}
        settings, hosts = conf.load(), self._session.hosts
        is_client = not (settings.starts("MOM") or os.path.isdir(f"{settings.mom_home}/mom_priv"))
        if is_client and len(others) < len(by_host):
            hosts.uninspected[hosts.here] = f"it runs jobs, but {settings.path} is a client's"
        self.other_nodes = {
            name: {"Mom": host, "Port": nodes[name].get("Port", "15002")}
            for host, name in others.items()
        }
        return sorted(others)

    def health(self) -> list[Problem]:
        problems, hosts = [], self._session.hosts
        for host, ailments in hosts.everywhere(daemons.ailments).items():
            where = "" if host == hosts.here else f" on {host}"
            for part, message, log, when in ailments:
                problems.append(Problem(part + where, message, tuple(log), happened_at=when))
        ailing = {problem.part for problem in problems}
        if ailing & {"pbs_server", "pbs_comm", "pbs_mom"} and (cause := self.address_problem()):
            problems.insert(0, Problem("host name", cause))
        if ailing & {"pbs_server", "datastore"}:
            return problems
        try:
            return problems + self._problems_seen_by_server()
        except ResetFailed as error:
            return [*problems, self._passing("pbs_server", "pbs_server", str(error))]

    def _problems_seen_by_server(self) -> list[Problem]:
        problems = []
        for name, about in self._server.status("sched", attributes=["state", "scheduling"]).items():
            if about.get("state") != "down":
                continue
            if name == "default" and conf.load().starts("SCHED"):
                problems.append(
                    self._passing("pbs_sched", "pbs_sched", "not connected to the server")
                )
            elif about.get("scheduling") == "True":
                self._session.warn(f"scheduler {name}, which pbs.conf does not start, is down")
        for name, node in self._unusable_nodes().items():
            message = f"{node['state']} ({node.get('comment', 'its pbs_mom does not answer')})"
            daemon = "pbs_server" if name in self.other_nodes else "pbs_mom"
            problems.append(self._passing(f"node {name}", daemon, message))
        return problems

    def _passing(self, part: str, daemon: str, message: str) -> Problem:
        return Problem(part, message, tuple(daemons.log_tail(daemon)), passing=True)

    def address_problem(self) -> str | None:
        names = conf.load().values.get("PBS_LEAF_NAME") or socket.gethostname()
        found = {
            one for name in names.split(",") for one in machine.addresses(name.partition(":")[0])
        }
        if all(map(machine.is_loopback, found)):
            return (
                f"{names} resolves {'only to loopback' if found else 'to no address'}, and PBS's "
                "daemons need a real address; correct /etc/hosts"
            )
        return None

    def revive(self) -> list[str]:
        try:
            done = self._session.hosts.everywhere(daemons.revive, self._start_seconds())
            lines = [f"{line} on {host}" for host, found in done.items() for line in found]
            if lines:
                self._await_server()
                self._hurry_mom()
        except (OSError, ResetFailed) as error:
            causes = filter(None, [self.address_problem(), str(error)])
            raise ResetFailed("\n  ".join(causes)) from None
        return lines

    def _hurry_mom(self) -> None:
        """A new MoM may greet the server again within two seconds, but only if it is woken."""
        with suppress(TimedOut), self._session.deadline.limited(_GREETING_SECONDS):
            for _ in self._session.deadline.poll("the nodes"):
                if not self._unusable_nodes():
                    return
                daemons.send(["pbs_mom"], signal.SIGCHLD)

    def _unusable_nodes(self) -> Objects:
        return {
            name: node
            for name, node in self.nodes().items()
            if node_states(node) & _UNUSABLE and "offline" not in node_states(node)
        }

    def _start_seconds(self) -> float:
        return min(_START_SECONDS, self._session.deadline.remaining() * 0.8)

    def _await_server(self) -> None:
        self._server.close()
        for _ in self._session.deadline.poll("the server to answer"):
            with suppress(SchedulerError):
                self._server.attributes("server_state")
                return
            dead = [problem for problem in self.health() if problem.part == "pbs_server"]
            if dead and not dead[0].passing:
                raise ResetFailed(f"the server ended while starting: {dead[0]}")

    def stop_moms(self, kill: Callable[[], None]) -> None:
        """End them, then their jobs, and return once the server has missed them."""
        session, hosts = self._session, self._session.hosts
        session.remember({STOPPED: {"pbs_mom": "running"}})
        hosts.everywhere(daemons.stop, ["pbs_mom"], session.deadline.remaining())
        kill()
        with suppress(TimedOut), session.deadline.limited(_START_SECONDS):
            for _ in session.deadline.poll("the server to miss its MoMs"):
                busy = [node for node in self.nodes().values() if "jobs" in node]
                if all("down" in node_states(node) for node in busy):
                    break

    @contextmanager
    def starting_empty_moms(self) -> Iterator[None]:
        """A new MoM takes a second or two to greet the server, which the block can use."""
        self._session.hosts.everywhere(jobs.discard_all)
        self._session.hosts.everywhere(daemons.revive, self._start_seconds())
        yield
        self._hurry_mom()
