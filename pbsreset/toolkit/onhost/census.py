"""Finds an installation's daemons among the processes. A pid file alone proves nothing."""

from contextlib import suppress
from typing import Dict, List, Optional

from pbsreset.toolkit.onhost import processes
from pbsreset.toolkit.onhost.layout import Layout
from pbsreset.toolkit.onhost.processes import Process

NOT_RUNNING = "not running"


class Census:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.everyone = processes.table()
        self._members: Dict[str, List[Process]] = {}
        for process in self.everyone.values():
            name = process.name in layout.process_names and layout.identify(process)
            if name and not processes.in_container(process.pid):
                self._members.setdefault(name, []).append(process)
        self.expected = layout.expected(self.everyone)

    def names(self) -> List[str]:
        """Of all daemons and helpers that have a process."""
        return sorted(self._members)

    def members(self, *names: str) -> List[Process]:
        """The daemons and their forks, which may have outlived them."""
        return [member for name in names for member in self._members.get(name, [])]

    def main(self, name: str) -> Optional[Process]:
        """The process that its pid file names, or else the oldest that could be the daemon."""
        pids = {member.pid for member in self.members(name)}
        tops = [member for member in self.members(name) if member.parent not in pids]
        locked = pid_in(self._layout.daemon(name).pid_file) if tops else None
        found = [top for top in tops if top.pid == locked]
        found = found or [top for top in tops if self._layout.may_be_main(name, top)]
        return min(found, key=lambda top: (top.started, top.pid), default=None)

    def children(self, *names: str) -> List[Process]:
        pids = {member.pid for member in self.members(*names)}
        return [process for process in self.everyone.values() if process.parent in pids]

    def troubles(self) -> Dict[str, str]:
        """What is wrong with each daemon that is frozen, or that is dead but expected."""
        found = {}
        for name in [*self.expected, *self.names()]:
            daemon, main = self._layout.daemon(name), self.main(name)
            if main and not daemon.is_helper:
                watched = self.members(name) if daemon.needs_all_processes else [main]
                if any(process.state in "Tt" for process in watched):
                    found[name] = f"frozen (pid {main.pid} was stopped)"
            elif name in self.expected:
                found[name] = NOT_RUNNING
        return found


def pid_in(path: str) -> Optional[int]:
    with suppress(OSError, ValueError), open(path, "rb") as file:
        return int(file.readline(32))
    return None
