"""Runs pbsreset's own code as root, through `sudo -n`, for a caller that stays an ordinary user.

sudo is run once, and one channel to the root process serves every later call. Calls are pickled.
That gives the caller nothing new, since sudo already lets it run any Python as root, and no other
process can reach the channel.
"""

from __future__ import annotations

import atexit
import json
import os
import pickle
import shutil
import signal
import site
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import Any, TypeVar, cast

from pbsreset.errors import Message, Option, PbsResetError, Refused, ResetFailed
from pbsreset.transport import far_end
from pbsreset.transport.channel import CallFailed, Channel, ChannelLost, own_python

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
        self._keys = count()
        self._turn = threading.Lock()
        with _through_sudo(own_python("pbsreset-root")) as command, ExitStack() as on_failure:
            self._channel = Channel(command, pickle, shares_session=True)
            on_failure.callback(self.close)
            self._channel.call(_prepare)
            on_failure.pop_all()

    def call(self, function: Callable[..., Result], /, *arguments: Any, **named: Any) -> Result:
        work = partial(function, *arguments, **named)
        with self._turn:
            try:
                error, result = self._channel.call(_run, _environment(), _current_folder(), work)
            except CallFailed as failure:
                raise ResetFailed(f"in the process that sudo started: {failure}") from None
            except ChannelLost:
                self.close()
                _root_runner.cache_clear()
                raise ResetFailed("the process that sudo started has gone") from None
        if error:
            raise error
        return cast(Result, result)

    @contextmanager
    def entered(
        self,
        function: Callable[..., AbstractContextManager[Result]],
        /,
        *arguments: Any,
        **named: Any,
    ) -> Iterator[Result]:
        """The context is left at the end of the block, or when this process dies."""
        key = next(self._keys)
        try:
            yield self.call(_enter, key, partial(function, *arguments, **named))
        finally:
            self.call(_leave, key)

    def close(self) -> None:
        self._channel.close()


def runner(sudo: bool) -> Runner:
    """With `sudo`, the one root process of this process, unless this one is root's already."""
    return _root_runner(os.getpid()) if sudo and os.geteuid() else Runner()


@cache
def _root_runner(owner: int) -> RootRunner:
    """Cached by pid, since a fork cannot use its parent's channel."""
    made = RootRunner()
    atexit.register(made.close)
    return made


def python_command(module: str, *arguments: str) -> list[str]:
    """Like `python -m`, with this process's import path, and writing no bytecode."""
    path = ":".join(map(os.path.abspath, sys.path))
    return [sys.executable, "-B", "-c", _RUN_MODULE, path, module, *arguments]


def run_as_root(words: Sequence[str]) -> int:
    """Run a command with the caller's environment and terminal, and return its exit code."""
    with _through_sudo(words) as command:
        process = subprocess.Popen(command)
        try:
            return process.wait()
        except KeyboardInterrupt:
            # Let it put back what it switched off. Ctrl-C has reached it already; a kill has not.
            with suppress(PermissionError):
                process.terminate()
            return process.wait()


@contextmanager
def _through_sudo(words: Sequence[str]) -> Iterator[list[str]]:
    """The command that runs `words` as root. Raises Refused if sudo has not run it by the end."""
    if not shutil.which("sudo"):
        raise Refused(Message(Option("sudo"), " needs the program sudo, which is not installed"))
    # Not in TMPDIR, which may be on a share that is closed to root.
    with tempfile.TemporaryDirectory(prefix="pbsreset-", dir="/tmp") as folder:
        file = Path(folder, "environment")
        file.write_text(json.dumps(_environment()))
        python = [sys.executable, "-ISBc", _RESTORE_ENVIRONMENT, str(file)]
        said = ""
        try:
            yield ["sudo", "-n", "--", *python, *words]
        except ChannelLost as error:
            if not file.exists():
                raise ResetFailed(f"the process that sudo started has ended: {error}") from None
            said = f" ({error})"
        # The command removes the file first of all.
        if file.exists():
            raise Refused(
                Message(
                    Option("sudo"),
                    f" is set, but `sudo -n` would not run {sys.executable} as root{said}; "
                    "run `sudo -v` first, or allow it without a password (which grants root)",
                )
            )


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


# The rest runs in the root process.

_contexts: dict[int, ExitStack] = {}


def _prepare() -> None:
    # Outlive the terminal, to tidy up after the caller. SIG_IGN would pass on to restarted daemons.
    signal.signal(signal.SIGHUP, lambda *_: None)
    far_end.owner.when_gone.append(_leave_all)


def _run(
    environment: dict[str, str], folder: str, work: Callable[[], object]
) -> tuple[PbsResetError | None, object]:
    """The error or the result of `work`, done with the caller's environment and current folder."""
    identity = {name: os.environ[name] for name in IDENTITY if name in os.environ}
    os.environ.clear()
    os.environ.update(environment | identity)
    with suppress(OSError):  # A home on a share may be closed to root.
        os.chdir(folder)
    try:
        return None, work()
    except PbsResetError as error:
        # Give it one of the public classes, since a subclass may not survive pickling.
        public = (one for one in type(error).__mro__ if one.__module__ == PbsResetError.__module__)
        plain = next(public)(str(error))
        plain.report = error.report
        return plain, None
    except Exception:
        return ResetFailed(f"in the process that sudo started:\n{traceback.format_exc()}"), None


def _enter(key: int, make: Callable[[], AbstractContextManager[Result]]) -> Result:
    return _contexts.setdefault(key, ExitStack()).enter_context(make())


def _leave(key: int) -> None:
    _contexts.pop(key, ExitStack()).close()


def _leave_all() -> None:
    with ExitStack() as stack:
        for context in _contexts.values():
            stack.push(context)
