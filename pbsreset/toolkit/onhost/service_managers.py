"""Finds the service of supervisord or systemd that owns a daemon, and starts or stops it."""

import os
import re
import shlex
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from typing import (
    Callable,
    Collection,
    Dict,
    Iterable,
    Iterator,
    List,
    Match,
    NamedTuple,
    Optional,
    Tuple,
)

from pbsreset.toolkit.onhost import processes, procfs
from pbsreset.toolkit.onhost.processes import Process

SUPERVISORD, SYSTEMD = "supervisord", "systemd"

_ANSWER_SECONDS = 20
_PATH = "/usr/local/bin:/usr/bin:/bin"
_PROGRAM_STATE = re.compile(r"^(\S+) +([A-Z]{5,})\b(?: +pid (\d+))?", re.M)
# States, in supervisord's words and then in systemd's.
_UP = ("STARTING", "RUNNING", "BACKOFF", "active", "activating", "reloading")
_ENDING = ("STOPPING", "deactivating")

# Where supervisord looks when it is given no file, in its order.
_USUAL_FILES = [
    "{programs}/../etc/supervisord.conf",
    "{programs}/../supervisord.conf",
    "{folder}/supervisord.conf",
    "{folder}/etc/supervisord.conf",
    "/etc/supervisord.conf",
    "/etc/supervisor/supervisord.conf",
]
_FILE_OPTION = re.compile(r"\0(?:-[ns]*c\0?|--conf\w*[\0=])([^\0]+)")
# The start of a cgroup's path, up to the first service. Its groups: that start, and the unit.
_UNIT = re.compile(r"((?:/[^/]+\.slice)*/([^/]+\.service))(/|$)")


class Service(NamedTuple):
    manager: str
    control: List[str]
    """The manager's command, to which a verb and the name are added."""
    user: Optional[str] = None
    """Who runs that command, so that root never runs another user's program or file."""
    name: str = ""

    def __str__(self) -> str:
        return f"{self.name} of {self.manager}"


def command_environment() -> Dict[str, str]:
    """For the managers' commands. It is the caller's, since supervisord's file may refer to it."""
    return {**os.environ, "PATH": os.environ.get("PATH") or _PATH}


def _send(service: Service, words: List[str]) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [*service.control, *words],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        cwd="/",
        env=command_environment(),
        preexec_fn=processes.switch_to(service.user),
    )


def ask(service: Service, *words: str) -> str:
    with _send(service, list(words)) as child:
        try:
            return os.fsdecode(child.communicate(timeout=_ANSWER_SECONDS)[0]).strip()
        except subprocess.TimeoutExpired:
            child.kill()
            raise TimeoutError(f"timed out waiting for {service.manager} to answer") from None


def supervisord_programs(service: Service) -> List[Tuple[str, str, str]]:
    """The name, state and pid of each program of a supervisord."""
    said = ask(service, "status")
    found = _PROGRAM_STATE.findall(said)
    if not found:
        raise OSError(said[-200:])
    return found


def state(service: Service) -> Optional[str]:
    """None if the manager cannot be asked, or does not know it."""
    try:
        if service.manager == SYSTEMD:
            said = ask(service, "is-active", service.name)
            return said if said.isalpha() else None
        return next(
            (now for name, now, _ in supervisord_programs(service) if name == service.name), None
        )
    except OSError:
        return None


def start_command(service: Service) -> List[str]:
    # A unit that has lost one of several daemons is still active, and would ignore a start.
    is_active = service.manager == SYSTEMD and state(service) in _UP
    return [*service.control, "reload-or-restart" if is_active else "start", service.name]


@contextmanager
def stopping(services: Iterable[Service], seconds: float) -> Iterator[None]:
    """Within the block the managers expect these to end, and so do not start them again."""
    services = list(services)

    def await_none_in(states: Collection[str]) -> None:
        def late() -> List[str]:
            return [str(one) for one in services if state(one) in states]

        processes.wait_for(lambda: not late(), seconds, lambda: f"{', '.join(late())} to stop")

    with ExitStack() as stack:
        for service in services:
            # Do not wait for the command, which returns only once the daemon has ended.
            order = stack.enter_context(_send(service, ["stop", service.name]))
            stack.callback(order.kill)
        await_none_in(_UP)
        yield
        for unit in (one for one in services if one.manager == SYSTEMD):
            # Kill the unit's remaining processes now. systemd would too, but only after a timeout.
            ask(unit, "kill", "--signal=KILL", unit.name)
        await_none_in((*_UP, *_ENDING))


def service_of_running(
    daemon: Process, everyone: Dict[int, Process], scripts: Collection[str]
) -> Optional[Service]:
    """A unit may start it through one of `scripts`. OSError if its manager does not answer."""
    return _supervisord_service(daemon, everyone) or _systemd_service(daemon, scripts)


def service_of_dead(
    program: str, everyone: Dict[int, Process], is_ours: Callable[[Dict[str, str]], bool]
) -> Optional[Service]:
    """A program of a running supervisord that runs this file. `is_ours` judges its environment."""
    for supervisord in filter(_supervisord_words, everyone.values()):
        if processes.owner(supervisord.pid) != os.geteuid() or processes.in_container(
            supervisord.pid
        ):
            continue
        service, inherited = _service_for(supervisord), processes.environment(supervisord.pid) or {}
        with suppress(OSError, ValueError):
            for name, runs, added in _configured_programs(service.control[-1]):
                is_it = runs == os.path.basename(program) or _same_file(runs, program)
                if is_it and is_ours({**inherited, **added}):
                    for listed, _, _ in supervisord_programs(service):
                        if listed.rpartition(":")[2] == name:
                            return service._replace(name=listed)
    return None


def _same_file(one: str, other: str) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)


def _ancestry(pid: int, everyone: Dict[int, Process]) -> List[Process]:
    found: List[Process] = []
    while pid in everyone and everyone[pid] not in found:
        found.append(everyone[pid])
        pid = everyone[pid].parent
    return found


def _supervisord_words(process: Process) -> List[str]:
    """Its command line, from its own name on. Empty if it is no supervisord."""
    may_be = process.name.startswith((SUPERVISORD, "python"))
    words = processes.arguments(process.pid) if may_be else []
    # The name comes after the interpreter and at most one option of that.
    named = [at for at, word in enumerate(words[:3]) if os.path.basename(word) == SUPERVISORD]
    return words[named[0] :] if named else []


def _supervisord_service(daemon: Process, everyone: Dict[int, Process]) -> Optional[Service]:
    lineage = _ancestry(daemon.pid, everyone)
    supervisord = next(filter(_supervisord_words, lineage[1:]), None)
    if supervisord is None:
        return None
    chain = lineage[: lineage.index(supervisord)]
    # supervisord's programs stay in its session; any other descendant was adopted or started from
    # a login. Also skip a program that pbsreset itself runs under, such as a CI agent: stopping
    # that would end much more than the daemon.
    has_left = any(one.session != supervisord.session for one in chain[1:] or chain)
    if has_left or chain[-1] in _ancestry(os.getpid(), everyone):
        return None
    service = _service_for(supervisord)
    try:
        listed = supervisord_programs(service)
    except OSError as error:
        raise OSError(
            f"it belongs to supervisord (pid {supervisord.pid}), which supervisorctl cannot reach "
            f"({error}); {service.control[-1]} needs the sections [unix_http_server], "
            "[supervisorctl] and [rpcinterface:supervisor]"
        ) from None
    for name, state, pid in listed:
        # Ask for the pid of a program that is starting, since the list leaves it out.
        pid = ask(service, "pid", name) if state == "STARTING" else pid
        if pid == str(chain[-1].pid):
            return service._replace(name=name)
    return None


def _service_for(supervisord: Process) -> Service:
    """The supervisorctl command for this supervisord. Its last word is the configuration file."""
    words = _supervisord_words(supervisord) or [SUPERVISORD]
    began_in = processes.variable(processes.raw_environment(supervisord.pid), "PWD")
    folder = began_in or processes.link(supervisord.pid, "cwd") or "/"
    programs = os.path.join(folder, os.path.dirname(words[0]))
    given = [os.path.join(folder, name) for name in _FILE_OPTION.findall("\0".join(words))]
    usual = [name.format(programs=programs, folder=folder) for name in _USUAL_FILES]
    file = next(filter(os.path.exists, given + usual), usual[-1])
    command = os.path.join(programs, "supervisorctl")
    command = command if os.access(command, os.X_OK) else "supervisorctl"
    return Service(
        SUPERVISORD, [command, "-c", file], processes.user_name(processes.owner(supervisord.pid))
    )


def _configured_programs(file: str) -> Iterator[Tuple[str, str, Dict[str, str]]]:
    """Each program's name, the file that it runs, and the variables that it is given."""
    import configparser  # Imported late: few hosts have a supervisord.
    import glob

    parser = configparser.RawConfigParser(strict=False, inline_comment_prefixes=(";", "#"))
    here = os.path.dirname(file)
    try:
        parser.read(file, "utf-8")
        for pattern in parser.get("include", "files", fallback="").split():
            found = glob.glob(os.path.join(here, pattern.replace("%(here)s", here)))
            parser.read(sorted(found), "utf-8")
    except configparser.Error as error:
        raise ValueError(error) from None
    for section in parser.sections():
        kind, _, name = section.partition(":")
        command = shlex.split(parser.get(section, "command", fallback=""))
        if kind == "program" and command:
            lists = (parser.get(one, "environment", fallback="") for one in (SUPERVISORD, section))
            pairs = re.findall(r"""(\w+)\s*=\s*("[^"]*"|'[^']*'|[^,\s]*)""", ",".join(lists))
            yield name, command[0], {key: value.strip("\"'") for key, value in pairs}


def _enclosing_unit(pid: int) -> Optional[Match[str]]:
    """Look in the hierarchy that systemd manages: a named one in version 1, or version 2's."""
    paths = procfs.cgroup_paths(pid)
    return _UNIT.match(paths.get("name=systemd", "")) or _UNIT.match(paths.get("", ""))


def _systemd_service(daemon: Process, scripts: Collection[str]) -> Optional[Service]:
    found, ours = _enclosing_unit(daemon.pid), _enclosing_unit(os.getpid())
    if not found or (ours and ours.group(1) == found.group(1)):
        return None
    service = Service(SYSTEMD, ["systemctl", "--no-ask-password"], name=found.group(2))
    try:
        is_main = ask(service, "show", "--property=MainPID", service.name)
    except FileNotFoundError:
        # Without systemctl we are in a container, and the unit is the outer machine's.
        return None
    # Check that the unit starts this daemon. One started by hand is in, say, sshd's unit.
    is_its_own = is_main == f"MainPID={daemon.pid}" or runs_script(service, [daemon.name, *scripts])
    return service if is_its_own else None


def runs_script(service: Service, names: Collection[str]) -> bool:
    """Whether it is a unit that starts a program of one of these names."""
    if service.manager != SYSTEMD:
        return False
    said = ask(service, "show", "--property=ExecStart", service.name)
    return any(os.path.basename(path) in names for path in re.findall(r"\bpath=(\S+)", said))
