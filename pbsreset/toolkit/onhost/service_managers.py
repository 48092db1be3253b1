"""Finds the service of supervisord or systemd that owns a daemon, and starts or stops it."""

import os
from contextlib import contextmanager, suppress
from typing import Callable, Collection, Dict, Iterable, Iterator, List, NamedTuple, Optional

from pbsreset.toolkit.onhost import processes, supervisord, systemd
from pbsreset.toolkit.onhost.processes import Process


class Service(NamedTuple):
    manager: str
    control: List[str]
    """For supervisord, its last word is the configuration file."""
    user: Optional[str] = None
    """Who runs that supervisord."""
    name: str = ""

    def __str__(self) -> str:
        return f"{self.name} of {self.manager}"


class Invocation(NamedTuple):
    """How a service would run a daemon's program."""

    arguments: List[str]
    environment: Dict[str, str]
    user: str
    """Empty for the manager's own."""

    def option(self, flag: str) -> Optional[str]:
        """The value of a one-letter option, such as -f."""
        for word, following in zip(self.arguments, [*self.arguments[1:], ""]):
            if word.startswith(flag):
                return word[len(flag) :] or following
        return None


def _supervisord(service: Service) -> supervisord.Supervisord:
    return supervisord.Supervisord(service.control[-1], service.user)


def _units(services: Iterable[Service]) -> List[str]:
    return sorted({one.name for one in services if one.manager == systemd.NAME})


def _programs(services: Iterable[Service]) -> List[Service]:
    return list({str(one): one for one in services if one.manager == supervisord.NAME}.values())


def unit(service: Optional[Service]) -> Optional[systemd.Unit]:
    """The service's systemd unit. None if systemd does not run, or does not know it."""
    names = _units([service]) if service and systemd.is_init() else []
    return next(iter(systemd.show(names)), None)


def is_up(service: Service) -> Optional[bool]:
    """Whether it runs or is starting. None if the manager cannot be asked, or does not know it."""
    try:
        if service.manager == supervisord.NAME:
            return _supervisord(service).state(service.name) in supervisord.UP
        found = unit(service)
        return found.is_up() if found else None
    except OSError:
        return None


def start(services: Collection[Service], seconds: float) -> None:
    """Ask the managers to start these services. Their daemons may begin only later."""
    for program in _programs(services):
        _supervisord(program).order_start(program.name)
    if _units(services):
        systemd.start(_units(services), seconds)


@contextmanager
def stopping(services: Collection[Service], seconds: float) -> Iterator[None]:
    """Within the block the managers expect these to end, and so do not start them again."""
    known = [one for one in services if is_up(one) is not None]
    units, programs = _units(known), _programs(known)
    for program in programs:
        _supervisord(program).order_stop(program.name)
    if units:
        systemd.order_stop(units)
    yield
    systemd.await_stop(units, seconds)

    def late() -> List[str]:
        return [str(one) for one in programs if _supervisord(one).state(one.name) == "STOPPING"]

    processes.wait_for(lambda: not late(), seconds, lambda: f"{', '.join(late())} to stop")


def service_of_running(
    daemon: Process, everyone: Dict[int, Process], scripts: Collection[str]
) -> Optional[Service]:
    """A unit may start it through one of `scripts`. OSError if its manager does not answer."""
    return _program_of_running(daemon, everyone) or _unit_of_running(daemon, scripts)


def _ancestry(pid: int, everyone: Dict[int, Process]) -> List[Process]:
    found: List[Process] = []
    while pid in everyone and everyone[pid] not in found:
        found.append(everyone[pid])
        pid = everyone[pid].parent
    return found


def _service_under(boss: Process) -> Service:
    owner = processes.user_name(processes.owner(boss.pid))
    return Service(supervisord.NAME, [supervisord.file_of(boss)], owner)


def _program_of_running(daemon: Process, everyone: Dict[int, Process]) -> Optional[Service]:
    lineage = _ancestry(daemon.pid, everyone)
    boss = next(filter(supervisord.words_of, lineage[1:]), None)
    if boss is None:
        return None
    chain = lineage[: lineage.index(boss)]
    # supervisord's programs stay in its session; any other descendant was adopted or started from
    # a login. Also skip a program that pbsreset itself runs under, such as a CI agent: stopping
    # that would end much more than the daemon.
    has_left = any(one.session != boss.session for one in chain[1:] or chain)
    if has_left or chain[-1] in _ancestry(os.getpid(), everyone):
        return None
    service = _service_under(boss)
    try:
        listed = _supervisord(service).statuses()
    except OSError as error:
        raise OSError(
            f"it belongs to supervisord (pid {boss.pid}), which cannot be reached "
            f"({error}); {service.control[-1]} needs the sections [unix_http_server], "
            "[supervisorctl] and [rpcinterface:supervisor]"
        ) from None
    names = [name for name, status in listed.items() if status.pid == chain[-1].pid]
    return service._replace(name=names[0]) if names else None


def _unit_of_running(daemon: Process, scripts: Collection[str]) -> Optional[Service]:
    name = systemd.unit_of(daemon.pid)
    for found in systemd.show([name] if name else []):
        # Check that the unit starts this daemon. One started by hand is in, say, sshd's unit.
        if found.main_pid == daemon.pid or found.runs([daemon.name, *scripts]):
            return Service(systemd.NAME, [], name=found.name)
    return None


def program_of_dead(
    program: str, everyone: Dict[int, Process], is_ours: Callable[[Invocation], bool]
) -> Optional[Service]:
    """A program of a running supervisord that runs this file."""
    for boss in filter(supervisord.words_of, everyone.values()):
        if processes.owner(boss.pid) != os.geteuid() or processes.in_container(boss.pid):
            continue
        service, inherited = _service_under(boss), processes.environment(boss.pid) or {}
        with suppress(OSError):
            for name, (runs, *arguments), added, user in _supervisord(service).programs():
                is_it = runs == os.path.basename(program) or _same_file(runs, program)
                if is_it and is_ours(Invocation(arguments, {**inherited, **added}, user)):
                    for listed in _supervisord(service).statuses():
                        if listed.rpartition(":")[2] == name:
                            return service._replace(name=listed)
    return None


def unit_of_dead(
    program: str, scripts: Collection[str], is_ours: Callable[[Invocation], bool], by_hand: bool
) -> Optional[Service]:
    """A unit that would run this file, or one of the `scripts` that start all daemons.

    `by_hand` says that another of the daemons runs with no manager.
    """
    names = [os.path.basename(program), *scripts]
    found = []
    for one in systemd.units_that_mention(names) if os.geteuid() == 0 else ():
        is_in_use = one.is_enabled or one.state != "inactive"
        if one.runs(scripts):
            # A stop of that unit would also end the daemons that are outside it.
            is_it = one.is_up() or not by_hand
        else:
            is_free = not processes.read(one.main_pid)
            is_it = _same_file(one.program, program) and is_free and (is_in_use or not by_hand)
        if is_it and is_ours(Invocation(one.arguments, one.environment, one.user)):
            found.append((not is_in_use, one.name))
    return Service(systemd.NAME, [], name=min(found)[1]) if found else None


def _same_file(one: str, other: str) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)
