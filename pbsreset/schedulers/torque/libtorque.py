"""What is particular to Torque's client library. Loaded only in a worker."""

import ctypes
import os

from pbsreset.schedulers.pbs_family import ifl

_TOO_BUSY = 15134
# Four ways to say that a job has gone, one that it is going, one that it cannot go in its present
# state, two that its MoM is in the way, and "no nodes". Any other error ends the connection.
_ROUTINE = (15001, 15082, 15086, 15126, 15004, 15018, 15043, 15072, 15066)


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
        return (BlockingIOError if code == _TOO_BUSY else ConnectionError)(code, text)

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
