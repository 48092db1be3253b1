"""Becomes pbs_benchpress on an isolated host, once the runner says with which arguments.

It first imports the modules that its own arguments name, while PBS is still starting.
"""

from __future__ import annotations

import importlib
import importlib.util
import json
import os
import runpy
import socket
import sys
from contextlib import suppress

from pbsreset.ptl.results import CHANNEL_VARIABLE


def _import_as_tests(tree: str) -> None:
    """Make `from tests.functional import *` mean this tree, whatever its folder is called."""
    if os.path.exists(file := os.path.join(tree, "__init__.py")):
        spec = importlib.util.spec_from_file_location("tests", file)
        assert spec and spec.loader
        sys.modules["tests"] = package = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(package)


def main() -> None:
    # Leave any error to pbs_benchpress's own import, when there is a log to write it to.
    with suppress(Exception):
        for module in sys.argv[1:]:
            importlib.import_module(module)
    descriptor = os.environ[CHANNEL_VARIABLE]
    channel = socket.socket(fileno=int(descriptor))
    for standard, stream in enumerate(socket.recv_fds(channel, 1, 2)[1], 1):
        os.dup2(stream, standard)
        os.close(stream)
    with channel.makefile("rb") as lines:
        order = json.loads(lines.readline())
    channel.detach()
    os.environ.clear()
    os.environ.update({**order["environment"], CHANNEL_VARIABLE: descriptor})
    os.chdir(order["folder"])
    _import_as_tests(order["tree"])
    sys.argv = order["words"]
    sys.path[0] = os.path.dirname(sys.argv[0])
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
