"""The far end of sudo.py: the root process, which serves calls until the caller has gone."""

from __future__ import annotations

import os
import pickle
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Client, Connection
from typing import Any

from pbsreset.errors import PbsResetError, ResetFailed
from pbsreset.transport.sudo import IDENTITY


class _Verbs:
    def __init__(self, at_the_end: ExitStack) -> None:
        self._at_the_end = at_the_end
        self._contexts: dict[int, ExitStack] = {}

    def call(self, function: Callable[..., Any], arguments: Any, named: Any) -> Any:
        return function(*arguments, **named)

    def enter(self, key: int, function: Callable[..., Any], arguments: Any, named: Any) -> Any:
        self._contexts[key] = self._at_the_end.enter_context(ExitStack())
        return self._contexts[key].enter_context(function(*arguments, **named))

    def leave(self, key: int) -> None:
        self._contexts.pop(key, ExitStack()).close()


def serve(connection: Connection[Any, Any]) -> None:
    identity = {name: os.environ[name] for name in IDENTITY if name in os.environ}
    with ExitStack() as at_the_end, suppress(EOFError, ConnectionError):
        verbs = _Verbs(at_the_end)
        while True:
            number, environment, folder, verb, arguments = connection.recv()
            os.environ.clear()
            os.environ.update(environment | identity)
            with suppress(OSError):  # A home on a share may be closed to root.
                os.chdir(folder)
            try:
                reply = pickle.dumps((number, None, getattr(verbs, verb)(*arguments)))
            except Exception as error:
                reply = pickle.dumps((number, _portable(error), None))
            connection.send_bytes(reply)


def _portable(error: Exception) -> Exception:
    """The error as one of the public classes, since others may not survive pickling."""
    if not isinstance(error, PbsResetError):
        return ResetFailed(f"in the process that sudo started:\n{traceback.format_exc()}")
    kind = next(one for one in type(error).__mro__ if one.__module__ == PbsResetError.__module__)
    plain: PbsResetError = kind(str(error))
    plain.report = error.report
    return plain


def _detach() -> None:
    """Leave sudo and the terminal, so that a signal to the caller's group does not end this too."""
    ready, tell_ready = os.pipe()
    if os.fork():
        # Wait until the child has left the session, whose terminal sudo hangs up when it ends.
        os.close(tell_ready)
        os.read(ready, 1)
        os._exit(0)
    os.setsid()
    nowhere = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1, 2):
        os.dup2(nowhere, stream)
    os.close(tell_ready)


if __name__ == "__main__":
    with Client(sys.argv[1]) as _connection:
        _detach()
        serve(_connection)
