"""Examines, wakes, starts and stops this host's PBS daemons."""

import glob
import os
import signal
import time
from contextlib import suppress
from typing import Dict, List, Optional, Sequence, Tuple

from pbsreset.onhost import daemons, files, killing, logs, processes
from pbsreset.onhost.marks import Mark
from pbsreset.onhost.processes import Process
from pbsreset.schedulers.openpbs.onhost import conf
from pbsreset.schedulers.openpbs.onhost.census import (
    KINDS,
    MONITOR,
    STARTED_FOR,
    Census,
    enabled,
    home_of,
)

# The init script gives each daemon the limits in PBS_EXEC/lib/init.d, and jobs inherit the MoM's.
_WITH_LIMITS = '[ -f "$0" ] && . "$0" 2>/dev/null; exec "$@"'
_POSTGRES_QUIT_SECONDS = 3


Ailment = Tuple[str, str, List[str], Optional[float]]
"""The part, what is wrong, the end of its log, and for an event its time."""


def ailments() -> List[Ailment]:
    settings = conf.load()
    census = Census(settings)
    found: List[Ailment] = []
    mains = {daemon: census.main(daemon) for daemon in enabled(settings)}
    mains.update(
        {
            name: census.main(name)
            for name in census.names()
            if " " in name and _frozen(census, name)
        }
    )
    for daemon, main in mains.items():
        if main is None or _frozen(census, daemon):
            message = "not running" if main is None else f"frozen (pid {main.pid} was stopped)"
            found.append((daemon, message, log_tail(daemon), None))
    if mains and not os.path.isdir(settings.home):
        found.insert(0, ("PBS_HOME", f"{settings.home} is missing", [], None))
    since = min((processes.start_time(main) for main in mains.values() if main), default=0.0)
    for path in core_files(settings):
        with suppress(FileNotFoundError):
            if os.path.getmtime(path) >= since:
                found.append(("core file", path, [], os.path.getmtime(path)))
    return found


def log_tail(daemon: str) -> List[str]:
    if daemon not in KINDS:
        return []
    return logs.last_lines(f"{home_of(conf.load(), daemon)}/{KINDS[daemon].logs}")


def core_files(settings: conf.Conf) -> List[str]:
    places = [
        f"{glob.escape(home)}/{at}" for home in settings.homes for at in ("*_priv*", "datastore")
    ]
    return [
        path for place in places for path in glob.glob(f"{place}/core*") if os.path.isfile(path)
    ]


def _frozen(census: Census, daemon: str) -> List[Process]:
    main = census.main(daemon)
    watched = census.members(daemon) if daemon == "datastore" else [main] if main else []
    return [process for process in watched if process.state in "Tt"]


def server_is_frozen() -> bool:
    census = Census(conf.load())
    return bool(_frozen(census, "pbs_server") or _frozen(census, "datastore"))


def revive(seconds: float) -> List[str]:
    """Wake what is frozen, start what is dead, and say what was done."""
    settings = conf.load()
    census, done = Census(settings), []
    for daemon in census.names():
        if _frozen(census, daemon):
            done.append(f"woke {daemon}, which was frozen")
            for process in census.members(daemon):
                processes.send(process, signal.SIGCONT)
    dead = [daemon for daemon in enabled(settings) if census.main(daemon) is None]
    if dead:
        # The server starts the datastore, so the two come back together.
        together = ["pbs_server", "datastore"] if {"pbs_server", "datastore"} & set(dead) else []
        stop(sorted({*dead, *together}), seconds, with_children=False)
        start([name for name in sorted({*dead, *together}) if name != "datastore"], seconds)
    return done + [f"started {daemon}, which was not running" for daemon in dead]


def start(names: Sequence[str], seconds: float) -> None:
    """Start these at once. 'pbs_sched NAME' is a second scheduler."""
    settings = conf.load()
    if not os.path.isdir(settings.home):
        raise OSError(
            f"PBS_HOME {settings.home} is missing; "
            "make a new one with --no-preserve-state, or restore one with --baseline NAME"
        )
    if "pbs_server" in names and not Census(settings).members("datastore"):
        # Their pids may have been reused, and either file would then block the start.
        for stale in ("postmaster.pid", "pbs_dblock"):
            files.remove(f"{settings.home}/datastore/{stale}")
    commands = []
    for name in names:
        daemon, _, instance = name.partition(" ")
        # With -p a MoM takes over the jobs that still run, instead of giving them up.
        options = ["-I", instance] if instance else ["-p"] if daemon == "pbs_mom" else []
        limits = f"{settings.exec_dir}/lib/init.d/limits.{daemon}"
        program = f"{settings.exec_dir}/sbin/{daemon}"
        commands.append(["/bin/bash", "-c", _WITH_LIMITS, limits, program, *options])
    try:
        daemons.launch(dict(zip(names, commands)), environment(settings), seconds)
    except OSError as error:
        census = Census(settings)
        dead = [daemon for daemon in enabled(settings) if census.main(daemon) is None]
        lines = [f"{daemon} log: {line}" for daemon in dead for line in log_tail(daemon)]
        raise OSError("\n    ".join([f"could not start the daemons: {error}", *lines])) from None


def environment(settings: conf.Conf) -> Dict[str, str]:
    return {**settings.client_environment(), STARTED_FOR: settings.home}


def running() -> List[str]:
    census = Census(conf.load())
    return [name for name in census.names() if name != MONITOR and census.main(name)]


def send(names: Sequence[str], number: int) -> None:
    census = Census(conf.load())
    for main in filter(None, map(census.main, names)):
        processes.send(main, number)


def stop(names: Optional[Sequence[str]], seconds: float, with_children: bool = True) -> None:
    """Kill these daemons, or all. They flush each log line, and the datastore survives a crash."""
    settings, end = conf.load(), time.monotonic() + seconds
    census = Census(settings)
    names = census.names() if names is None else names
    mom = census.main("pbs_mom") if "pbs_mom" in names else None
    if mom and processes.send(mom, signal.SIGSTOP):
        # It may have been starting jobs, and a fork that is missed would go on to run one.
        census = Census(settings)
    doomed = [member for name in names if name != "datastore" for member in census.members(name)]
    helpers = [
        child
        for name in names
        for child in census.children(name)
        if with_children and name != "datastore" and child not in doomed and not _is_job(child)
    ]
    daemons.end(doomed, signal.SIGKILL, seconds)
    kill_trees(helpers, end - time.monotonic())
    if "datastore" in names or "pbs_server" in names:
        census = Census(settings)
        daemons.end(census.members(MONITOR), signal.SIGKILL, end - time.monotonic())
        # SIGQUIT lets PostgreSQL free its shared memory and write out its log.
        with suppress(TimeoutError):
            daemons.end(census.members("datastore"), signal.SIGQUIT, _POSTGRES_QUIT_SECONDS)
        daemons.end(Census(settings).members("datastore"), signal.SIGKILL, end - time.monotonic())


def _is_job(process: Process) -> bool:
    return processes.variable(processes.raw_environment(process.pid), "PBS_JOBID") is not None


def kill_trees(roots: List[Process], seconds: float) -> None:
    if roots:
        identities = [(process.pid, process.started) for process in roots]
        killing.kill_jobs([Mark("a daemon's helper", "", processes=identities)], seconds)
