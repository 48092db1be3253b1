"""Checks, starts, signals and stops this host's daemons, as their Layout describes them."""

import os
import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from typing import Dict, Iterable, List, Mapping, NamedTuple, Optional, Sequence

from pbsreset.toolkit.onhost import (
    disk_space,
    files,
    home,
    host_names,
    killing,
    logs,
    prerequisites,
    processes,
    procfs,
    restarting,
    service_managers,
    systemd,
)
from pbsreset.toolkit.onhost.census import Census
from pbsreset.toolkit.onhost.layout import Daemon, Layout
from pbsreset.toolkit.onhost.processes import Process
from pbsreset.toolkit.onhost.restarting import Launch

# How long a daemon gets to act on a signal other than SIGKILL.
_GRACE_SECONDS = 4.0


class HostProblem(NamedTuple):
    kind: str
    """The value of a ProblemKind, which code for other hosts cannot import."""
    part: str
    message: str
    log: Sequence[str] = ()
    happened_at: Optional[float] = None
    daemon: Optional[str] = None
    """The one that is dead or frozen. `part` and `message` are only for people."""


class Revival(NamedTuple):
    done: List[str]
    differences: List[str]
    """How the daemons that were started differ from before."""


def problems(layout: Layout) -> List[HostProblem]:
    """Dead and frozen daemons, a missing home, a full disk, and cores since the daemons began."""
    census = Census(layout)
    found = [
        HostProblem(
            "dead" if census.is_dead(name) else "frozen",
            name,
            problem,
            log_tail(layout, name),
            daemon=name,
        )
        for name, problem in census.problems().items()
    ]
    if census.expected and _missing_home(layout):
        found.insert(
            0, HostProblem("missing-home", layout.home_name, f"{_missing_home(layout)} is missing")
        )
    found += [HostProblem("full-disk", "disk", line) for line in disk_space.full_disks(layout)]
    mains = filter(None, map(census.main, census.expected))
    since = min(map(processes.start_time, mains), default=0.0)
    for path in home.core_files(layout):
        with suppress(FileNotFoundError):
            if os.path.getmtime(path) >= since:
                found.append(
                    HostProblem("core-file", "core file", path, (), os.path.getmtime(path))
                )
    return found


def _missing_home(layout: Layout) -> Optional[str]:
    return next((one.path for one in layout.homes if not os.path.isdir(one.path)), None)


def log_tail(layout: Layout, name: str) -> List[str]:
    return logs.last_lines(layout.daemon(name).log)


def running(layout: Layout) -> List[str]:
    census = Census(layout)
    return [one for one in census.names() if not layout.daemon(one).is_helper and census.main(one)]


def send(layout: Layout, names: Sequence[str], number: int) -> List[Process]:
    """Signal these daemons' main processes, and return those that got the signal."""
    mains = filter(None, map(Census(layout).main, names))
    return [main for main in mains if processes.send(main, number)]


def revive(layout: Layout, seconds: float, only: Optional[Sequence[str]] = None) -> Revival:
    """Wake what is frozen, start what is dead, and say what was done."""
    census, done, dead = Census(layout), [], []
    for name in census.problems():
        if only is not None and name not in only:
            continue
        if census.is_dead(name):
            dead.append(name)
            continue
        done.append(f"woke {name}, which was frozen")
        for process in census.members(name):
            processes.send(process, signal.SIGCONT)
    starting = {
        name if layout.daemon(name).command else layout.daemon(name).parent for name in dead
    }
    # Do not start a daemon whose parent is being started, since the parent will.
    names = sorted(name for name in starting if layout.daemon(name).parent not in starting)
    differences = []
    for name in names:
        main = census.main(name)
        dependence = main and prerequisites.keeps_container_alive(main, census)
        if dependence:
            raise OSError(f"will not restart {name} to start {', '.join(dead)}: {dependence}")
    if names:
        orphans = [name for name in census.names() if layout.daemon(name).parent in names]
        # Record how they run before killing them: a parent whose child has died is still alive.
        observed = restarting.observe(layout, names, census=census)
        layout.startups = {**layout.startups, **observed.startups}
        if census.members(*names, *orphans):
            _ask_to_end(census, {name: layout.daemon(name).orphan_signal for name in orphans})
            _kill(layout, names, seconds, {}, with_children=False)
        differences = start(layout, names, seconds)
    return Revival(done + [f"started {name}, which was not running" for name in dead], differences)


def start(layout: Layout, names: Sequence[str], seconds: float) -> List[str]:
    """Start these all at once, as they ran before, and return what differs nevertheless.

    Waits until each has a recognisable main process, or has ended.
    """
    if _missing_home(layout):
        raise OSError(
            f"{layout.home_name} {_missing_home(layout)} is missing; "
            "make a new one with --no-preserve-state, or restore one with --baseline NAME"
        )
    files.remove(*(path for name in names for path in layout.daemon(name).stale_files))
    before = Census(layout)
    plans = {name: restarting.plan(layout, before, name) for name in names}
    managed = {name: plan.service for name, plan in plans.items() if plan.service}
    launches = {
        name: _named(plan.launch, layout.daemon(name))
        for name, plan in plans.items()
        if plan.launch
    }

    def unsettled() -> List[str]:
        census = Census(layout)
        late = [name for name in names if not census.main(name)]
        # A manager may answer before the daemon has begun. Wait for it unless it has given up.
        for name in managed.keys() & late:
            if service_managers.is_up(managed[name]) is False and not Census(layout).main(name):
                raise OSError(f"{managed[name]} ended while starting")
        return [name for name in late if census.members(name) or name in managed]

    try:
        with ExitStack() as stack:
            for name in (name for name in managed if plans[name].options):
                stack.enter_context(systemd.with_options(managed[name].name, plans[name].options))
            service_managers.start(list(managed.values()), seconds)
        _run_launches(launches, seconds)
        processes.wait_for(lambda: not unsettled(), seconds, lambda: f"{unsettled()} to start")
    except OSError as error:
        dead = Census(layout).problems()
        lines = [f"{name} log: {line}" for name in dead for line in log_tail(layout, name)]
        raise OSError("\n    ".join([f"could not start the daemons: {error}", *lines])) from None
    return [line for plan in plans.values() for line in plan.differences]


def _named(launch: Launch, daemon: Daemon) -> Launch:
    """The launch, with the daemon's own host name if it has one."""
    if not (daemon.host_name and daemon.hosts_file):
        return launch
    set_host_name = host_names.setter(daemon.host_name, daemon.hosts_file)

    def prepare() -> None:
        if launch.prepare:
            launch.prepare()
        set_host_name()

    return launch._replace(prepare=prepare)


def start_stopped(layout: Layout, seconds: float) -> None:
    census = Census(layout)
    names = [name for name in layout.startups if not census.main(name)]
    if names:
        start(layout, names, seconds)


def stop(
    layout: Layout,
    names: Optional[Sequence[str]],
    seconds: float,
    signals: Optional[Dict[str, int]] = None,
    sparing: bool = False,
) -> None:
    """Kill these daemons, or all, with those that they started. Jobs' processes are left.

    Call it through Cluster.stop, which first journals how they run. `signals` replace their own.
    A unit of systemd may take the jobs' processes along, unless we are `sparing` some.
    """
    services = restarting.services(layout, names, sparing)
    if services:
        # Suspend them first, or the manager's signal would begin a graceful shutdown. systemd wakes
        # them after its signal, so they get as far with that as they can until the kill below.
        owned = [name for name, one in layout.startups.items() if one.service in services]
        send(layout, owned, signal.SIGSTOP)
    with service_managers.stopping(services, seconds):
        _kill(layout, names, seconds, signals or {}, with_children=True)


def _kill(
    layout: Layout,
    names: Optional[Sequence[str]],
    seconds: float,
    instead: Dict[str, int],
    with_children: bool,
) -> None:
    """`with_children` also kills the scripts and copies that the daemons were running."""
    end = time.monotonic() + seconds

    def gone() -> bool:
        census = Census(layout)
        chosen = [
            name
            for name in census.names()
            if names is None or name in names or layout.daemon(name).parent in names
        ]
        signals = {name: instead.get(name, layout.daemon(name).stop_signal) for name in chosen}
        abrupt = [name for name in chosen if signals[name] == signal.SIGKILL]
        # Suspend them and scan again, so that none forks unseen or reacts to another's death.
        if [one for one in census.members(*abrupt) if processes.send(one, signal.SIGSTOP)]:
            census = Census(layout)
        daemons = set(census.members(*census.names()))
        children = census.children(*abrupt) if with_children else []
        scripts = [one for one in children if one not in daemons and not _is_job(layout, one)]
        _signal_and_await_exit(census.members(*abrupt), signal.SIGKILL, end - time.monotonic())
        killing.kill_trees(scripts, end - time.monotonic())
        _ask_to_end(census, signals)
        _signal_and_await_exit(census.members(*chosen), signal.SIGKILL, end - time.monotonic())
        return not chosen

    processes.wait_for(gone, seconds, lambda: "the daemons to end")


def kill_forks(layout: Layout, name: str, seconds: float) -> None:
    """Kill what the daemon has forked to run a script or copy a file, with its children."""
    census = Census(layout)
    main = census.main(name)
    killing.kill_trees([one for one in census.members(name) if one != main], seconds)


def _ask_to_end(census: Census, signals: Dict[str, int]) -> None:
    """Send each daemon its signal, unless that is 0, and give them all a few seconds."""
    asked = [
        (one, signals[name]) for name in signals if signals[name] for one in census.members(name)
    ]
    for process, number in asked:
        processes.send(process, number)
    with suppress(TimeoutError):
        _signal_and_await_exit([process for process, _ in asked], signal.SIGCONT, _GRACE_SECONDS)


def _is_job(layout: Layout, process: Process) -> bool:
    environment = processes.raw_environment(process.pid)
    return processes.variable(environment, layout.job_variable) is not None


def hang_up(layout: Layout, names: Sequence[str], seconds: float) -> None:
    """Send SIGHUP to these daemons, and wait for its effect."""
    for daemon in send(layout, names, signal.SIGHUP):
        _await_reload(daemon, seconds)


def _await_reload(daemon: Process, seconds: float) -> None:
    """Wait until it has handled the SIGHUP and sleeps again, and so has read its files."""

    def is_done() -> bool:
        status = procfs.status(daemon.pid)
        state = status.get("State", ["Z"])[0]
        is_pending = procfs.has_bit(status, "ShdPnd", signal.SIGHUP - 1)
        return state == "Z" or (state == "S" and not is_pending)

    processes.wait_for(is_done, seconds, lambda: f"{processes.describe(daemon)} to read its files")


def launch(
    commands: Mapping[str, Sequence[str]],
    environment: Dict[str, str],
    seconds: float,
    user: Optional[str] = None,
) -> None:
    """Run, all at once, commands that put a daemon in the background. Wait for them to return."""
    prepare = processes.switch_to(user)
    _run_launches(
        {name: Launch(words, environment, prepare) for name, words in commands.items()}, seconds
    )


def _run_launches(launches: Mapping[str, Launch], seconds: float) -> None:
    with ExitStack() as stack:
        started = []
        for name, (command, environment, prepare, folder) in launches.items():
            # Collect its output in a file, since a daemon that inherited a pipe would hold it open.
            output = stack.enter_context(tempfile.TemporaryFile())
            child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=folder,
                env=environment,
                start_new_session=True,
                preexec_fn=prepare,
            )
            stack.callback(_end_if_running, child)
            started.append((name, child, output))

        def unfinished() -> List[str]:
            return [name for name, child, _ in started if child.poll() is None]

        processes.wait_for(lambda: not unfinished(), seconds, lambda: ", ".join(unfinished()))
        for name, child, output in started:
            if child.returncode:
                output.seek(0)
                said = "\n    ".join(output.read().decode(errors="replace").splitlines()[-10:])
                raise OSError(f"{name} exited with {child.returncode}:\n    {said}")


def _end_if_running(child: "subprocess.Popen[bytes]") -> None:
    if child.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()


def _signal_and_await_exit(daemons: Iterable[Process], number: int, seconds: float) -> None:
    """Send a signal, also to frozen daemons, and wait until they have gone."""
    daemons = list(daemons)
    for daemon in daemons:
        processes.send(daemon, number)
        processes.send(daemon, signal.SIGCONT)

    def alive() -> List[str]:
        return [processes.describe(daemon) for daemon in daemons if processes.is_alive(daemon)]

    processes.wait_for(lambda: not alive(), seconds, lambda: ", ".join(alive()) + " to end")
