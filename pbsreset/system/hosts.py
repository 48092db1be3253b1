"""Calls an `onhost` function on this host and on the other execution hosts."""

import socket
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pbsreset.core.deadline import Deadline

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

    def everywhere(self, function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
        return self.each(function, dict.fromkeys(self.reachable(), arguments))

    def each(
        self, function: Callable[..., Any], arguments: Mapping[str, Sequence[Any]]
    ) -> dict[str, Any]:
        """Each host's result. A failure here is raised; one elsewhere goes to `uninspected`."""
        results = {}
        if self.here in arguments:
            results[self.here] = function(*arguments[self.here])
        if far := {host: arguments[host] for host in self.reachable()[1:] if host in arguments}:
            from pbsreset.system import remote  # Most installations have a single host.

            answers, failures = remote.call(function, far, self._remote_command, self._deadline)
            results |= answers
            self.uninspected |= failures
        return results
