"""Finds, stops and starts the service units of the machine's systemd, through systemctl."""

import glob
import os
import re
import shlex
import subprocess
from contextlib import contextmanager, suppress
from typing import Collection, Dict, Iterator, List, NamedTuple, Optional, Sequence

from pbsreset.toolkit.onhost import processes, procfs

NAME = "systemd"

_ANSWER_SECONDS = 20.0
_UP = ("active", "activating", "reloading")
_UNIT_FOLDERS = [
    *(f"{top}/systemd/system" for top in ("/etc", "/run", "/usr/local/lib", "/usr/lib", "/lib")),
    "/run/systemd/generator*",
]
_PROPERTIES = (
    "Id,LoadState,ActiveState,UnitFileState,MainPID,KillMode,ControlGroup,User,ExecStart,"
    "Environment,EnvironmentFiles"
)
# The start of a cgroup's path, up to the first service. Its groups: that start, and the unit.
_SERVICE = re.compile(r"((?:/[^/]+\.slice)*/([^/]+\.service))(/|$)")
_COMMAND = re.compile(r"\bpath=(.*?) ; argv\[\]=(.*?) ; ")
_ASSIGNMENT = re.compile(r"^[ \t]*(\w+)[ \t]*=(.*)", re.M)


class Unit(NamedTuple):
    name: str
    state: str
    is_enabled: bool
    main_pid: int
    kills_all: bool
    """Whether its stop, or the end of its main process, kills every process in it."""
    cgroup: str
    user: str
    program: str
    arguments: List[str]
    environment: Dict[str, str]

    def is_up(self) -> bool:
        return self.state in _UP

    def runs(self, names: Collection[str]) -> bool:
        """Whether the file that it starts has one of these names."""
        return os.path.basename(self.program) in names


def _ask(*words: str, seconds: float = _ANSWER_SECONDS) -> str:
    try:
        done = subprocess.run(
            ["systemctl", "--no-ask-password", *words],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={"PATH": f"{os.environ.get('PATH', '')}:{os.defpath}".lstrip(":")},
            timeout=seconds,
        )
    except subprocess.TimeoutExpired:
        raise TimeoutError(f"timed out waiting for systemctl {' '.join(words)}") from None
    if done.returncode:
        raise OSError(f"systemctl {' '.join(words)}: {os.fsdecode(done.stderr).strip()[-400:]}")
    return os.fsdecode(done.stdout)


def is_init() -> bool:
    """Whether it runs this host. In a container, a unit in a cgroup's path is the machine's."""
    return procfs.read(1, "comm").strip() == NAME.encode()


def show(names: Sequence[str]) -> List[Unit]:
    """Those of these units that exist and are not masked. A pattern matches only loaded ones."""
    return parse(_ask("show", f"--property={_PROPERTIES}", "--", *names)) if names else []


def parse(shown: str) -> List[Unit]:
    found = []
    for record in shown.split("\n\n"):
        pairs = [line.partition("=")[::2] for line in record.split("\n")]
        values = dict(pairs)
        if values.get("LoadState") != "loaded":
            continue
        environment = dict(one.partition("=")[::2] for one in _words(values.get("Environment", "")))
        for file in (value.rpartition(" (")[0] for key, value in pairs if key.endswith("Files")):
            environment.update(_variables_in(file))
        command = _COMMAND.search(values.get("ExecStart", ""))
        program, line = command.groups() if command else ("", "")
        line = re.sub(r"\$\{?(\w+)\}?", lambda name: environment.get(name[1], ""), line)  # noqa: B023
        found.append(
            Unit(
                name=values["Id"],
                state=values["ActiveState"],
                is_enabled=values.get("UnitFileState", "").startswith("enabled"),
                main_pid=int(values.get("MainPID", 0)),
                kills_all=values.get("KillMode") in ("control-group", "mixed"),
                cgroup=values.get("ControlGroup", ""),
                user=values.get("User", ""),
                program=program,
                arguments=_words(line)[1:],
                environment=environment,
            )
        )
    return found


def _words(text: str) -> List[str]:
    try:
        return shlex.split(text)
    except ValueError:
        return text.split()


def _variables_in(pattern: str) -> Dict[str, str]:
    found: Dict[str, str] = {}
    for file in sorted(glob.glob(pattern)):
        with suppress(OSError):
            text = re.sub(r"\\\r?\n", "", os.fsdecode(procfs.content(file)))
            found.update((key, " ".join(_words(rest))) for key, rest in _ASSIGNMENT.findall(text))
    return found


def unit_of(pid: int) -> Optional[str]:
    """The service that the process is in, unless we are in it too."""

    def enclosing(one: int) -> Optional[str]:
        # Look in the hierarchy that systemd manages: a named one in version 1, or version 2's.
        paths = procfs.cgroup_paths(one)
        found = _SERVICE.match(paths.get("name=systemd", "")) or _SERVICE.match(paths.get("", ""))
        return found[2] if found else None

    theirs = enclosing(pid) if is_init() else None
    return theirs if theirs and theirs != enclosing(os.getpid()) else None


def units_that_mention(names: Collection[str]) -> List[Unit]:
    """Search the files, since systemctl lists no unit that is both disabled and stopped."""
    words = re.compile(
        rb"^\s*ExecStart\s*=.*\b(%s)\b" % os.fsencode("|".join(map(re.escape, names))), re.M
    )
    found = set()
    for folder in _UNIT_FOLDERS if is_init() else ():
        for file in glob.glob(f"{folder}/*.service") + glob.glob(f"{folder}/*.service.d/*.conf"):
            with suppress(OSError):
                if words.search(procfs.content(file)):
                    name = re.findall(r"[^/]+\.service", file)[0]
                    found.add(name.replace("@.", "@*."))
    return show(sorted(found))


def order_stop(names: Sequence[str]) -> None:
    """From now on systemd does not start them again. It does not wait for their end."""
    _ask("stop", "--no-block", "--", *names)


def await_stop(names: Sequence[str], seconds: float) -> None:
    late: List[str] = []

    def have_stopped() -> bool:
        left = [unit for unit in show(names) if unit.state not in ("inactive", "failed")]
        late[:] = [unit.name for unit in left]
        # Kill now what systemd would kill only after a timeout, and nothing else.
        doomed = [unit.name for unit in left if unit.kills_all and not unit.is_up()]
        if doomed:
            with suppress(OSError):
                _ask("kill", "--signal=KILL", "--", *doomed)
        return not left

    processes.wait_for(have_stopped, seconds, lambda: f"{', '.join(late)} to stop")


def start(names: Sequence[str], seconds: float) -> None:
    # This also clears the count of starts. By default systemd refuses the sixth in 10 s.
    with suppress(OSError):
        _ask("reset-failed", "--", *names)
    # A unit ignores a start while it counts as up, as it does until its own RestartSec is over.
    verb = "restart" if any(unit.is_up() for unit in show(names)) else "start"
    _ask(verb, "--", *names, seconds=seconds)


@contextmanager
def with_options(name: str, options: Sequence[str]) -> Iterator[None]:
    """Within the block, the unit starts its program with these options too."""
    commands = re.findall(r"^\s*ExecStart\s*=(.+)", _ask("cat", name).replace("\\\n", " "), re.M)
    folder = f"/run/systemd/system/{name}.d"
    file = f"{folder}/zz-pbsreset.conf"
    lines = ["[Service]", "ExecStart=", f"ExecStart={commands[-1]} {' '.join(options)}"]
    # The start itself removes the file too, in case this reset is killed.
    lines.append(f"ExecStartPost=-+/bin/rm -f {file}")
    os.makedirs(folder, 0o755, exist_ok=True)
    try:
        with open(file, "w") as drop_in:
            drop_in.write("\n".join([*lines, ""]))
        _ask("daemon-reload")
        # The file must last until the start: systemd reads a stopped unit from disk anew.
        yield
    finally:
        with suppress(FileNotFoundError):
            os.remove(file)
        with suppress(OSError):
            os.rmdir(folder)
        _ask("daemon-reload")
