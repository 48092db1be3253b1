"""Questions and orders for the server. Values travel as data, so nothing needs quoting."""

from __future__ import annotations

import glob
import os
import pwd
import re
import socket
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from pbsreset.plugin import JobOutput, Problem, ProblemKind
from pbsreset.toolkit.configuration import name_of
from pbsreset.toolkit.machine import addresses
from pbsreset.toolkit.onhost import files, paths
from pbsreset.toolkit.worker import Rejected, Worker

Objects = dict[str, dict[str, str]]
Change = tuple[str, str, str]
"""An attribute, then =, += or -=, then a value."""

STATE_WORDS = {
    "B": "begun",
    "C": "finished",
    "E": "exiting",
    "F": "finished",
    "H": "held",
    "M": "moved",
    "Q": "queued",
    "R": "running",
    "S": "suspended",
    "T": "in transit",
    "U": "suspended",
    "W": "waiting",
}

_LOG_HEAD_BYTES = 1 << 20
_HOOK_KINDS = ("hook", "pbshook")
_UNUSABLE = {"down", "state-unknown", "unknown", "stale", "unresolvable", "initializing"}
_UNUSABLE |= {"mom-list-not-sent"}

OUTPUT_ATTRIBUTES = ("Job_Owner", "Output_Path", "Error_Path")
DESTINATIONS = "route_destinations"
NO_NODE = Problem(
    "nodes",
    "there is none, so no job can run; run: qmgr -c 'create node HOST', or return to a baseline",
    kind=ProblemKind.NO_NODE,
)


def job_outputs(jobs: Objects, mom_home: str) -> list[JobOutput]:
    """The MoM spools a job's output, and delivers it to HOST:PATH when the job ends."""
    found = []
    for name, job in jobs.items():
        number = re.split(r"[.\[]", name)[0]
        patterns = [f"{glob.escape(mom_home)}/spool/{number}[!0-9]*.{end}" for end in ("OU", "ER")]
        for attribute in OUTPUT_ATTRIBUTES[1:]:
            path = glob.escape(job.get(attribute, "").partition(":")[2])
            # A subjob's file has its index in this place, or on Torque at the end.
            patterns.append(path.replace("^array_index^", "[0-9]*"))
            patterns += [f"{path}-[0-9]*"] * ("[" in name)
        with suppress(KeyError):
            owner = pwd.getpwnam(job.get("Job_Owner", "").partition("@")[0])
            found.append(JobOutput(name, owner.pw_uid, patterns))
    return found


def tag_variables(tag: str, environment: Mapping[str, str]) -> dict[str, str]:
    """qsub records PATH and MAIL in a job's Variable_List even without -V, and pbs_rsub MAIL."""
    folders = environment.get("PATH", os.defpath).split(":")
    untagged = [folder for folder in folders if not folder.startswith("/nonexistent/pbsreset-")]
    return {"PATH": ":".join([*untagged, f"/nonexistent/{tag}"]), "MAIL": f"/nonexistent/{tag}"}


def node_states(node: dict[str, str]) -> set[str]:
    return {state.strip("<>").lower() for state in node.get("state", "").split(",")}


def is_unusable(node: dict[str, str]) -> bool:
    """One that is offline is as its site wants it, whatever else its state says."""
    return bool(node_states(node) & _UNUSABLE) and "offline" not in node_states(node)


def is_retired(node: dict[str, str]) -> bool:
    return node_states(node) >= {"offline", "down"} and not node.get("jobs")


def is_former_name(host: str, mom_logs: str, label: str) -> bool:
    """Whether this host had that name, as a container that came back under another one.

    The name must lead nowhere now, and follow `label` in one of our own MoM's logs.
    """
    if host == socket.gethostname() or addresses(host):
        return False
    wanted = re.compile(re.escape(os.fsencode(label + host.partition(".")[0])) + rb"[.; \n]", re.I)
    for name in files.names(mom_logs):
        with suppress(OSError), paths.reading(f"{mom_logs}/{name}") as log:
            if wanted.search(log.read(_LOG_HEAD_BYTES)):
                return True
    return False


def former_node(name: str) -> Problem:
    message = (
        "has this host's former name; replace it by a wipe, or with qmgr's "
        f"'delete node {name}' and 'create node {socket.gethostname()}'"
    )
    return Problem(f"node {name}", message, kind=ProblemKind.NO_NODE)


class Server(Worker):
    none_found: Sequence[int]
    """The error numbers that stand for an empty list."""

    def status(
        self, kind: str, name: str = "", attributes: Sequence[str] = (), extend: str = ""
    ) -> Objects:
        """Kinds: server, sched, queue, node, resource, hook, pbshook, reservation and job."""
        asked = (kind, name, list(attributes), kind if kind in _HOOK_KINDS else extend)
        try:
            return dict(self.request(f"list {kind} {name}".strip(), "status", *asked))
        except Rejected as rejection:
            if rejection.code not in self.none_found:
                raise
            return {}

    def attributes(self, *names: str) -> dict[str, str]:
        """The server's own."""
        return next(iter(self.status("server", attributes=names).values()), {})

    def attribute(self, name: str) -> str | None:
        return self.attributes(name).get(name)

    def manage(self, command: str, kind: str, name: str, changes: Iterable[Change] = ()) -> None:
        """Commands: create, delete, set, unset, import and export."""
        changes = list(changes)
        purpose = " ".join(filter(None, [command, kind, name, *(key for key, _, _ in changes[:3])]))
        self.request(
            purpose, "manage", command, kind, name, changes, kind if kind in _HOOK_KINDS else ""
        )

    def create(self, kind: str, name: str, values: Mapping[str, str]) -> None:
        self.manage("create", kind, name, [(key, "=", value) for key, value in values.items()])

    def assign(self, section: str, values: Mapping[str, str | None]) -> None:
        """Set, or for None unset. A section is 'server', or a kind and a name: 'hook tick'."""
        kind, _, name = section.partition(" ")
        for key, value in values.items():
            self.manage("unset" if value is None else "set", kind, name, [(key, "=", value or "")])

    def delete(self, names: list[str], extend: str = "", kind: str = "job") -> dict[str, int]:
        """One to a request. Returns the error number for each that was refused."""
        return dict(self.request(f"delete {kind}s", "delete_each", kind, names, extend))

    def is_scheduling(self) -> bool:
        return self.attribute("scheduling") == "True"

    def why_no_job_starts(self) -> str | None:
        if not self.is_scheduling():
            return "scheduling is off"
        nodes = self.status("node", attributes=["state"]).values()
        if all("offline" in node_states(node) for node in nodes):
            return "every node is offline"
        return None if self.queue_options() else "no queue is both enabled and started"

    def queue_options(self) -> list[list[str]]:
        """The options of qsub for each queue that takes and starts jobs, the default one first."""
        queues = self.status("queue", attributes=["queue_type", "enabled", "started"])
        working = {
            name: queue.get("queue_type")
            for name, queue in sorted(queues.items())
            if queue.get("enabled") == queue.get("started") == "True"
        }
        default = self.attribute("default_queue")
        # A routing queue may lead to another server, and a reservation's queue is its owner's.
        others = [
            ["-q", name]
            for name, kind in working.items()
            if kind == "Execution" and name != default and not re.fullmatch(r"[RSM]\d+", name)
        ]
        return [[], *others] if default in working else others


def leads_nowhere(queue: Mapping[str, str]) -> bool:
    return queue.get("queue_type") == "Route" and DESTINATIONS not in queue


def with_a_destination(section: str, queue: Mapping[str, str]) -> dict[str, str]:
    """A routing queue's attributes, with itself as a temporary destination to get it enabled."""
    return {**queue, DESTINATIONS: name_of(section)}
