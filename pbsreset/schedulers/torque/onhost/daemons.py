"""Finds, wakes, starts and stops this host's Torque daemons."""

import glob
import os
import signal
from contextlib import suppress
from typing import Dict, List, Optional, Sequence, Tuple

from pbsreset.onhost import daemons, killing, logs, processes
from pbsreset.onhost.marks import Mark
from pbsreset.onhost.processes import Process

LOGS = {
    "trqauthd": "client_logs",
    "pbs_server": "server_logs",
    "pbs_sched": "sched_logs",
    "pbs_mom": "mom_logs",
}
"""Each daemon, in the order of starting, with its folder of logs."""

SCHEDULER_LOCK = "sched_priv/sched.lock"
_LOCKS = {"pbs_mom": "mom_priv/mom.lock", "pbs_sched": SCHEDULER_LOCK}
_ALIASES = {"qserverd": "pbs_server", "qschedd": "pbs_sched", "qnoded": "pbs_mom"}
_OTHER_SCHEDULERS = ("maui", "moab")
# The names of the libraries that a program needs come early in its file.
_HEAD_BYTES = 1 << 20

Ailment = Tuple[str, str, List[str], Optional[float]]
"""The part, what is wrong, the end of its log, and for an event its time."""


def is_torques(program: str) -> bool:
    """Whether it is a binary linked to Torque's library. It is only read."""
    try:
        with open(program, "rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError:
        return False
    return head.startswith(b"\x7fELF") and b"\0libtorque.so" in head


class Census:
    def __init__(self, home: str, sbin: str) -> None:
        self._home = home
        self.members: Dict[str, List[Process]] = {daemon: [] for daemon in LOGS}
        """Each daemon and its forks, which may have outlived it."""
        self.has_other_scheduler = False
        for process in processes.table().values():
            name = _ALIASES.get(process.name, process.name)
            if name not in LOGS and name not in _OTHER_SCHEDULERS:
                continue
            if processes.owner(process.pid) != 0 or processes.in_container(process.pid):
                continue
            if name in _OTHER_SCHEDULERS:
                self.has_other_scheduler = True
            elif self._is_ours(process, os.path.realpath(f"{sbin}/{name}")):
                self.members[name].append(process)

    def main(self, daemon: str) -> Optional[Process]:
        members = self.members[daemon]
        if daemon in _LOCKS:
            with suppress(OSError, ValueError), open(f"{self._home}/{_LOCKS[daemon]}") as lock:
                locked = int(lock.readline())
                return next((member for member in members if member.pid == locked), None)
        return min(members, key=lambda member: (member.started, member.pid), default=None)

    def trouble(self, daemon: str) -> Optional[str]:
        main = self.main(daemon)
        if main is None:
            return "not running"
        return f"frozen (pid {main.pid} was stopped)" if main.state in "Tt" else None

    def expected(self, roles: Sequence[str]) -> List[str]:
        """No file lists the daemons. One that a host can do without counts if it has run here."""
        unused = {
            "trqauthd": "pbs_server" not in roles and not self._has(LOGS["trqauthd"]),
            "pbs_sched": self.has_other_scheduler or not self._has(SCHEDULER_LOCK),
        }
        return [name for name in LOGS if name in roles and not unused.get(name)]

    def _has(self, name: str) -> bool:
        return os.path.exists(f"{self._home}/{name}")

    def _is_ours(self, process: Process, program: str) -> bool:
        if os.geteuid() != 0:
            # An ordinary user cannot look closer at root's processes, nor signal them.
            return True
        words = processes.arguments(process.pid)
        home = words[words.index("-d") + 1] if "-d" in words[:-1] else self._home
        return processes.link(process.pid, "exe") == program and (
            os.path.realpath(home) == os.path.realpath(self._home)
        )


def troubles(home: str, sbin: str, roles: Sequence[str]) -> Dict[str, str]:
    census = Census(home, sbin)
    found = {daemon: census.trouble(daemon) for daemon in census.expected(roles)}
    return {daemon: trouble for daemon, trouble in found.items() if trouble}


def ailments(home: str, sbin: str, roles: Sequence[str]) -> List[Ailment]:
    found: List[Ailment] = [
        (daemon, trouble, log_tail(home, daemon), None)
        for daemon, trouble in troubles(home, sbin, roles).items()
    ]
    for path in core_files(home):
        with suppress(FileNotFoundError):
            found.append(("core file", path, [], os.path.getmtime(path)))
    return found


def log_tail(home: str, daemon: str) -> List[str]:
    return logs.last_lines(f"{home}/{LOGS[daemon]}")


def core_files(home: str) -> List[str]:
    paths = [glob.glob(f"{glob.escape(home)}/{place}core*") for place in ("", "*_priv/")]
    return [path for found in paths for path in found if os.path.isfile(path)]


def revive(home: str, sbin: str, roles: Sequence[str], seconds: float) -> List[str]:
    """Wake what is frozen, start what is dead, and say what was done."""
    census, done = Census(home, sbin), []
    for daemon in census.expected(roles):
        main = census.main(daemon)
        if main is None:
            # With -p a MoM takes over the jobs that still run, instead of giving them up.
            start(home, sbin, daemon, ["-p"] if daemon == "pbs_mom" else [], seconds)
            done.append(f"started {daemon}, which was not running")
        elif census.trouble(daemon):
            processes.send(main, signal.SIGCONT)
            done.append(f"woke {daemon}, which was frozen")
    return done


def start(home: str, sbin: str, daemon: str, options: List[str], seconds: float) -> None:
    if not is_torques(f"{sbin}/{daemon}"):
        raise OSError(f"cannot start {daemon}: {sbin}/{daemon} is missing or is not Torque's")
    # The caller's variables, such as PBS_DEFAULT and PBSDEBUG, would change what it does.
    environment = {
        name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ
    }
    try:
        daemons.launch({daemon: [f"{sbin}/{daemon}", *options]}, environment, seconds)
    except OSError as error:
        raise OSError("\n    ".join([str(error), *log_tail(home, daemon)])) from None

    def has_locked_or_ended() -> bool:
        census = Census(home, sbin)
        return bool(census.main(daemon)) or not census.members[daemon]

    processes.wait_for(has_locked_or_ended, seconds, lambda: f"{daemon} to take its lock")


def stop(home: str, sbin: str, names: Sequence[str], seconds: float) -> None:
    """Kill these daemons, which flush each log line, and the helpers that they have forked."""
    census = Census(home, sbin)
    mains = list(filter(None, map(census.main, names)))
    daemons.end(mains, signal.SIGKILL, seconds)
    kill_forks(home, sbin, names, seconds)


def kill_forks(home: str, sbin: str, names: Sequence[str], seconds: float) -> None:
    """Kill what these daemons have forked to run a script or copy a file, with its children."""
    census = Census(home, sbin)
    forks = [
        (fork.pid, fork.started)
        for name in names
        for fork in census.members[name]
        if fork != census.main(name)
    ]
    if forks:
        killing.kill_jobs([Mark("a daemon's helper", "", processes=forks)], seconds)
