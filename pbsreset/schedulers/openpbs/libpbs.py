"""What is particular to libpbs, OpenPBS's client library. Loaded only in a worker."""

from __future__ import annotations

import ctypes
import os
from ctypes import POINTER, c_char_p, c_int

from pbsreset.schedulers.pbs_family import ifl
from pbsreset.schedulers.pbs_family.ifl import decode, encode

# Errors that mean the connection is lost: the system's own, then protocol, no server, going down.
_FIRST_PBS_ERROR, _LOST = 15000, (15031, 15034, 15060)
_JOB_ATTRIBUTES = ["Job_Owner", "euser", "job_state", "substate", "array_state_count"]
_STATUS_NAMES = {"queue": "que", "node": "vnode", "resource": "rsc", "reservation": "resv"}


class _Refusal(ctypes.Structure):
    pass


_Refusal._fields_ = [("next", POINTER(_Refusal)), ("name", c_char_p), ("code", c_int)]


class Library(ifl.Library):
    status_names = _STATUS_NAMES | {"pbshook": "hook"}

    def __init__(self, path: str) -> None:
        self.lib = ctypes.CDLL(path)
        self._errno_location = self.lib["__pbs_errno_location"]
        self._errno_location.restype = POINTER(c_int)
        self.lib.pbs_geterrmsg.restype = self.lib.pbse_to_txt.restype = c_char_p

    def connect(self) -> None:
        self.handle = self.lib.pbs_connect(None)
        # Look up the error number's address only now: the first connection moves it, and the old
        # location then stays 0.
        self.errno = self._errno_location().contents
        if self.handle < 0:
            raise self.error(0)

    def error(self, code: int) -> OSError:
        code = code if code > 0 else self.errno.value
        message = self.lib.pbs_geterrmsg(self.handle) if self.handle >= 0 else None
        kind = ConnectionError if code < _FIRST_PBS_ERROR or code in _LOST else OSError
        return kind(code, decode(message or self.lib.pbse_to_txt(code)) or os.strerror(code))

    def signal(self, job: str, name: str) -> None:
        if code := self.lib.pbs_sigjob(self.handle, encode(job), encode(name), None):
            raise self.error(code)

    def delete_list(self, jobs: list[str], extend: str) -> dict[str, int | None]:
        """Delete the jobs with one request, and return the refusals.

        The server crashes if the last job in the list no longer exists.
        """
        if not hasattr(self.lib, "pbs_deljoblist"):
            # Send one request for each, as the releases up to 20.0.1 have no other way.
            return self.delete_each("job", jobs, extend)
        self.lib.pbs_deljoblist.restype = POINTER(_Refusal)
        names, self.errno.value = (c_char_p * (len(jobs) + 1))(*map(encode, jobs), None), 0
        refusal = self.lib.pbs_deljoblist(self.handle, names, len(jobs), encode(extend) or None)
        if not refusal and self.errno.value:
            raise self.error(0)
        codes: dict[str, int | None] = {}
        while refusal:
            codes[decode(refusal[0].name)] = refusal[0].code
            refusal = refusal[0].next
        return codes

    def arrays(self) -> list[str]:
        """How many subjobs each array has in each state."""
        found = self.selected("array", "True", ["array_state_count"])
        return [attributes.get("array_state_count", "") for _, attributes in found]

    def blocking(self) -> dict[str, dict[str, str]]:
        """The jobs for which a `qsub -W block=true` waits. Any number but 0 matches any port."""
        return dict(self.selected("block", "1", ["Submit_Host", "depend"]))

    def older_jobs(self, moment: int, extend: str) -> dict[str, dict[str, str]]:
        wanted = ["Job_Owner", "euser", "queue"]
        return dict(self.selected("ctime", str(moment), wanted, "<", extend))

    def jobs(self, queue: str, extend: str) -> dict[tuple[str, ...], list[str]]:
        """Job ids, grouped by their attributes so that 100,000 of them take little memory."""
        groups: dict[tuple[str, ...], list[str]] = {}
        for name, attributes in self.statuses("job", queue, _JOB_ATTRIBUTES, extend):
            key = tuple(attributes.get(attribute, "") for attribute in _JOB_ATTRIBUTES)
            groups.setdefault(key, []).append(name)
        return groups
