"""Calls an `onhost` function on this host and on the other execution hosts."""

from __future__ import annotations

import socket
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from pbsreset.errors import Message, Option
from pbsreset.transport import remote
from pbsreset.transport.channel import Call
from pbsreset.transport.deadline import Deadline

Result = TypeVar("Result")

NO_REMOTE_ACCESS = "none"


class Hosts:
    """The hosts of one installation, and those among them that could not be reached."""

    def __init__(
        self, deadline: Deadline, remote_command: str | None, server_only: bool = False
    ) -> None:
        self.here = socket.gethostname()
        self.others: list[str] = []
        self.uninspected: dict[str, str] = {}
        """Why each host dropped out. It gets no further call, and nothing is claimed for it."""
        self._deadline = deadline
        self._remote_command = remote_command
        self._server_only = server_only
        self._caller = remote.Caller(remote_command)
        self._too_slow: set[str] = set()

    def include(self, others: Sequence[str]) -> None:
        """Set the execution hosts besides this one. None is contacted before it is called."""
        self.others = sorted(set(others))
        if self._server_only:
            self.uninspected |= dict.fromkeys(others, "only the server is asked")
        elif self._remote_command == NO_REMOTE_ACCESS:
            self.uninspected |= dict.fromkeys(others, "remote access is switched off")

    def remedy(self) -> str:
        """What the user can do about the hosts that are uninspected."""
        missed = self.uninspected.keys() - {self.here}
        accept = Message(Option("server_only", True), " to go by what the server shows")
        if self._remote_command == NO_REMOTE_ACCESS or not missed:
            return accept
        if missed <= self._too_slow:
            return Message("if that is only slowness, raise ", Option("timeout"), "; or ", accept)
        if self._remote_command:
            return Message("check ", Option("remote_command"), ", or ", accept)
        return Message("make ssh work, or give ", Option("remote_command"), ", or ", accept)

    def reachable(self) -> list[str]:
        """This host, then each other one that has not dropped out."""
        return [self.here, *(host for host in self.others if host not in self.uninspected)]

    def everywhere(self, function: Callable[..., Result], *arguments: Any) -> dict[str, Result]:
        """Like `each`, with the same arguments on every reachable host."""
        return self.each(function, dict.fromkeys(self.reachable(), arguments))

    def each(
        self, function: Callable[..., Result], arguments: Mapping[str, Sequence[Any]]
    ) -> dict[str, Result]:
        """Each host's result. A failure here is raised; one elsewhere goes to `uninspected`."""
        return self.chain({host: [(function, given)] for host, given in arguments.items()})

    def chain(self, calls: Mapping[str, Sequence[Call]]) -> dict[str, Any]:
        """Like `each`, with several calls: each result is the next call's first argument."""
        results = {}
        if self.here in calls:
            carried: list[Any] = []
            for function, arguments in calls[self.here]:
                carried = [function(*carried, *arguments)]
            results[self.here] = carried[0]
        if far := {host: calls[host] for host in self.reachable()[1:] if host in calls}:
            answers, failures = self._caller.call(far, self._deadline)
            results |= answers
            self.uninspected |= {host: failure.reason for host, failure in failures.items()}
            self._too_slow |= {host for host, failure in failures.items() if failure.is_timeout}
        return results
