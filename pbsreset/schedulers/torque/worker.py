"""The program that holds one connection to the server: worker.py LIBRARY SERVER.

Torque's commands connect once for each job id, and each connection uses up a reserved port for a
minute. Its library needs only one, but blocks without a timeout: hence a process of its own.
Requests and replies are lines of JSON on stdin and stdout.
"""

import ctypes
import json
import os
import sys
from ctypes import POINTER, c_char_p, c_int
from typing import Any

_SET_PARENT_DEATH_SIGNAL, _SIGKILL = 1, 9
_SET, _UNSET, _CREATE = 2, 3, 0
_NO_SUCH_JOB, _NO_NODES = 15001, 15066
_KINDS = {"server": 0, "queue": 1}
# Four ways to say that a job has gone, one that it is going, one that it cannot go in its present
# state, and two that its MoM is in the way. Whether it went in the end is seen by looking.
_HARMLESS_REFUSALS = (15001, 15082, 15086, 15126, 15004, 15018, 15043, 15072)


class _Attribute(ctypes.Structure):
    pass


class _Status(ctypes.Structure):
    pass


_Attribute._fields_ = [
    ("next", POINTER(_Attribute)),
    *((name, c_char_p) for name in ("name", "resource", "value")),
    ("op", c_int),
]
_Status._fields_ = [
    ("next", POINTER(_Status)),
    ("name", c_char_p),
    ("attributes", POINTER(_Attribute)),
]


def _chain(values: dict[str, str]) -> object:
    head = None
    for key, value in reversed(values.items()):
        name, _, resource = os.fsencode(key).partition(b".")
        head = ctypes.pointer(_Attribute(head, name, resource or None, os.fsencode(value), 0))
    return head


class Worker:
    def __init__(self, library: str, server: str) -> None:
        self._lib = ctypes.CDLL(library)
        self._lib.pbs_strerror.restype = c_char_p
        self._errno = c_int.in_dll(self._lib, "pbs_errno")
        self._handle = self._lib.pbs_connect(server.encode())
        if self._handle < 0:
            raise self._error(-self._handle)

    def status(self, kind: str, name: str, wanted: list[str], extend: str) -> dict[str, Any]:
        call = getattr(self._lib, f"pbs_stat{kind}")
        call.restype = POINTER(_Status)
        target = () if kind == "server" else (name.encode(),)
        asked = _chain(dict.fromkeys(wanted, ""))
        entry = first = call(self._handle, *target, asked, extend.encode() or None)
        if not first and self._errno.value not in (0, _NO_SUCH_JOB if name else _NO_NODES):
            raise self._error(self._errno.value)
        found: dict[str, Any] = {}
        while entry:
            attributes, link = {}, entry[0].attributes
            while link:
                if (key := os.fsdecode(link[0].name)) in wanted:
                    attributes[key] = os.fsdecode(link[0].value or b"")
                link = link[0].next
            found[os.fsdecode(entry[0].name)] = attributes
            entry = entry[0].next
        self._lib.pbs_statfree(first)
        return found

    def assign(self, name: str, value: str | None) -> None:
        self._manage(_UNSET if value is None else _SET, "server", "", {name: value or ""})

    def create_queue(self, name: str, values: dict[str, str]) -> None:
        self._manage(_CREATE, "queue", name, values)

    def delete(self, jobs: list[str], extend: str) -> None:
        for job in jobs:
            code = self._lib.pbs_deljob(self._handle, job.encode(), extend.encode() or None)
            if code and code not in _HARMLESS_REFUSALS:
                raise self._error(code)

    def clear_from_mom(self, host: str, jobs: list[str]) -> None:
        """What `momctl -c` does for one job. Its "all" would leave the jobs' files behind."""
        stream = self._lib.openrm(host.encode(), 0)
        if stream < 0:
            raise OSError(-stream, os.strerror(-stream))
        self._lib.begin_rm_req(stream, ctypes.byref(self._errno), len(jobs))
        for job in jobs:
            self._lib.addreq(stream, f"clearjob={job}".encode())
        self._lib.getreq.restype = c_char_p
        answered = all(self._lib.getreq(stream) is not None for _ in jobs)
        self._lib.closerm(stream)
        if not answered:
            raise OSError(f"the MoM on {host} did not answer")

    def _manage(self, command: int, kind: str, name: str, values: dict[str, str]) -> None:
        arguments = (command, _KINDS[kind], name.encode(), _chain(values), None)
        if code := self._lib.pbs_manager(self._handle, *arguments):
            raise self._error(code)

    def _error(self, code: int) -> OSError:
        text = os.fsdecode(self._lib.pbs_strerror(code) or b"no reason given")
        return OSError(code, f"{text.strip()} (error {code})")


def serve(library: str, server: str) -> None:
    # A killed reset must not go on deleting while the next one runs.
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, _SIGKILL)
    worker = None
    with open(os.dup(1), "w") as replies:
        os.dup2(2, 1)
        for request in sys.stdin:
            method, arguments = json.loads(request)
            try:
                worker = worker or Worker(library, server)
                reply = {"result": getattr(worker, method)(*arguments)}
            except OSError as error:
                reply = {"error": error.strerror or str(error), "code": error.errno}
            print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
