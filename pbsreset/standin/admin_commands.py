"""qmgr -c and pbsnodes."""

import os
import re
import shlex
import sys
from getopt import getopt

from pbsreset.standin.job_commands import assignments, show
from pbsreset.standin.layout import BUILT_IN_RESOURCES, HOME
from pbsreset.standin.library import Library

_VERBS = ("create", "delete", "set", "unset", "list", "print", "import")
_KINDS = ("server", "queue", "node", "resource", "sched", "hook", "pbshook")
_COMPUTED = {"server_state", "server_host", "pbs_version", "total_jobs", "state_count", "jobs"}


def _spelt_out(short: str, words: tuple[str, ...]) -> str:
    for word in words:
        if word.startswith(short):
            return word
    raise ValueError(short)


def qmgr(server: Library, words: list[str]) -> int:
    verb, kind, rest = [*dict(getopt(words, "c:")[0])["-c"].split(None, 2), ""][:3]
    verb, kind, name = _spelt_out(verb, _VERBS), _spelt_out(kind, _KINDS), ""
    if kind != "server" and not (kind == "sched" and re.match(r"[\w.]+\s*[+-]?=", rest)):
        name, _, rest = rest.strip().partition(" ")
    try:
        if verb == "list":
            for found, row in server.statuses(kind, name, rest.replace(",", " ").split(), ""):
                show(f"{kind.replace('pbs', '').title()} {found}", row)
        elif verb == "print":
            for each in ("resource", "queue", "server") if kind == "server" else (kind,):
                _print(server, each, name)
        elif verb == "import":
            _import(server, kind, name, *shlex.split(rest))
        else:
            changes = [(key, operator or "=", value) for key, operator, value in assignments(rest)]
            server.manage(verb, kind, name, changes, "")
    except OSError as error:
        if "unauthorized to access hooks" in str(error):
            print(error.strerror, file=sys.stderr)
            return 0
        print(f"qmgr obj={name} svr=default: {error.strerror}", file=sys.stderr)
        print(f"qmgr: Error ({error.errno}) returned from server", file=sys.stderr)
        return 1 if verb in ("list", "print") else error.errno or 1
    return 0


def _print(server: Library, kind: str, asked: str) -> None:
    for name, row in server.statuses(kind, asked, [], ""):
        if kind == "resource" and name in BUILT_IN_RESOURCES:
            continue
        target = kind if kind == "server" else f"{kind} {name}"
        print("#\n# Set server attributes.\n#" if kind == "server" else f"create {target}")
        for key in [key for key in row if key not in _COMPUTED]:
            value = f'"{row[key]}"' if re.search(r"[\s,]", row[key]) else row[key]
            print(f"set {target} {key} = {value}")


def _import(server: Library, kind: str, name: str, content: str, encoding: str, path: str) -> None:
    copy = HOME / "server_priv" / "hooks" / "tmp" / f"qmgr{os.getpid()}"
    with open(0 if path == "-" else path, "rb") as source, open(copy, "wb") as target:
        target.write(source.read())
    changes = [("content-type", "=", content), ("input-file", "=", copy.name)]
    server.manage("import", kind, name, changes, "")
    copy.unlink()


def pbsnodes(server: Library, words: list[str]) -> int:
    pairs, names = getopt(words, "avor")
    operator = {"-o": "+=", "-r": "-="}.get(pairs[0][0] if pairs else "")
    try:
        for asked in names or [""]:
            for name, row in server.statuses("node", asked, [], ""):
                if operator:
                    server.manage("set", "node", name, [("state", operator, "offline")], "")
                else:
                    show(name, row, indent="     ")
    except OSError as error:
        sys.exit(f"pbsnodes: {error.strerror}")
    return 0
