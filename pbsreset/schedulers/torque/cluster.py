"""The daemons and nodes of all hosts: who they are, how they are, and bringing them back."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from pbsreset.errors import ResetFailed
from pbsreset.plugin import Problem, SchedulerError, Session, Site
from pbsreset.schedulers.torque.installation import Installation
from pbsreset.schedulers.torque.onhost import daemons
from pbsreset.schedulers.torque.server import Server
from pbsreset.system.machine import is_this_host

_UNUSABLE = {"down", "state-unknown", "unknown", "mom-list-not-sent"}
_START_SECONDS = 30.0
_MOM_SECONDS = 5.0


def parse_nodes(text: str) -> list[str]:
    """The host names in server_priv/nodes, where node[1-3] stands for three."""
    names = []
    for word in re.findall(r"^[ \t]*(\w[\w.\[\]-]*)", text.removeprefix("\ufeff"), re.M):
        if span := re.fullmatch(r"(.*)\[(\d+)-(\d+)\](.*)", word):
            head, first, last, tail = span.groups()
            numbers = range(int(first), int(last) + 1)
            names += [f"{head}{number:0{len(first)}}{tail}" for number in numbers]
        else:
            names.append(word)
    return names


def _states(node: dict[str, str]) -> set[str]:
    return set(node.get("state", "").lower().split(","))


class Cluster:
    def __init__(
        self, session: Session, site: Site, installation: Installation, server: Server
    ) -> None:
        self._session = session
        self._site = site
        self.installation = installation
        self._server = server

    @cached_property
    def nodes(self) -> dict[str, bool]:
        """Each node that is in use, and whether it is this host."""
        # A wipe that was interrupted has emptied the server's own list.
        names = self._session.noted("nodes") or self._listed_nodes()
        return {name: is_this_host(name) for name in names}

    def _listed_nodes(self) -> list[str]:
        try:
            listed = self._server.status("node", ["state", "jobs"])
        except ResetFailed:
            with suppress(OSError):
                nodes_file = Path(self.installation.home, "server_priv", "nodes")
                return parse_nodes(nodes_file.read_text(errors="replace"))
            return []
        return [
            name
            for name, node in listed.items()
            if node.get("jobs") or not _states(node) >= {"offline", "down"}
        ]

    def other_hosts(self) -> list[str]:
        return sorted(name for name, is_here in self.nodes.items() if not is_here)

    def on_each_host(self, function: Callable[..., Any], *rest: Any) -> dict[str, Any]:
        """Call `function` with the home, the folder of daemons, and the daemons of that host."""
        hosts, found = self._session.hosts, self.installation
        here = ["trqauthd"]
        here += ["pbs_server", "pbs_sched"] if self._site.server_is_here else []
        here += ["pbs_mom"] if any(self.nodes.values()) else []
        roles = {host: ["trqauthd", "pbs_mom"] for host in hosts.reachable()} | {hosts.here: here}
        return hosts.each(
            function, {host: (found.home, found.sbin, roles[host], *rest) for host in roles}
        )

    def health(self) -> list[Problem]:
        problems = []
        for host, ailments in self.on_each_host(daemons.ailments).items():
            where = "" if host == self._session.hosts.here else f" on {host}"
            for part, message, log, when in ailments:
                problems.append(Problem(part + where, message, tuple(log), happened_at=when))
        ailing = {problem.part for problem in problems}
        if "pbs_mom" not in ailing and self._site.privileged:
            for name in [name for name, is_here in self.nodes.items() if is_here]:
                if cause := self._ask_mom(name):
                    problems.append(self._passing("pbs_mom", "pbs_mom", f"no answer: {cause}"))
        if ailing & {"trqauthd", "pbs_server"}:
            return problems
        try:
            nodes = self._server.status("node", ["state", "note"])
        except ResetFailed as error:
            return [*problems, self._passing("pbs_server", "pbs_server", str(error))]
        for name, node in nodes.items():
            if _states(node) & _UNUSABLE and "offline" not in _states(node):
                message = f"{node['state']} ({node.get('note', 'its pbs_mom has not reported')})"
                daemon = "pbs_mom" if self.nodes.get(name) else "pbs_server"
                problems.append(self._passing(f"node {name}", daemon, message))
        return problems

    def revive(self) -> list[str]:
        hosts, found = self._session.hosts, self.installation
        seconds = min(_START_SECONDS, self._session.deadline.remaining() * 0.8)
        # The server comes first: a MoM whose first report fails is slow to try again.
        first = ["trqauthd", *(["pbs_server"] if self._site.server_is_here else [])]
        early = daemons.revive(found.home, found.sbin, first, seconds)
        if early:
            self.await_server()
        done = self.on_each_host(daemons.revive, seconds)
        done[hosts.here] = early + done[hosts.here]
        return [f"{line} on {host}" for host, lines in done.items() for line in lines]

    def await_server(self) -> None:
        self._server.close()
        found, deadline, cause = self.installation, self._session.deadline, ""
        with deadline.limited(_START_SECONDS):
            for _ in deadline.poll(lambda: f"the server to answer ({cause})"):  # noqa: B023
                try:
                    self._server.attributes("server_state")
                    return
                except SchedulerError as error:
                    cause = str(error)
                here = self._site.server_is_here
                if here and daemons.troubles(found.home, found.sbin, ["pbs_server"]):
                    log = daemons.log_tail(found.home, "pbs_server")
                    raise ResetFailed("\n    ".join(["the server ended while starting", *log]))

    def _ask_mom(self, node: str) -> str | None:
        """Why it did not answer, if it did not."""
        try:
            with self._session.deadline.limited(_MOM_SECONDS):
                momctl = self.installation.program("sbin/momctl")
                self._session.command(momctl, "-h", node, "-q", "version")
        except ResetFailed as error:
            return str(error)
        return None

    def _passing(self, part: str, daemon: str, message: str) -> Problem:
        log = daemons.log_tail(self.installation.home, daemon)
        return Problem(part, message, tuple(log), passing=True)
