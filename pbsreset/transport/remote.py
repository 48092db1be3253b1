"""Sends an `onhost` function to other hosts' Python, through ClusterShell."""

from __future__ import annotations

import json
import logging
import re
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, get_type_hints

from ClusterShell.Task import Task, task_self, task_terminate
from ClusterShell.Task import TimeoutError as TaskTimeout

from pbsreset.toolkit.onhost import receiver
from pbsreset.transport.commands import quiet_forks
from pbsreset.transport.deadline import Deadline
from pbsreset.transport.shapes import conform

# How many hosts are called at once, and how long each may take to accept the connection.
_FANOUT = 32
_CONNECT_SECONDS = 10
# Every host gets this long, so that a sound one is not written off at the end of some short wait.
_LEAST_SECONDS = 3.0
# ssh's exit status when it could not connect, and ClusterShell's when it could not run ssh.
_NOT_STARTED = 255
_HOST_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")
# Force UTF-8, since in the C locale Python 3.6 takes file names for ASCII. -S starts it sooner.
_PYTHON = ["env", "LC_ALL=C.UTF-8", "python3", "-I", "-S", "-"]
# Login scripts may print too, so the answer has a line of its own that starts with this.
_ANSWER = b"pbsreset-answer "

_Calls = Sequence[tuple[Callable[..., Any], Sequence[Any]]]
_log = logging.getLogger(__name__)


def call(
    calls: Mapping[str, _Calls], prefix: str | None, deadline: Deadline
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the result from each host that gave one, and the reason for each that did not."""
    # Wait half of the time left, so that hosts that hang leave time for the work on the others.
    seconds = max(deadline.remaining() / 2, _LEAST_SECONDS)
    failures = {host: "not a host name" for host in calls if not _HOST_NAME.fullmatch(host)}
    asked = [host for host in calls if host not in failures]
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
            _log.debug("calling %s on %s", calls[host][-1][0].__name__, host)
            worker.write(_program(calls[host]))
            worker.set_write_eof()
        with suppress(TaskTimeout), quiet_forks():
            task.resume(timeout=seconds)
        for host in asked:
            answer = _answer(task.key_buffer(host))
            if "result" in answer:
                results[host] = _typed(answer["result"], calls[host][-1][0])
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


def _typed(result: Any, function: Callable[..., Any]) -> Any:
    """As the function's annotation says. Without one that fits, it stays plain JSON."""
    with suppress(TypeError, NameError, KeyError):
        return conform(result, get_type_hints(function)["return"])
    return result


@cache
def _sources(package: str) -> dict[str, str]:
    return {
        f"{package}.{file.stem}": file.read_text(encoding="utf-8")
        for file in Path(sys.modules[package].__path__[0]).glob("[a-z]*.py")
    }


def _program(calls: _Calls) -> bytes:
    """Send the functions' own packages, and each `onhost` package that they may have imported."""
    packages = {function.__module__.rpartition(".")[0] for function, _ in calls}
    named_onhost = [name for name in list(sys.modules) if name.endswith(".onhost")]
    packages.update(name for name in named_onhost if hasattr(sys.modules[name], "__path__"))
    sources = {name: text for package in packages for name, text in _sources(package).items()}
    named = [(function.__module__, function.__name__, arguments) for function, arguments in calls]
    order = json.dumps([sources, named])
    return f"{sources[receiver.__name__]}\nserve({order!r}, {_ANSWER.decode()!r})\n".encode()
