"""Sends an `onhost` function to other hosts' Python, through ClusterShell."""

import json
import re
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from ClusterShell.Task import Task, task_self, task_terminate
from ClusterShell.Task import TimeoutError as TaskTimeout

from pbsreset import onhost
from pbsreset.core.deadline import Deadline

_FANOUT = 32
_CONNECT_SECONDS = 10
# A sound host is not written off just because it was asked at the end of some wait.
_LEAST_SECONDS = 3.0
_NOT_STARTED = 255
_HOST_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")
# In the C locale, Python 3.6 takes file names for ASCII. With -S it starts sooner.
_PYTHON = ["env", "LC_ALL=C.UTF-8", "python3", "-I", "-S", "-"]
# Login scripts may print too, so the answer has a line of its own that starts with this.
_ANSWER = b"pbsreset-answer "


def call(
    function: Callable[..., Any],
    arguments: Mapping[str, Sequence[Any]],
    prefix: str | None,
    deadline: Deadline,
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the result from each host that gave one, and the reason for each that did not."""
    # Hosts that hang, however many, must leave time to finish the work on the others.
    seconds = max(deadline.remaining() / 2, _LEAST_SECONDS)
    failures = {host: "not a host name" for host in arguments if not _HOST_NAME.fullmatch(host)}
    asked = [host for host in arguments if host not in failures]
    results = {}
    task: Task = task_self()
    try:
        task.set_default("stderr", True)
        task.set_info("fanout", _FANOUT)
        task.set_info("connect_timeout", int(min(_CONNECT_SECONDS, seconds)))
        for host in asked:
            if prefix is None:
                worker = task.shell(shlex.join(_PYTHON), nodes=host, tree=False)
            else:
                worker = task.shell("exec " + _prefixed(prefix, host), key=host)
            worker.write(_program(function, arguments[host]))
            worker.set_write_eof()
        with suppress(TaskTimeout):
            task.resume(timeout=seconds)
        for host in asked:
            answer = _answer(task.key_buffer(host))
            if "result" in answer:
                results[host] = answer["result"]
            else:
                failures[host] = answer.get("error") or _why_silent(task, host, seconds)
    finally:
        task_terminate()
    return results, failures


def _answer(output: bytes) -> dict[str, Any]:
    for line in output.splitlines():
        if line.startswith(_ANSWER):
            with suppress(ValueError):
                return dict(json.loads(line.removeprefix(_ANSWER)))
    return {}


def _why_silent(task: Task, host: str, seconds: float) -> str:
    try:
        code = task.key_retcode(host)
    except KeyError:
        return f"no answer within {seconds:.0f} s"
    if not code:
        return "no answer, though the command succeeded; it must pass on standard input and output"
    said: bytes = task.key_error(host).strip() or task.key_buffer(host).strip()
    if said:
        return said.splitlines()[-1].decode(errors="replace")
    return f"exit status {code}" + ("; is ssh installed?" if code == _NOT_STARTED else "")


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
