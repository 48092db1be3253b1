"""Calls a scheduler's client library in a process of its own, within the deadline.

Such a library serves a whole reset over one connection. But it blocks without a timeout, reads
its configuration only once, and acts as the user who owns the process.
"""

from __future__ import annotations

import logging
import marshal
import os
import pwd
import select
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import psutil

from pbsreset.plugin import Refused, SchedulerContext, SchedulerError
from pbsreset.toolkit import worker_main
from pbsreset.toolkit.worker_main import LENGTH_BYTES

# After this long without a reply, look whether one can come at all.
_QUIET_SECONDS = 0.5

_log = logging.getLogger(__name__)


class Rejected(SchedulerError):
    """The server answered, and said no."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class Worker:
    """`client` is 'MODULE:CLASS'. The worker makes one from `arguments`, and calls its `connect`.

    A method of that class raises ConnectionError if the connection is lost, BlockingIOError to be
    called again after a pause, and any other OSError for the server's refusal.
    """

    def __init__(
        self,
        context: SchedulerContext,
        client: str,
        arguments: Sequence[str],
        environment: Callable[[], Mapping[str, str]],
        trouble: Callable[[], str | None],
        user: pwd.struct_passwd | None = None,
    ) -> None:
        """`trouble` says why no answer can come, if that is so."""
        self._deadline, self._awaiting_answer = context.deadline, context.awaiting_answer
        package = sys.modules[client.partition(".")[0]].__path__[0]
        identity = f"{user.pw_uid}:{user.pw_gid}" if user else ""
        self._words = ["-ISB", worker_main.__file__, package, client, identity, *arguments]
        self._environment = environment
        self._trouble = trouble
        self._process: psutil.Popen | None = None

    def open(self) -> psutil.Popen:
        """Start the process, without waiting for it. It connects at the first request."""
        self._process = self._process or psutil.Popen(
            [os.environ.get("PBSRESET_WORKER_PYTHON") or sys.executable, *self._words],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env=self._environment(),
            start_new_session=True,
        )
        return self._process

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError, psutil.NoSuchProcess), process:
                process.kill()

    def request(self, purpose: str, method: str, *arguments: Any) -> Any:
        """`purpose` completes "the server would not ...". A lost worker is replaced next time."""
        _log.debug("asking the server to %s", purpose)
        try:
            for _ in self._deadline.poll(f"the server to have time to {purpose}"):
                with self._awaiting_answer():
                    kind, code, result = self._exchange(marshal.dumps((method, arguments)), purpose)
                if kind != "busy":
                    break
        except BaseException:
            # Drop the worker: its reply may still come, and would be taken for the next one.
            self.close()
            raise
        if kind == "done":
            return result
        if kind == "rejected":
            raise Rejected(code, f"the server would not {purpose}: {result} (error {code})")
        self.close()
        if kind == "unusable":
            # Refuse. Taken for a silent server, this would begin a wipe that cannot be verified.
            raise Refused(f"cannot use the scheduler's client library ({result})")
        raise SchedulerError(f"no answer from the server when trying to {purpose}: {result}")

    def _exchange(self, request: bytes, purpose: str) -> Any:
        process = self.open()
        assert process.stdin and process.stdout
        incoming, outgoing = process.stdout.fileno(), process.stdin.fileno()
        os.set_blocking(outgoing, False)
        ready = select.poll()
        ready.register(incoming, select.POLLIN)
        ready.register(outgoing, select.POLLOUT)
        reply = bytearray()
        while len(reply) < LENGTH_BYTES + int.from_bytes(reply[:LENGTH_BYTES], "big"):
            events = dict(ready.poll(min(self._deadline.remaining(), _QUIET_SECONDS) * 1000))
            if not events:
                if not self._deadline.remaining():
                    raise self._deadline.expired(f"the server to {purpose}")
                if trouble := self._trouble():
                    return "lost", None, trouble
            elif incoming in events:
                if not (chunk := os.read(incoming, 1 << 20)):
                    return "lost", None, "the client library crashed"
                reply += chunk
            else:
                try:
                    request = request[os.write(outgoing, request) :]
                except BrokenPipeError:
                    request = b""
                if not request:
                    ready.unregister(outgoing)
        return marshal.loads(reply[LENGTH_BYTES:])
