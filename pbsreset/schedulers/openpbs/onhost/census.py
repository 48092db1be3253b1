"""Finds this installation's daemons among the processes. A lock file's pid alone proves nothing."""

import os
from contextlib import suppress
from typing import Dict, List, NamedTuple, Optional

from pbsreset.onhost import processes
from pbsreset.onhost.processes import Process
from pbsreset.schedulers.openpbs.onhost.conf import Conf

STARTED_FOR = "PBSRESET_STARTED_FOR"
"""Holds the home, in the environment of daemons that may not have changed to it yet."""


class Kind(NamedTuple):
    switch: str
    process: str
    lock: str
    logs: str


KINDS = {
    "pbs_comm": Kind("COMM", "pbs_comm", "server_priv/comm.lock", "comm_logs"),
    "pbs_mom": Kind("MOM", "pbs_mom", "mom_priv/mom.lock", "mom_logs"),
    "pbs_sched": Kind("SCHED", "pbs_sched", "sched_priv/sched.lock", "sched_logs"),
    "pbs_server": Kind("SERVER", "pbs_server.bin", "server_priv/server.lock", "server_logs"),
    "datastore": Kind("SERVER", "postgres", "datastore/postmaster.pid", "datastore/log"),
}
MONITOR = "pbs_ds_monitor"
_DAEMON_BY_PROCESS = {
    **{kind.process: daemon for daemon, kind in KINDS.items()},
    "pbs_server": "pbs_server",
    "postmaster": "datastore",
    MONITOR: MONITOR,
}


def home_of(settings: Conf, daemon: str) -> str:
    return settings.mom_home if daemon == "pbs_mom" else settings.home


def enabled(settings: Conf) -> List[str]:
    external = "datastore" if settings.values.get("PBS_DATA_SERVICE_HOST") else None
    return [
        name for name, kind in KINDS.items() if settings.starts(kind.switch) and name != external
    ]


class Census:
    def __init__(self, settings: Conf) -> None:
        self._settings = settings
        self._home, self._mom_home = settings.home, settings.mom_home
        self._datastore = os.path.realpath(self._home + "/datastore")
        self.everyone = processes.table()
        self._members: Dict[str, List[Process]] = {}
        for process in self.everyone.values():
            daemon = _DAEMON_BY_PROCESS.get(process.name)
            if (
                daemon
                and self._is_ours(daemon, process)
                and not processes.in_container(process.pid)
            ):
                self._members.setdefault(daemon + _instance(daemon, process), []).append(process)

    def names(self) -> List[str]:
        """Of all that have a process. A second scheduler is 'pbs_sched NAME'."""
        return sorted(self._members)

    def members(self, daemon: str) -> List[Process]:
        """The daemon and its forks, which may have outlived it."""
        return self._members.get(daemon, [])

    def main(self, daemon: str) -> Optional[Process]:
        pids = {member.pid for member in self.members(daemon)}
        tops = [member for member in self.members(daemon) if member.parent not in pids]
        if daemon in KINDS:
            home = self._mom_home if daemon == "pbs_mom" else self._home
            locked = _first_number(f"{home}/{KINDS[daemon].lock}")
            for top in tops:
                if top.pid == locked:
                    return top
        if daemon == "datastore":
            return next((top for top in tops if "-D" in processes.arguments(top.pid)), None)
        return next((top for top in tops if top.pid == top.session), None)

    def children(self, daemon: str) -> List[Process]:
        pids = {member.pid for member in self.members(daemon)}
        return [process for process in self.everyone.values() if process.parent in pids]

    def _is_ours(self, daemon: str, process: Process) -> bool:
        pid = process.pid
        place = processes.link(pid, "cwd")
        if daemon == "datastore":
            words = processes.arguments(pid) if place is None else []
            if "-D" in words[:-1]:
                place = os.path.realpath(words[words.index("-D") + 1])
            return place == self._datastore
        if processes.owner(pid) not in (0, os.geteuid()):
            return False
        if place is None:
            # An ordinary user cannot look closer at root's processes, nor signal them.
            return (
                os.geteuid() != 0 and processes.is_alive(process) and not is_owner(self._settings)
            )
        if daemon == MONITOR:
            place = processes.link(pid, "fd/0") or place
        if place.startswith((self._home + "/", self._mom_home + "/")):
            return True
        environment = processes.raw_environment(pid)
        conf_file = processes.variable(environment, "PBS_CONF_FILE") or "/etc/pbs.conf"
        return processes.variable(environment, STARTED_FOR) == self._home or (
            bool(_instance(daemon, process)) and conf_file == self._settings.path
        )


def is_owner(settings: Conf) -> bool:
    """Whether we are root, or the ordinary user who owns a private installation."""
    place = settings.home if os.path.exists(settings.home) else settings.path
    return os.geteuid() in (0, os.stat(place).st_uid)


def _instance(daemon: str, process: Process) -> str:
    words = processes.arguments(process.pid) if daemon == "pbs_sched" else []
    name = words[words.index("-I") + 1] if "-I" in words[:-1] else "default"
    return "" if name == "default" else " " + name


def _first_number(path: str) -> Optional[int]:
    with suppress(OSError, ValueError), open(path, "rb") as file:
        return int(file.readline(32))
    return None
