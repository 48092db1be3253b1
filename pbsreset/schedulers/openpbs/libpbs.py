"""The calls that pbsreset makes to libpbs, PBS's client library. Loaded only by worker.py."""

import ctypes
import os
from ctypes import POINTER, c_char_p, c_int, c_void_p

# Importing typing or collections would add a tenth to the time of an idle reset.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_COMMANDS = {"create": 0, "delete": 1, "set": 2, "unset": 3, "import": 7, "export": 8}
_KINDS = {"server": 0, "queue": 1, "node": 3, "resource": 5, "sched": 6, "hook": 8, "pbshook": 9}
_OPERATORS = {"=": 0, "+=": 2, "-=": 3}
_STATUS_CALLS = {
    "server": "pbs_statserver",
    "sched": "pbs_statsched",
    "queue": "pbs_statque",
    "node": "pbs_statvnode",
    "resource": "pbs_statrsc",
    "reservation": "pbs_statresv",
    "job": "pbs_statjob",
    "hook": "pbs_stathook",
    "pbshook": "pbs_stathook",
}

_strdup = ctypes.CDLL(None).strdup
_strdup.restype = c_void_p


class _Attribute(ctypes.Structure):
    pass


class _Status(ctypes.Structure):
    pass


class _Refusal(ctypes.Structure):
    pass


_Refusal._fields_ = [("next", POINTER(_Refusal)), ("name", c_char_p), ("code", c_int)]
_Attribute._fields_ = [
    ("next", POINTER(_Attribute)),
    ("name", c_char_p),
    ("resource", c_char_p),
    ("value", c_char_p),
    ("op", c_int),
]
_Status._fields_ = [
    ("next", POINTER(_Status)),
    ("name", c_char_p),
    ("attributes", POINTER(_Attribute)),
    ("text", c_char_p),
]


def _encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def _decode(raw: bytes | None) -> str:
    return (raw or b"").decode("utf-8", "surrogateescape")


def _chain(changes: list[tuple[str, str, str]]) -> object:
    head = None
    for key, operator, value in reversed(changes):
        name, _, resource = _encode(key).partition(b".")
        # libpbs frees and replaces some of the values that it checks.
        copy = ctypes.cast(_strdup(_encode(value)), c_char_p)
        link = _Attribute(head, name, resource or None, copy, _OPERATORS[operator])
        head = ctypes.pointer(link)
    return head


class Library:
    """One connection. A refusal is an OSError that carries PBS's error number."""

    def __init__(self, path: str) -> None:
        self._lib = ctypes.CDLL(path)
        self._errno_location = self._lib["__pbs_errno_location"]
        self._errno_location.restype = POINTER(c_int)
        self._lib.pbs_geterrmsg.restype = c_char_p
        self._lib.pbse_to_txt.restype = c_char_p
        self._lib.pbs_deljoblist.restype = POINTER(_Refusal)
        self._lib.pbs_statfree.argtypes = [c_void_p]
        self._handle = -1

    def connect(self) -> None:
        self._handle = self._lib.pbs_connect(None)
        if self._handle < 0:
            raise self._error()

    def status(
        self, kind: str, name: str, wanted: list[str], extend: str
    ) -> "Iterator[tuple[str, dict[str, str]]]":
        """Each object's name and attributes. A resource's key is ATTRIBUTE.RESOURCE."""
        call = getattr(self._lib, _STATUS_CALLS[kind])
        call.restype = POINTER(_Status)
        target = () if kind in ("server", "sched") else (_encode(name),)
        asked = _chain([(key, "=", "") for key in wanted])
        self._errno_location()[0] = 0
        entry = first = call(self._handle, *target, asked, _encode(extend) or None)
        if not first and self._errno_location()[0]:
            raise self._error()
        while entry:
            status = entry[0]
            attributes: dict[str, str] = {}
            link = status.attributes
            while link:
                item = link[0]
                key = _decode(item.name + b"." + item.resource if item.resource else item.name)
                value = _decode(item.value)
                attributes[key] = f"{attributes[key]},{value}" if key in attributes else value
                link = item.next
            yield _decode(status.name), attributes
            entry = status.next
        self._lib.pbs_statfree(first)

    def manage(
        self, command: str, kind: str, name: str, changes: list[tuple[str, str, str]], extend: str
    ) -> None:
        arguments = (_COMMANDS[command], _KINDS[kind], _encode(name), _chain(changes))
        if code := self._lib.pbs_manager(self._handle, *arguments, _encode(extend) or None):
            raise self._error(code)

    def delete(self, kind: str, name: str, extend: str) -> None:
        call = self._lib.pbs_deljob if kind == "job" else self._lib.pbs_delresv
        if code := call(self._handle, _encode(name), _encode(extend) or None):
            raise self._error(code)

    def signal(self, job: str, name: str) -> None:
        if code := self._lib.pbs_sigjob(self._handle, _encode(job), _encode(name), None):
            raise self._error(code)

    def delete_list(self, jobs: list[str], extend: str) -> dict[str, int]:
        """One request, which can crash the server (see removal.py). Returns the refusals."""
        names = (c_char_p * (len(jobs) + 1))(*map(_encode, jobs), None)
        self._errno_location()[0] = 0
        refusal = self._lib.pbs_deljoblist(self._handle, names, len(jobs), _encode(extend) or None)
        if not refusal and self._errno_location()[0]:
            raise self._error()
        codes = {}
        while refusal:
            codes[_decode(refusal[0].name)] = refusal[0].code
            refusal = refusal[0].next
        return codes

    def _error(self, returned: int = 0) -> OSError:
        code = returned if returned > 0 else self._errno_location()[0]
        message = self._lib.pbs_geterrmsg(self._handle) if self._handle >= 0 else None
        return OSError(code, _decode(message or self._lib.pbse_to_txt(code)) or os.strerror(code))
