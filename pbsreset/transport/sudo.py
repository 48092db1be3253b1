"""Runs pbsreset's own code as root, through `sudo -n`, for a caller that stays an ordinary user.

sudo is run once. The root process that it starts serves every later call over a socket, and ends
when the caller does. sudo_main.py is that far end.
"""

from __future__ import annotations

import json
import os
import shutil
import site
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from itertools import count
from multiprocessing.connection import Connection, Listener
from pathlib import Path
from typing import Any, TypeVar, cast

import psutil

from pbsreset.errors import Refused, ResetFailed

Result = TypeVar("Result")

IDENTITY = ("HOME", "USER", "LOGNAME", "SHELL", "MAIL", "SUDO_USER", "SUDO_UID", "SUDO_GID")
"""The variables that stay as sudo sets them. All others are the caller's."""

# Puts back the environment that sudo has dropped. It comes in a file, since arguments are public.
_RESTORE_ENVIRONMENT = (
    "import json, os, sys; _, file, *words = sys.argv; given = json.load(open(file)); "
    "os.unlink(file); os.execve(words[0], words, {**os.environ, **given})"
)
_RUN_MODULE = (
    "import sys; sys.path[:] = sys.argv.pop(1).split(':'); "
    "import runpy; runpy.run_module(sys.argv.pop(1), run_name='__main__')"
)


class Runner:
    """Calls functions in this process."""

    def call(self, function: Callable[..., Result], /, *arguments: Any, **named: Any) -> Result:
        return function(*arguments, **named)

    def entered(
        self,
        function: Callable[..., AbstractContextManager[Result]],
        /,
        *arguments: Any,
        **named: Any,
    ) -> AbstractContextManager[Result]:
        return function(*arguments, **named)


class RootRunner(Runner):
    """Calls functions in a root process. They, their arguments and their results are pickled."""

    def __init__(self) -> None:
        self._connection = _start_root_process()
        self._numbers = count()
        self._turn = threading.Lock()

    def call(self, function: Callable[..., Result], /, *arguments: Any, **named: Any) -> Result:
        return cast(Result, self._ask("call", function, arguments, named))

    @contextmanager
    def entered(
        self,
        function: Callable[..., AbstractContextManager[Result]],
        /,
        *arguments: Any,
        **named: Any,
    ) -> Iterator[Result]:
        """The context is left at the end of the block, or when this process dies."""
        key = next(self._numbers)
        try:
            yield self._ask("enter", key, function, arguments, named)
        finally:
            self._ask("leave", key)

    def close(self) -> None:
        self._connection.close()

    def _ask(self, verb: str, *arguments: Any) -> Any:
        with self._turn:
            number, answered = next(self._numbers), None
            try:
                self._connection.send((number, _environment(), _current_folder(), verb, arguments))
                # Pass over the replies to earlier calls, which were interrupted on this side.
                while answered != number:
                    answered, error, result = self._connection.recv()
            except (EOFError, OSError):
                _root_runner.cache_clear()
                raise ResetFailed("the process that sudo started has gone") from None
        if error:
            raise error
        return result


def runner(sudo: bool) -> Runner:
    """With `sudo`, the one root process of this process, unless this one is root's already."""
    return _root_runner() if sudo and os.geteuid() else Runner()


@cache
def _root_runner() -> RootRunner:
    made = RootRunner()
    # A forked child must neither use the socket nor keep it open after this process has died.
    os.register_at_fork(after_in_child=made.close)
    os.register_at_fork(after_in_child=_root_runner.cache_clear)
    return made


def python_command(module: str, *arguments: str) -> list[str]:
    """Like `python -m`, with this process's import path, and writing no bytecode."""
    path = ":".join(map(os.path.abspath, sys.path))
    return [sys.executable, "-B", "-c", _RUN_MODULE, path, module, *arguments]


def run_as_root(words: Sequence[str]) -> int:
    """Run a command with the caller's environment and terminal, and return its exit code."""
    if not shutil.which("sudo"):
        raise Refused("--sudo needs the program sudo, which is not installed")
    with _private_folder() as folder:
        file = Path(folder, "environment")
        file.write_text(json.dumps(_environment()))
        python = [sys.executable, "-ISBc", _RESTORE_ENVIRONMENT, str(file)]
        process = psutil.Popen(["sudo", "-n", "--", *python, *words])
        try:
            code = process.wait()
        except KeyboardInterrupt:
            # Let it put back what it switched off. Ctrl-C has reached it already; a kill has not.
            with suppress(psutil.Error):
                process.terminate()
            code = process.wait()
        if file.exists():
            raise Refused(
                f"--sudo is set, but `sudo -n` would not run {sys.executable} as root; "
                "run `sudo -v` first, or allow it without a password (which grants root)"
            )
        return cast(int, code)


def _start_root_process() -> Connection[Any, Any]:
    with _private_folder() as folder, Listener(f"{folder}/socket") as listener:
        # It connects and detaches, so sudo ends at once and does not hold on to the terminal.
        if code := run_as_root(python_command("pbsreset.transport.sudo_main", f"{folder}/socket")):
            raise ResetFailed(f"the process that sudo started exited with {code}")
        return listener.accept()


def _private_folder() -> tempfile.TemporaryDirectory[str]:
    # Not in TMPDIR, which may be too long for a socket's path, or on a share closed to root.
    return tempfile.TemporaryDirectory(prefix="pbsreset-", dir="/tmp")


def _current_folder() -> str:
    """A test may end in a folder that it has deleted."""
    with suppress(FileNotFoundError):
        return os.getcwd()
    return "/"


def _environment() -> dict[str, str]:
    """The caller's, without what would make root write in the caller's home."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if name not in IDENTITY and not name.startswith("XDG_")
    }
    path = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"
    return kept | {"PATH": path, "PYTHONUSERBASE": site.getuserbase()}
