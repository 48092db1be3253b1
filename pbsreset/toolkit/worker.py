"""Calls a scheduler's client library in a process of its own, within the deadline.

Such a library serves a whole reset over one connection. But it blocks without a timeout, reads
its configuration only once, and acts as the user who owns the process.
"""

from __future__ import annotations

import logging
import marshal
import os
import pwd
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pbsreset.plugin import Refused, SchedulerContext, SchedulerError
from pbsreset.toolkit import worker_process
from pbsreset.transport.channel import CallFailed, Channel, ChannelLost, bare_python, wait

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
        package_folder = sys.modules[client.partition(".")[0]].__path__[0]
        ids = (user.pw_uid, user.pw_gid) if user else None
        self._client = (package_folder, client, list(arguments), ids)
        self._environment = environment
        self._trouble = trouble
        self._channel: Channel | None = None

    def open(self) -> Channel:
        """Start the process, without waiting for it. It connects at the first request."""
        if not self._channel:
            python = os.environ.get("PBSRESET_WORKER_PYTHON") or sys.executable
            # marshal, since importing json would add half to the process's start-up time. It is
            # safe, because no user can trace or write to a process that began as root's.
            self._channel = Channel(
                bare_python("pbsreset-worker", python), marshal, environment=self._environment()
            )
            self._channel.send((worker_process.load, self._client))
        return self._channel

    def close(self) -> None:
        channel, self._channel = self._channel, None
        if channel:
            channel.kill()

    def request(self, purpose: str, method: str, *arguments: Any) -> Any:
        """`purpose` completes "the server would not ...". A lost worker is replaced next time."""
        _log.debug("asking the server to %s", purpose)
        try:
            for _ in self._deadline.poll(f"the server to have time to {purpose}"):
                with self._awaiting_answer():
                    kind, code, result = self._exchange(purpose, method, arguments)
                if kind != "busy":
                    break
        except BaseException:
            # Kill the worker, which may be stuck in the library.
            self.close()
            raise
        if kind == "done":
            return result
        if kind == "rejected":
            raise Rejected(code, f"the server would not {purpose}: {result} (error {code})")
        self.close()
        if kind == "unusable":
            # Raise Refused. A SchedulerError would look like a dead server, and lead to a wipe that
            # could not be verified.
            raise Refused(f"cannot use the scheduler's client library ({result})")
        raise SchedulerError(f"no answer from the server when trying to {purpose}: {result}")

    def _exchange(self, purpose: str, method: str, arguments: Sequence[Any]) -> Any:
        channel = self.open()
        channel.send((worker_process.request, (method, arguments)))
        while not wait([channel], min(self._deadline.remaining(), _QUIET_SECONDS)):
            if not self._deadline.remaining():
                raise self._deadline.expired(f"the server to {purpose}")
            if trouble := self._trouble():
                return "lost", None, trouble
        try:
            return channel.receive()
        except (CallFailed, ChannelLost) as error:
            return "lost", None, f"the client library crashed ({error})"
