"""The one way to call functions in another process: a lasting channel to another Python.

A channel is started by a command, which may begin with a prefix such as sudo, ssh or nsenter, and
talks over that command's standard input and output. The far end (far_end.py) tidies up and ends
when its input closes, so also when its owner is killed. Neither end starts a thread.

Mitogen does the same job, but costs too much here. With 0.3.54, the first call takes 250 ms of CPU
time over both ends, and a whole idle reset takes 50 ms. It also runs threads at both ends, and
both ends fork to start daemons.
"""

from __future__ import annotations

import marshal
import os
import select
import signal
import socket
import subprocess
import sys
import time
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import IO, Any

from pbsreset.transport import far_end

Call = tuple[Callable[..., Any], Sequence[Any]]
"""A module's function or class, and its arguments."""

ANY_PYTHON = ("env", "LC_ALL=C.UTF-8", "python3", "-ISBqi")
"""Starts a far end where pbsreset is not installed. It needs `sends_modules`.

It takes its program at the interactive prompt, since a program in an argument would need quoting
behind ssh and none behind `docker exec`. In the C locale, Python 3.6 takes file names for ASCII.
"""
_PROMPT = b">>> "
_SERVE = "from pbsreset.transport.far_end import serve; serve()"
# How long a command gets to end by itself, once its channel has closed.
_ENDING_SECONDS = 2.0
_CHUNK_BYTES = 1 << 18
_KEPT_ERROR_BYTES = 4096


def own_python(name: str) -> list[str]:
    """Starts a far end that can import whatever this process can. `name` shows in `ps`."""
    program = f"import sys; sys.path[:] = sys.argv[2:]; {_SERVE}"
    return [sys.executable, "-B", "-c", program, name, *map(os.path.abspath, sys.path)]


def bare_python(name: str, executable: str) -> list[str]:
    """Starts a far end sooner, with no site-packages, and without running pbsreset/__init__.py."""
    package = "sys.modules.setdefault('pbsreset', type(sys)('pbsreset'))"
    program = f"import sys; {package}.__path__ = sys.argv[2:]; {_SERVE}"
    return [executable, "-ISB", "-c", program, name, str(Path(__file__).parents[1])]


class CallFailed(Exception):
    """The function raised an error. The channel still works."""


class ChannelLost(Exception):
    """The command has ended. The message is its last line of output, or else its exit status."""


class Channel:
    """Makes one call at a time. A new call passes over the answer to one that was interrupted."""

    def __init__(
        self,
        command: Sequence[str],
        encoding: ModuleType,
        *,
        environment: Mapping[str, str] | None = None,
        folder: str | None = "/",
        sends_modules: bool = False,
        shares_session: bool = False,
        pass_fds: Sequence[int] = (),
    ) -> None:
        """Start the command, without waiting for it. Raises OSError if it cannot be run.

        `encoding` is json, marshal or pickle. Results are read with it and with no other, so the
        far end cannot choose. Only json is safe with a far end that somebody else may control.

        No signal from the terminal reaches the command. `shares_session` keeps it in the
        terminal's session all the same, to which sudo ties the password that it remembers.
        """
        self._encoding, self._sends_modules = encoding, sends_modules
        self._number = 0
        self._request = b""
        self._called_packages: set[str] = set()
        self._unsent = memoryview(_bootstrap() if sends_modules else b"")
        self._partial_line = bytearray()
        self._answers: list[tuple[str, bytes]] = []
        self._last_output = self._error_output = b""
        self._has_started = self._has_ended = False
        # Use a socket, since the user's other processes could open a pipe through /proc.
        self._socket, theirs = socket.socketpair()
        self._errors: IO[bytes] | None = None
        with theirs:
            try:
                self._process = subprocess.Popen(
                    command,
                    stdin=theirs.fileno(),
                    stdout=theirs.fileno(),
                    stderr=subprocess.PIPE,
                    bufsize=0,
                    cwd=folder,
                    env=environment,
                    pass_fds=pass_fds,
                    start_new_session=not shares_session,
                    preexec_fn=os.setpgrp if shares_session else None,
                )
            except BaseException:
                self._socket.close()
                raise
        self._errors = self._process.stderr
        self._socket.setblocking(False)
        _channels.add(self)
        self._write()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Waits without a limit, so it is for a function that keeps a deadline of its own."""
        self.send((function, arguments))
        return self.receive()

    def send(self, *calls: Call) -> None:
        """Begin a call. Of several, each result is the next one's first argument."""
        named = [(function.__module__, function.__name__, given) for function, given in calls]
        encoded = self._encoding.dumps(named)
        self._called_packages |= {module.rpartition(".")[0] for module, _, _ in named}
        self._number += 1
        self._answers.clear()
        self._request = far_end.pack(
            self._number,
            self._encoding.__name__,
            encoded.encode() if isinstance(encoded, str) else encoded,
        )
        # Hold it back while the far end is at its prompt, which would read ahead and swallow it.
        if self._has_started or not self._sends_modules:
            self._write(self._request)

    def receive(self) -> Any:
        """The call's next result. To limit the time, `wait` first."""
        wait([self], None)
        if not self._answers:
            raise ChannelLost(self._why_lost())
        kind, content = self._answers.pop(0)
        if kind == far_end.FAILURE:
            raise CallFailed(content.decode(errors="replace"))
        try:
            return self._encoding.loads(content)
        except (ValueError, RecursionError) as error:
            raise CallFailed(f"its answer cannot be read: {error}") from None

    def hang_up(self) -> None:
        """Have the far end tidy up and end. Its last results can still be received."""
        self._unsent = memoryview(b"")
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def close(self, seconds: float | None = _ENDING_SECONDS) -> None:
        """Hang up, and kill the command unless it ends within `seconds`."""
        try:
            if self._is_open():
                # Shut both ways, or a far end with much to say would wait for it to be read.
                with suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(seconds)
        finally:
            self.kill()

    def kill(self) -> None:
        """End the command and its process group at once, with no chance to tidy up."""
        try:
            if self._is_open() and self._process.returncode is None:
                # A command under sudo cannot be killed. It ends once it sees the closed channel.
                with suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
                    os.killpg(self._process.pid, signal.SIGKILL)
                    self._process.wait(_ENDING_SECONDS)
        finally:
            self._release()

    def _is_open(self) -> bool:
        """False in a fork too, whose parent still uses the command."""
        return self._socket.fileno() >= 0

    def _release(self) -> None:
        self._has_ended = True
        self._socket.close()
        if self._errors:
            self._errors.close()
            self._errors = None

    def _events(self) -> dict[int, int]:
        """What to poll for, by file descriptor."""
        events = {self._socket.fileno(): select.POLLIN | (select.POLLOUT if self._unsent else 0)}
        return events | ({self._errors.fileno(): select.POLLIN} if self._errors else {})

    def _handle(self, descriptor: int) -> None:
        if descriptor == self._socket.fileno():
            self._write()
            self._read()
        else:
            self._read_errors()

    def _write(self, message: bytes | None = None) -> None:
        """Send as much as fits. A new message takes the place of one that was interrupted."""
        unsent = self._unsent if message is None else memoryview(message)
        # Clear the buffer before sending, so that an interrupt cannot cause a request to be sent
        # twice.
        self._unsent = memoryview(b"")
        try:
            if unsent:
                self._unsent = unsent[self._socket.send(unsent, socket.MSG_NOSIGNAL) :]
        except BlockingIOError:
            self._unsent = unsent
        except OSError:
            pass  # The command has ended, which the next read will show.

    def _read(self) -> None:
        try:
            chunk = self._socket.recv(_CHUNK_BYTES)
        except BlockingIOError:
            return
        except ConnectionError:
            chunk = b""
        self._has_ended = not chunk
        self._partial_line += chunk
        if self._has_ended or b"\n" in chunk:
            *lines, rest = bytes(self._partial_line).split(b"\n")
            self._partial_line = bytearray(rest)
            for line in [*lines, rest] if self._has_ended else lines:
                self._take(line)

    def _take(self, line: bytes) -> None:
        if not (message := far_end.unpack(line)):
            self._last_output = line.strip()[:_KEPT_ERROR_BYTES] or self._last_output
            return
        number, kind, content = message
        if kind == far_end.READY and not self._has_started:
            self._has_started = True
            self._last_output = self._error_output = b""
            if self._sends_modules:
                self._write(self._request)
        elif kind == far_end.IMPORT and self._sends_modules:
            name, _, version = content.decode(errors="replace").partition(" ")
            self._write(far_end.pack(number, *_module(name, version, self._called_packages)))
        elif kind in (far_end.RESULT, far_end.FAILURE) and number == self._number:
            self._answers.append((kind, content))

    def _read_errors(self) -> None:
        assert self._errors
        chunk = self._errors.read(_CHUNK_BYTES)
        self._error_output = (self._error_output + chunk)[-_KEPT_ERROR_BYTES:]
        if not chunk:
            self._errors.close()
            self._errors = None

    def _why_lost(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_ENDING_SECONDS)
        if self._errors:
            # Do not wait for more, since ssh's ControlPersist keeps this pipe open.
            os.set_blocking(self._errors.fileno(), False)
            self._error_output += self._errors.read(_CHUNK_BYTES) or b""
        code = self._process.returncode
        if not code and not self._has_started:
            return "no answer, and no error; the command must pass on standard input and output"
        said = self._error_output.replace(_PROMPT, b"").strip() or self._last_output
        if said:
            return said.splitlines()[-1].decode(errors="replace")
        return "the command closed its output" if code is None else f"exit status {code}"


def wait(channels: Collection[Channel], seconds: float | None) -> list[Channel]:
    """Those whose `receive` will not wait, as soon as there is one. None of them if time is up."""
    end = None if seconds is None else time.monotonic() + seconds
    while not (ready := [one for one in channels if one._answers or one._has_ended]):
        poll, owners = select.poll(), {}
        for channel in channels:
            for descriptor, events in channel._events().items():
                poll.register(descriptor, events)
                owners[descriptor] = channel
        left = None if end is None else max(0.0, end - time.monotonic())
        for descriptor, _ in poll.poll(None if left is None else min(left, 3600) * 1000):
            owners[descriptor]._handle(descriptor)
        if left == 0:
            return [one for one in channels if one._answers or one._has_ended]
    return ready


def _bootstrap() -> bytes:
    """What is typed at the prompt. The second line is reached only if the first one fails."""
    source = Path(far_end.__file__).read_text(encoding="utf-8")
    program = f"{source}\nserve(imports_from_owner=True)\nraise SystemExit"
    return f"exec({program!a})\nraise SystemExit(1)\n".encode()


def _module(name: str, python_version: str, called_packages: set[str]) -> tuple[str, bytes]:
    """The answer to an import. Only `onhost` packages and the called ones are given out."""
    onhost = (one for one in list(sys.modules) if one.endswith(".onhost"))
    packages = {
        one for one in (*called_packages, *onhost) if hasattr(sys.modules.get(one), "__path__")
    }
    if any(f"{one}.".startswith(f"{name}.") for one in packages):
        # Send it empty, since its __init__.py may import what the other host lacks.
        return far_end.PACKAGE, b""
    package, _, stem = name.rpartition(".")
    if package not in packages or not stem.isidentifier():
        return far_end.MISSING, b""
    file = Path(sys.modules[package].__path__[0], f"{stem}.py")
    if not file.is_file():
        return far_end.MISSING, b""
    if python_version == str(sys.hexversion):
        return far_end.BYTECODE, marshal.dumps(SourceFileLoader(name, str(file)).get_code(name))
    return far_end.SOURCE, file.read_bytes()


def _release_all() -> None:
    for channel in _channels:
        channel._release()


# A fork must neither use its parent's channels, nor hold them open once that has died.
_channels: weakref.WeakSet[Channel] = weakref.WeakSet()
os.register_at_fork(after_in_child=_release_all)
