"""Finds out which service of supervisord or systemd a daemon is, if any."""

import os
import re
import shlex
from contextlib import suppress
from typing import Callable, Collection, Dict, Iterator, List, Optional, Tuple

from pbsreset.toolkit.onhost import files, managers, processes, users
from pbsreset.toolkit.onhost.managers import SUPERVISORD, SYSTEMD, Service
from pbsreset.toolkit.onhost.processes import Process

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
# The path up to the first unit, in the hierarchy that systemd keeps.
_UNIT = re.compile(r"^\d+:(?:name=systemd)?:((?:/[^/\n]+\.slice)*/([^/\n]+\.service))(/|$)", re.M)


def of_running(
    daemon: Process, everyone: Dict[int, Process], scripts: Collection[str]
) -> Optional[Service]:
    """`scripts` are those with which a unit may start it. OSError if its owner is out of reach."""
    return _program(daemon, everyone) or _unit(daemon, scripts)


def of_dead(
    program: str, everyone: Dict[int, Process], is_ours: Callable[[Dict[str, str]], bool]
) -> Optional[Service]:
    """A program of a running supervisord that runs this file. `is_ours` judges its environment."""
    for boss in filter(_supervisord_words, everyone.values()):
        if processes.owner(boss.pid) != os.geteuid() or processes.in_container(boss.pid):
            continue
        service, inherited = _reaching(boss), environment(boss.pid) or {}
        with suppress(OSError, ValueError):
            for name, runs, added in _configured(service.control[-1]):
                is_it = runs == os.path.basename(program) or _same_file(runs, program)
                if is_it and is_ours({**inherited, **added}):
                    for listed, _, _ in managers.programs(service):
                        if listed.rpartition(":")[2] == name:
                            return service._replace(name=listed)
    return None


def environment(pid: int) -> Optional[Dict[str, str]]:
    """None if it is not ours to see."""
    entries = (
        one.partition("=") for one in os.fsdecode(processes.raw_environment(pid)).split("\0")
    )
    found = {name: value for name, equals, value in entries if name and equals}
    return None if not found and processes.is_veiled(pid) else found


def _same_file(one: str, other: str) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)


def _lineage(pid: int, everyone: Dict[int, Process]) -> List[Process]:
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


def _program(daemon: Process, everyone: Dict[int, Process]) -> Optional[Service]:
    lineage = _lineage(daemon.pid, everyone)
    boss = next(filter(_supervisord_words, lineage[1:]), None)
    if boss is None:
        return None
    chain = lineage[: lineage.index(boss)]
    # A program stays in supervisord's session. What has left it was adopted, or is a login's. And
    # a program that pbsreset runs under, such as a CI agent, is more than the daemon.
    has_left = any(one.session != boss.session for one in chain[1:] or chain)
    if has_left or chain[-1] in _lineage(os.getpid(), everyone):
        return None
    service = _reaching(boss)
    try:
        listed = managers.programs(service)
    except OSError as error:
        raise OSError(
            f"it belongs to supervisord (pid {boss.pid}), which supervisorctl cannot reach "
            f"({error}); {service.control[-1]} needs the sections [unix_http_server], "
            "[supervisorctl] and [rpcinterface:supervisor]"
        ) from None
    for name, state, pid in listed:
        # Ask for the pid of a program that is starting, since the list leaves it out.
        pid = managers.ask(service, "pid", name) if state == "STARTING" else pid
        if pid == str(chain[-1].pid):
            return service._replace(name=name)
    return None


def _reaching(boss: Process) -> Service:
    """How to reach this supervisord. The last word of the command is its file."""
    words = _supervisord_words(boss) or [SUPERVISORD]
    began_in = processes.variable(processes.raw_environment(boss.pid), "PWD")
    folder = began_in or processes.link(boss.pid, "cwd") or "/"
    programs = os.path.join(folder, os.path.dirname(words[0]))
    given = [os.path.join(folder, name) for name in _FILE_OPTION.findall("\0".join(words))]
    usual = [name.format(programs=programs, folder=folder) for name in _USUAL_FILES]
    file = next(filter(os.path.exists, given + usual), usual[-1])
    command = os.path.join(programs, "supervisorctl")
    command = command if os.access(command, os.X_OK) else "supervisorctl"
    return Service(SUPERVISORD, [command, "-c", file], users.user_name(processes.owner(boss.pid)))


def _configured(file: str) -> Iterator[Tuple[str, str, Dict[str, str]]]:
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


def _unit(daemon: Process, scripts: Collection[str]) -> Optional[Service]:
    found, ours = _UNIT.search(_cgroups(daemon.pid)), _UNIT.search(_cgroups(os.getpid()))
    if not found or (ours and ours.group(1) == found.group(1)):
        return None
    service = Service(SYSTEMD, ["systemctl", "--no-ask-password"], name=found.group(2))
    try:
        is_main = managers.ask(service, "show", "--property=MainPID", service.name)
    except FileNotFoundError:
        # Take it for no unit: with no systemctl, the cgroup is the container's, on its machine.
        return None
    # Require that the unit starts it: one started by hand lies in another, such as sshd's.
    is_its_own = is_main == f"MainPID={daemon.pid}" or runs_script(service, [daemon.name, *scripts])
    return service if is_its_own else None


def runs_script(service: Service, names: Collection[str]) -> bool:
    """Whether it is a unit that starts a program of one of these names."""
    if service.manager != SYSTEMD:
        return False
    said = managers.ask(service, "show", "--property=ExecStart", service.name)
    return any(os.path.basename(path) in names for path in re.findall(r"\bpath=(\S+)", said))


def _cgroups(pid: int) -> str:
    return files.text(f"/proc/{pid}/cgroup")
