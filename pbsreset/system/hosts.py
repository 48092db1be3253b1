"""Calls an `onhost` function on this host and on the other execution hosts."""

from __future__ import annotations

import socket
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from pbsreset.system.deadline import Deadline

Result = TypeVar("Result")
Call = tuple[Callable[..., Any], Sequence[Any]]
"""A function or class, and its arguments."""

NO_REMOTE_ACCESS = "none"


class Hosts:
    def __init__(self, deadline: Deadline, remote_command: str | None) -> None:
        self.here = socket.gethostname()
        self.others: list[str] = []
        self.uninspected: dict[str, str] = {}
        """Why each host dropped out. It gets no further call, and nothing is claimed for it."""
        self._deadline = deadline
        self._remote_command = remote_command

    def include(self, others: Sequence[str]) -> None:
        self.others = sorted(set(others))
        if self._remote_command == NO_REMOTE_ACCESS:
            self.uninspected |= dict.fromkeys(others, "remote access is switched off")

    def reachable(self) -> list[str]:
        return [self.here, *(host for host in self.others if host not in self.uninspected)]

    def everywhere(self, function: Callable[..., Result], *arguments: Any) -> dict[str, Result]:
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
            from pbsreset.system import remote  # Imported late: most sites have a single host.

            answers, failures = remote.call(far, self._remote_command, self._deadline)
            results |= answers
            self.uninspected |= failures
        return results
