"""Sorts pbs_benchpress's arguments: which choose tests, and which say how to run them."""

from __future__ import annotations

import getopt
from collections.abc import Sequence
from dataclasses import dataclass, field

from pbsreset.errors import UsageError

# As getopt takes them: a colon or an equals sign means that a value follows.
_CHOOSING = ("f:", "t:", "g:", "exclude=", "tags=", "eval-tags=", "follow-child")
_RUNNING = (
    *("l:", "F", "param-file=", "log-conf=", "min-pyver=", "max-pyver=", "verbose"),
    *("tc-failure-threshold=", "use-current-setup", "enable-nose-debug"),
)
_INFORMING = ("h", "i", "L", "version", "tags-info", "list-tags", "gen-ts-tree")
_OURS = ("p:", "user-plugins=", "stop-on-failure", "cumulative-tc-failure-threshold=")
_IN_THE_FOLDER = "results and logs go to the folder of --results"
_REFUSED = {
    **dict.fromkeys(("o:", "db-name=", "db-type=", "db-access="), _IN_THE_FOLDER),
    **dict.fromkeys(("post-analysis-data=", "max-postdata-threshold="), _IN_THE_FOLDER),
    **dict.fromkeys(
        ("lcov-bin=", "lcov-data=", "lcov-out=", "lcov-nosrc", "lcov-baseurl=", "genhtml-bin="),
        "coverage data would go with the hosts",
    ),
    **dict.fromkeys(("repeat-count=", "repeat-delay="), "repeat the command instead"),
    "timeout=": "pbsreset's own --timeout, before the --, limits each test",
}
_ALL = (*_CHOOSING, *_RUNNING, *_INFORMING, *_OURS, *_REFUSED)
# pbs_benchpress refuses "no limit" for all failures together unless each class has none either.
_NO_LIMIT = 10**9


@dataclass
class Arguments:
    choosing: list[str] = field(default_factory=list)
    running: list[str] = field(default_factory=list)
    parameters: list[str] = field(default_factory=list)
    plugins: list[str] = field(default_factory=list)
    only_informs: bool = False
    most_failures: int | None = None
    """The run ends after so many, counted over all hosts."""

    def for_a_run(self, plugins: Sequence[str], moms: Sequence[str] = ()) -> list[str]:
        """All but the choice of tests. `moms` is for a user who has not named any."""
        parameters = list(self.parameters)
        if moms[1:] and not any(one.strip().startswith(("mom=", "moms=")) for one in parameters):
            parameters.append("moms=" + ":".join(moms))
        return [
            *self.running,
            *(["-p", ",".join(parameters)] if parameters else []),
            f"--cumulative-tc-failure-threshold={_NO_LIMIT}",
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
    for flag, value in pairs:
        name = next(one for one in _ALL if one.rstrip(":=") == flag.lstrip("-"))
        given = [flag, value] if name.endswith((":", "=")) else [flag]
        if name in _REFUSED:
            raise UsageError(f"{flag} does not go with pbsreset ptl: {_REFUSED[name]}")
        if name in _CHOOSING:
            found.choosing += given
        elif name in _RUNNING:
            found.running += given
        elif name in _INFORMING:
            found.only_informs = True
        elif flag == "-p":
            found.parameters = value.split(",")
        elif flag == "--user-plugins":
            found.plugins = value.split(",")
        elif flag == "--stop-on-failure":
            found.most_failures = 1
        elif value.isdecimal():
            found.most_failures = found.most_failures or int(value) or None
        else:
            raise UsageError(f"{flag} takes a whole number, not {value!r}")
    return found
