"""Where each of the stand-in's programs begins.

The tests start thousands, and most of a command's time goes on imports. So keep those few, here
and in the modules that the commands use.
"""

from __future__ import annotations

import os
import sys
from getopt import GetoptError
from importlib import import_module

from pbsreset.standin import tags
from pbsreset.standin.layout import ROOT, SERVER
from pbsreset.standin.library import Library

_CANNOT_CONNECT = "{name}: cannot connect to server {server} (errno=15010)"
_SERVER_DOWN = {
    "qstat": (255, _CANNOT_CONNECT),
    "qdel": (162, "Couldn't connect to cluster: {server}"),
    "qmgr": (3, "qmgr: cannot connect to server "),
    "pbsnodes": (1, "pbsnodes: cannot connect to server {server}, error=15010"),
    "pbs_rstat": (162, "pbs_rstat: cannot connect to server (errno=15010)"),
}


def main(module: str, name: str, *words: str) -> int | str | None:
    os.umask(0o022)
    if not tags.is_worn_here(ROOT, tags.JOB):
        tags.wear(ROOT, tags.PROGRAM)
    function = getattr(import_module(f"pbsreset.standin.{module}"), name)
    if not module.endswith("_commands"):
        function(list(words))
        return 0
    server = Library()
    try:
        server.connect()
    except OSError as error:
        code, text = _SERVER_DOWN.get(name, (162, _CANNOT_CONNECT))
        print(error.strerror, text.format(name=name, server=SERVER), sep="\n", file=sys.stderr)
        return code
    try:
        return int(function(server, list(words))) % 256
    except OSError as error:
        print(f"{name}: {error.strerror}", file=sys.stderr)
        return (error.errno or 1) % 256
    except (GetoptError, LookupError, ValueError, TypeError) as error:
        return f"{name}: the stand-in does not understand this command ({error!r})"
