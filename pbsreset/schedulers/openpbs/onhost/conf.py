"""Reads pbs.conf, and never executes it."""

import os
import re
import shlex
from functools import lru_cache
from typing import Dict, NamedTuple, Optional, Set, Tuple

from pbsreset.toolkit.onhost import files

_LARGEST_BYTES = 1 << 20
_ASSIGNMENT = re.compile(r"(?:export\s+)?(PBS_\w+)\s*=\s*(.*)", re.IGNORECASE | re.ASCII)
_OLD_SERVER = "PBS_DEFAULT"
_REQUIRED = ("PBS_EXEC", "PBS_HOME", "PBS_SERVER")
# The settings that pbsreset reads. Shell syntax in any other is no error.
_USED = re.compile(
    "PBS_(EXEC|HOME|MOM_HOME|SERVER|SERVER_HOST_NAME|PRIMARY|SECONDARY|START_.*|TMPDIR|LEAF_NAME)$"
)
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class Conf(NamedTuple):
    path: str
    values: Dict[str, str]
    overrides: Dict[str, str]
    """What PBS's own parser would not take from the file, and so gets through the environment."""

    @property
    def exec_dir(self) -> str:
        return self.values["PBS_EXEC"]

    @property
    def library_dir(self) -> str:
        """lib64 on SUSE, and otherwise lib."""
        folders = [f"{self.exec_dir}/{name}" for name in ("lib", "lib64")]
        return next((one for one in folders if os.path.lexists(f"{one}/libpbs.so.0")), folders[0])

    @property
    def home(self) -> str:
        return os.path.realpath(self.values["PBS_HOME"])

    @property
    def mom_home(self) -> str:
        return os.path.realpath(self.values.get("PBS_MOM_HOME") or self.values["PBS_HOME"])

    @property
    def server(self) -> str:
        return self.values["PBS_SERVER"].partition(":")[0]

    @property
    def server_host(self) -> str:
        return self.values.get("PBS_SERVER_HOST_NAME") or self.server

    def is_owner(self) -> bool:
        """Whether we are root, or the ordinary user who owns a private installation."""
        place = self.home if os.path.exists(self.home) else self.path
        return os.geteuid() in (0, os.stat(place).st_uid)

    def starts(self, daemon: str) -> bool:
        """For SERVER, SCHED, COMM or MOM."""
        return re.match("0*[1-9]", self.values.get("PBS_START_" + daemon, "")) is not None

    def client_environment(self) -> Dict[str, str]:
        return {"PATH": _SYSTEM_PATH, "PBS_CONF_FILE": self.path, **self.overrides}


def load() -> Conf:
    path = os.path.abspath(os.environ.get("PBS_CONF_FILE") or "/etc/pbs.conf")
    with open(path, "rb") as file:
        content = file.read(_LARGEST_BYTES + 1)
    if len(content) > _LARGEST_BYTES or b"\0" in content:
        raise OSError(f"{path} is not a pbs.conf: it is binary, UTF-16 or over 1 MB")
    given = tuple((key, os.environ[key]) for key in os.environ if key.startswith("PBS_"))
    return _parsed(path, content, given)


@lru_cache(maxsize=1)
def _parsed(path: str, content: bytes, given: Tuple[Tuple[str, str], ...]) -> Conf:
    return parse(path, content.decode("utf-8", "surrogateescape"), dict(given))


def parse(path: str, text: str, environment: Dict[str, str]) -> Conf:
    """PBS's commands take KEY=value literally, while its scripts read the file as shell.

    Quotes, comments and `export` mean what they look like. Two lines that the two would settle
    differently are an error.
    """
    given = {key: value for key, value in environment.items() if key.startswith("PBS_") and value}
    given = {key: value for key, value in given.items() if not re.match("PBS_(O_|JOB)", key)}
    if _OLD_SERVER in given:
        given.setdefault("PBS_SERVER", given.pop(_OLD_SERVER))
    values: Dict[str, str] = {}
    literal: Set[str] = set()
    for number, line in enumerate(re.split("\r\n|\r|\n", text), 1):
        found = _ASSIGNMENT.match(line.lstrip("\ufeff").strip())
        if not found:
            continue
        key, value = found.group(1).upper(), _unquoted(found.group(2))
        is_literal = line.rstrip() == f"{key}={value}"
        key = "PBS_SERVER" if key == _OLD_SERVER else key
        if _USED.match(key) and key not in given:
            if value is None:
                raise OSError(f"{path}, line {number}: {key} needs a shell; write its value out")
            if not is_literal and values.get(key, value) != value:
                raise OSError(
                    f"{path}, line {number}: {key} is set twice, and PBS's commands and scripts "
                    "would disagree on its value; keep one line"
                )
        if value is not None:
            values[key] = value
            (literal.add if is_literal else literal.discard)(key)
    overrides = {key: value for key, value in values.items() if key not in literal}
    values.update(given)
    overrides.update(given)
    for key in _REQUIRED:
        if not values.get(key):
            raise OSError(f"{path} does not set {key}")
    for key in ("PBS_EXEC", "PBS_HOME", "PBS_MOM_HOME"):
        if values.get(key) and not os.path.isabs(values[key]):
            raise OSError(f"{key} must be an absolute path, not {values[key]!r} (see {path})")
    return Conf(path, values, overrides)


def _unquoted(raw: str) -> Optional[str]:
    """None if only running a shell could tell."""
    quoted = re.match(r"""('[^']*'|"[^"$`]*")\s*;?(\s+#.*)?$""", raw)
    if quoted:
        try:
            return "".join(shlex.split(quoted.group(1)))
        except ValueError:
            return None
    bare = re.sub(r"(^|\s+)#.*", "", raw)
    return None if re.search(r"""[$`'"\\;&|<>()]""", bare) else bare


def version(settings: Conf) -> str:
    return version_in(settings.exec_dir)


def version_in(exec_dir: str) -> str:
    """Read from a script's text, which is quicker than starting a command."""
    script = files.text(f"{exec_dir}/libexec/pbs_habitat")
    found = re.search(r"^PBS_VERSION=['\"]?([\w.+-]+)", script, re.MULTILINE)
    return found.group(1) if found else "unknown"
