"""Finds an installation's daemons among the processes, with the help of their pid files."""

import fcntl
import os
import struct
from contextlib import suppress
from typing import Dict, List, Optional

from pbsreset.toolkit.onhost import paths, processes, procfs, systemd
from pbsreset.toolkit.onhost.layout import Layout
from pbsreset.toolkit.onhost.processes import Process

# struct flock: the kind of lock, where its range is counted from, its start and length, the pid.
_LOCK = struct.Struct("hhqqi4x")
# A file's time lags the clock, and on some file systems has whole seconds.
_SLACK_SECONDS = 1.0
# A daemon forks twice on its way into the background.
_MOST_SCANS = 3


class Census:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        for _ in range(_MOST_SCANS):
            if self._scan():
                break
        self.expected = layout.expected(self.everyone)

    def _scan(self) -> bool:
        """False if a process ended before it could be identified.

        That may have been a daemon that forked into the background, whose child this scan missed.
        """
        layout, is_complete = self._layout, True
        self.everyone = processes.table()
        self._members: Dict[str, List[Process]] = {}
        self._unidentified: Dict[Process, str] = {}
        self._name_of: Dict[int, str] = {}
        named = [one for one in self.everyone.values() if one.name in layout.process_names]
        # Take the oldest first, so that a parent is known before its children.
        for process in sorted(named, key=lambda one: (one.started, one.pid)):
            name = layout.identify(process) or self._identify_unreadable(process)
            if name and not processes.in_container(process.pid):
                self._members.setdefault(name, []).append(process)
                self._name_of[process.pid] = name
            elif not name and not processes.arguments(process.pid):
                is_complete = False
        return is_complete

    def _identify_unreadable(self, process: Process) -> Optional[str]:
        """Identify an unreadable process by the daemon's pid file, or by its parent."""
        name = os.geteuid() == 0 and self._layout.unreadable_name(process)
        if not name or not processes.is_unreadable(process.pid):
            return None
        pid_file = self._layout.daemon(name).pid_file
        if process.parent in self._name_of or vouches_for(pid_file, process):
            return name
        if not os.path.exists(pid_file) and not processes.in_container(process.pid):
            self._unidentified[process] = name
        return None

    def unidentified_process(self) -> Optional[str]:
        """A message about an unreadable process that may be one of our missing daemons."""
        for process, name in self._unidentified.items():
            parent = self.everyone.get(process.parent)
            is_first = not parent or parent.name not in self._layout.process_names
            if is_first and not self.main(name):
                return (
                    f"{processes.describe(process)} cannot be looked into, and may be this "
                    f"installation's {name}; end it, or {procfs.PTRACE_REMEDY}"
                )
        return None

    def names(self) -> List[str]:
        """The names of all daemons and helpers that have a process."""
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

    def problems(self) -> Dict[str, str]:
        """What is wrong with each daemon that is frozen, or that is dead but expected."""
        found = {}
        for name in dict.fromkeys([*self.expected, *self.names()]):
            daemon, main = self._layout.daemon(name), self.main(name)
            if main and not daemon.is_helper:
                watched = self.members(name) if daemon.needs_all_processes else [main]
                if any(process.state in "Tt" for process in watched):
                    found[name] = f"frozen (pid {main.pid} was stopped)"
            elif self.is_dead(name):
                found[name] = "not running"
        return found

    def is_dead(self, name: str) -> bool:
        """Whether the daemon is expected on this host, and is known not to run."""
        is_running = self.main(name) and not self._layout.daemon(name).is_helper
        return not is_running and name in self.expected and self._would_be_seen(name)

    def _would_be_seen(self, name: str) -> bool:
        """Whether we could see it if it ran. If root could not, fail, and start no second one."""
        if os.geteuid() != 0:
            home = self._layout.homes[0].path if self._layout.homes else ""
            is_own = os.path.exists(home) and os.stat(home).st_uid == os.geteuid()
            return is_own or not (procfs.hides_other_users() or self._may_be_in_a_unit(name))
        pid_file = self._layout.daemon(name).pid_file
        if lock_holder(pid_file) == 0:
            raise OSError(
                f"{name} has locked {pid_file}, but its processes cannot be seen from here; "
                "run pbsreset in its container, or on its host"
            )
        return True

    def _may_be_in_a_unit(self, name: str) -> bool:
        """Whether an unreadable process in a systemd unit may be this daemon.

        There it may write no pid file, which is an ordinary user's only way to identify it.
        """
        return any(
            self._layout.unreadable_name(process) == name
            and processes.is_unreadable(process.pid)
            and systemd.unit_of(process.pid)
            for process in self.everyone.values()
            if process.name in self._layout.process_names
        )


def pid_in(path: str) -> Optional[int]:
    with suppress(OSError, ValueError), paths.reading(path) as file:
        return int(file.readline(32))
    return None


def lock_holder(path: str) -> Optional[int]:
    """The pid that has locked the file, as the kernel knows it. 0 if it is in another namespace."""
    with suppress(OSError), paths.reading(path) as file:
        asked = _LOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
        kind, _, _, _, pid = _LOCK.unpack(fcntl.fcntl(file, fcntl.F_GETLK, asked))
        return None if kind == fcntl.F_UNLCK else int(pid)
    return None


def predates(process: Process, path: str) -> bool:
    """Whether it ran when the file was last written, so that a pid in there is not a reused one."""
    with suppress(OSError):
        return processes.start_time(process) <= os.path.getmtime(path) + _SLACK_SECONDS
    return False


def vouches_for(path: str, process: Process) -> bool:
    """Whether the process is the file's daemon, or a fork in that daemon's session."""
    holder = lock_holder(path)
    if holder is not None and holder > 0 and holder in (process.pid, process.session):
        return True
    named = pid_in(path)
    if named == process.session and processes.read(named) is None:
        # The daemon has died. Its number cannot be reused while its session has a member.
        return True
    return holder is None and named == process.pid and predates(process, path)
