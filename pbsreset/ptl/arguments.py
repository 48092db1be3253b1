"""Sorts pbs_benchpress's arguments: which choose tests, and which say how to run them."""

from __future__ import annotations

import getopt
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from pbsreset.errors import UsageError

# As getopt takes them: a colon or an equals sign means that a value follows.
_CHOOSING = ("t:", "g:", "exclude=", "tags=", "eval-tags=", "follow-child")
_RUNNING = (
    *("l:", "F", "param-file=", "log-conf=", "min-pyver=", "max-pyver=", "verbose"),
    *("use-current-setup", "enable-nose-debug"),
)
_INFORMING = ("h", "i", "L", "version", "tags-info", "list-tags")
_OURS = (
    *("f:", "p:", "user-plugins=", "stop-on-failure"),
    *("tc-failure-threshold=", "cumulative-tc-failure-threshold="),
)
_IN_THE_FOLDER = "results and logs go to the folder of --results"
_REFUSED = {
    **dict.fromkeys(("o:", "db-name=", "db-type=", "db-access="), _IN_THE_FOLDER),
    **dict.fromkeys(("post-analysis-data=", "max-postdata-threshold="), _IN_THE_FOLDER),
    **dict.fromkeys(
        ("lcov-bin=", "lcov-data=", "lcov-out=", "lcov-nosrc", "lcov-baseurl=", "genhtml-bin="),
        "coverage data would go with the hosts",
    ),
    **dict.fromkeys(("repeat-count=", "repeat-delay="), "repeat the command instead"),
    "gen-ts-tree": "its files would go with the host",
    "timeout=": "pbsreset's own --timeout, before the --, limits each test",
}
# The parameters of -p that name hosts, and the beginnings of those that leave out reverts.
_HOST_ROLES = ("mom", "moms", "comm", "comms", "server", "servers")
_SKIPS_REVERTS = re.compile(r"skip-(setup|teardown)|(\w+-)?(revert|del)-")
_ALL = (*_CHOOSING, *_RUNNING, *_INFORMING, *_OURS, *_REFUSED)


@dataclass
class Arguments:
    choosing: list[str] = field(default_factory=list)
    """All words that choose tests, but for -f."""
    files: list[str] = field(default_factory=list)
    """Those of -f."""
    classes: list[str] = field(default_factory=list)
    """The classes that -t names. Empty if tests of other classes may be chosen too."""
    running: list[str] = field(default_factory=list)
    parameters: list[str] = field(default_factory=list)
    file_parameters: list[str] = field(default_factory=list)
    """Those in the file of --param-file."""
    plugins: list[str] = field(default_factory=list)
    only_informs: bool = False
    most_failures: int | None = None
    """The run ends after so many, counted over all hosts."""
    most_in_a_class: int | None = None

    @property
    def _parameter_names(self) -> set[str]:
        return {one.partition("=")[0].strip() for one in self.parameters + self.file_parameters}

    @property
    def named_hosts(self) -> list[str]:
        """Those that the parameters give a role, as in moms=HOST:HOST@CONF."""
        pairs = (one.partition("=") for one in self.parameters + self.file_parameters)
        lists = (hosts.split(":") for role, _, hosts in pairs if role.strip() in _HOST_ROLES)
        return [host.partition("@")[0].strip() for hosts in lists for host in hosts]

    @property
    def reverts_between_tests(self) -> bool:
        is_skipped = any(map(_SKIPS_REVERTS.match, self._parameter_names))
        return not (is_skipped or "--use-current-setup" in self.running)

    def for_a_run(self, plugins: Sequence[str], hosts: Sequence[str] = ()) -> list[str]:
        """All but the choice of tests. The user's own parameters go before those in `hosts`."""
        named = {name.rstrip("s") for name in self._parameter_names}
        added = [one for one in hosts if one.partition("=")[0].rstrip("s") not in named]
        parameters = [*self.parameters, *added]
        return [
            *self.running,
            *(["-p", ",".join(parameters)] if parameters else []),
            # Turn PTL's thresholds off. The runner counts, since it sees all hosts.
            "--tc-failure-threshold=0",
            "--cumulative-tc-failure-threshold=0",
            f"--user-plugins={','.join([*self.plugins, *plugins])}",
        ]


def parse(words: Sequence[str]) -> Arguments:
    short = [name for name in _ALL if len(name.rstrip(":")) == 1]
    try:
        pairs, rest = getopt.getopt(list(words), "".join(short), sorted({*_ALL} - {*short}))
    except getopt.GetoptError as error:
        raise UsageError(f"among pbs_benchpress's arguments, {error}") from None
    if rest:
        raise UsageError(f"pbs_benchpress takes no {rest[0]!r}; a class is chosen with -t NAME")
    found = Arguments()
    flags = dict(pairs)
    names = [name.strip() for name in flags.get("-t", "").split(",") if name.strip()]
    is_of_any_class = any(name.startswith("test_") and "." not in name for name in names)
    if not (is_of_any_class or flags.keys() & {"-g", "--follow-child"}):
        found.classes = [name.partition(".")[0] for name in names]
    for flag, value in pairs:
        name = next(one for one in _ALL if one.rstrip(":=") == flag.lstrip("-"))
        given = [flag, value] if name.endswith((":", "=")) else [flag]
        if name in _REFUSED:
            raise UsageError(f"{flag} does not go with pbsreset ptl: {_REFUSED[name]}")
        _check(flag, value)
        if name in _CHOOSING:
            found.choosing += given
        elif name in _RUNNING:
            found.running += given
            if flag == "--param-file":
                found.file_parameters = _parameters_in(os.path.expanduser(value))
        elif name in _INFORMING:
            found.only_informs = True
        elif flag == "-f":
            found.files = value.split(",")
        elif flag == "-p":
            found.parameters = value.split(",")
        elif flag == "--user-plugins":
            found.plugins = value.split(",")
        elif flag == "--stop-on-failure":
            found.most_failures = 1
        elif not value.isdecimal():
            raise UsageError(f"{flag} takes a whole number, not {value!r}")
        elif flag == "--tc-failure-threshold":
            found.most_in_a_class = int(value) or None
        else:
            found.most_failures = found.most_failures or int(value) or None
    return found


def _check(flag: str, value: str) -> None:
    """Refuse the values that pbs_benchpress ignores, or answers with a traceback."""
    if flag == "-f":
        for name in value.split(","):
            # Cut off a class, which nose takes after a colon.
            if not os.path.exists(os.path.expanduser(name.partition(":")[0])):
                raise UsageError(f"-f: there is no file {name!r}")
    elif flag in ("-t", "--exclude"):
        _check_names(flag, value)
    elif flag == "-g":
        _check_names(f"-g {value}", _first_line(flag, value))
    elif flag == "--param-file":
        _first_line(flag, os.path.expanduser(value))
    elif flag == "--log-conf":
        _first_line(flag, value)
    elif flag == "--eval-tags":
        try:
            compile(value.strip(), flag, "eval")
        except (SyntaxError, ValueError):
            raise UsageError(f"{flag} takes a Python expression, not {value!r}") from None


def _check_names(source: str, names: str) -> None:
    for name in names.split(","):
        if name.count(".") > 1:
            raise UsageError(f"{source}: {name.strip()!r} is not CLASS, CLASS.TEST or TEST")


def _parameters_in(path: str) -> list[str]:
    with open(path, errors="replace") as file:
        return [one for line in file if not line.startswith("#") for one in line.strip().split(",")]


def _first_line(flag: str, path: str) -> str:
    # Take only a plain file, since every host reads it again.
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        raise UsageError(f"{flag}: {path!r} is not a file that can be read")
    with open(path, errors="replace") as file:
        return file.readline()
