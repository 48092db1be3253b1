"""What is particular to Torque's client library. Loaded only in a worker."""

from __future__ import annotations

import ctypes
import os

from pbsreset.schedulers.pbs_family import ifl

# Defined by hand, since importing typing would slow every reset.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_TOO_BUSY = 15134
# Four ways to say that a job has gone, one that it is going, one that it cannot go in its present
# state, two that its MoM is in the way, and "no nodes". Any other error ends the connection.
_ROUTINE = (15001, 15082, 15086, 15126, 15004, 15018, 15043, 15072, 15066)
# The errors of the protocol, of sockets and of trqauthd, and that of a server which is ending.
_NO_ANSWER = {15012, 15033, 15035, 15036, 15058, 15062, 15085, *range(15095, 15101)}
_NO_ANSWER |= {15111, 15112, 15120, 15133, 15135, 15137}
_FIRST_ERROR = 15001


class _RefusedAndClosed(ConnectionError):
    """The server said no, and then ended the connection."""


class Library(ifl.Library):
    def __init__(self, path: str, server: str) -> None:
        self.lib, self._server, self.status_names = ctypes.CDLL(path), server, {"queue": "que"}
        self.lib.pbs_strerror.restype = self.lib.getreq.restype = ctypes.c_char_p
        self.errno = ctypes.c_int.in_dll(self.lib, "pbs_errno")

    def connect(self) -> None:
        self.handle = self.lib.pbs_connect(self._server.encode())
        if self.handle < 0:
            raise self.error(-self.handle)

    def error(self, code: int) -> OSError:
        text = ifl.decode(self.lib.pbs_strerror(code)).strip() or "no reason given"
        if code in _ROUTINE:
            return OSError(code, text)
        if code == _TOO_BUSY:
            return BlockingIOError(code, text)
        is_answer = code >= _FIRST_ERROR and code not in _NO_ANSWER
        return (_RefusedAndClosed if is_answer else ConnectionError)(code, text)

    def status(self, *arguments: Any) -> object:
        return self._call(super().status, arguments)

    def manage(self, *arguments: Any) -> None:
        self._call(super().manage, arguments)

    def delete_each(self, *arguments: Any) -> Any:
        return self._call(super().delete_each, arguments)

    def _call(self, method: Callable[..., object], arguments: tuple[Any, ...]) -> object:
        """Report a refusal as one, and connect again for the call after it."""
        if self.handle < 0:
            self.connect()
        try:
            return method(*arguments)
        except _RefusedAndClosed as refusal:
            self.lib.pbs_disconnect(self.handle)
            self.handle = -1
            raise OSError(*refusal.args) from None

    def clear_from_mom(self, host: str, port: int, jobs: list[str]) -> None:
        """What `momctl -c` does for one job. Its "all" would leave the jobs' files behind."""
        stream = self.lib.openrm(host.encode(), port)
        if stream < 0:
            raise OSError(-stream, os.strerror(-stream))
        self.lib.begin_rm_req(stream, ctypes.byref(self.errno), len(jobs))
        for job in jobs:
            self.lib.addreq(stream, f"clearjob={job}".encode())
        answered = all(self.lib.getreq(stream) is not None for _ in jobs)
        self.lib.closerm(stream)
        if not answered:
            raise OSError(f"the MoM on {host} did not answer")
