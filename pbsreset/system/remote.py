"""Sends an `onhost` function to other hosts' Python, through ClusterShell."""

import json
import re
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from ClusterShell.Task import Task, task_self

from pbsreset import onhost
from pbsreset.core.deadline import Deadline

_FANOUT = 32
_CONNECT_SECONDS = 10
_HOST_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")
_PYTHON = ["python3", "-I", "-"]
# Login scripts may print too, so the answer has a line of its own that starts with this.
_ANSWER = b"pbsreset-answer "


def call(
    function: Callable[..., Any],
    arguments: Mapping[str, Sequence[Any]],
    prefix: str | None,
    deadline: Deadline,
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the result from each host that gave one, and the reason for each that did not."""
    # A host that hangs must leave time to finish the work on the others.
    seconds = max(deadline.remaining() / 2, 0.1)
    task: Task = task_self()
    task.set_info("fanout", _FANOUT)
    task.set_info("connect_timeout", max(1, int(min(_CONNECT_SECONDS, seconds))))
    failures = {host: "not a host name" for host in arguments if not _HOST_NAME.fullmatch(host)}
    asked = [host for host in arguments if host not in failures]
    try:
        for host in asked:
            if prefix is None:
                worker = task.shell(shlex.join(_PYTHON), nodes=host, timeout=seconds, tree=False)
            else:
                worker = task.shell("exec " + _prefixed(prefix, host), key=host, timeout=seconds)
            worker.write(_program(function, arguments[host]))
            worker.set_write_eof()
        task.resume()
        outputs = {host: bytes(task.key_buffer(host)).splitlines() for host in asked}
        late = set(task.iter_keys_timeout())
    except BaseException:
        task.abort()
        raise
    results = {}
    for host, lines in outputs.items():
        answers = [json.loads(line[len(_ANSWER) :]) for line in lines if line.startswith(_ANSWER)]
        if answers and "result" in answers[-1]:
            results[host] = answers[-1]["result"]
        elif answers:
            failures[host] = answers[-1]["error"]
        elif host in late:
            failures[host] = f"no answer within {seconds:.0f} s"
        else:
            failures[host] = lines[-1].decode(errors="replace").strip() if lines else "no answer"
    return results, failures


def _prefixed(prefix: str, host: str) -> str:
    words = shlex.split(prefix if "{host}" in prefix else prefix + " {host}")
    return shlex.join([word.replace("{host}", host) for word in words] + _PYTHON)


@cache
def _sources(module: str) -> dict[str, str]:
    """The text of the shared `onhost` package, and of the one that holds this module."""
    packages = {onhost.__name__, module.rpartition(".")[0]}
    return {
        f"{package}.{file.stem}": file.read_text(encoding="utf-8")
        for package in packages
        for file in Path(sys.modules[package].__path__[0]).glob("[a-z]*.py")
    }


def _program(function: Callable[..., Any], arguments: Sequence[Any]) -> bytes:
    sources = _sources(function.__module__)
    order = json.dumps([sources, function.__module__, function.__name__, arguments])
    receiver = sources[f"{onhost.__name__}.receiver"]
    return f"{receiver}\nserve({order!r}, {_ANSWER.decode()!r})\n".encode()
