"""The calls that both client libraries have. Loaded only in a worker."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_void_p

# Defined by hand, since importing typing would add a tenth to the time of an idle reset.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

_COMMANDS = {"create": 0, "delete": 1, "set": 2, "unset": 3, "import": 7, "export": 8}
_KINDS = {"server": 0, "queue": 1, "node": 3, "resource": 5, "sched": 6, "hook": 8, "pbshook": 9}
_OPERATORS = {"=": 0, "+=": 2, "-=": 3, "==": 4, "<": 9}

_strdup = ctypes.CDLL(None).strdup
_strdup.restype = c_void_p


class _Attribute(ctypes.Structure):
    pass


class _Status(ctypes.Structure):
    pass


_TEXTS = [(name, c_char_p) for name in ("name", "resource", "value")]
_Attribute._fields_ = [("next", POINTER(_Attribute)), *_TEXTS, ("op", c_int)]
_Status._fields_ = [("next", POINTER(_Status)), _TEXTS[0], ("attributes", POINTER(_Attribute))]


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def decode(raw: bytes | None) -> str:
    return (raw or b"").decode("utf-8", "surrogateescape")


def _chain(changes: list[tuple[str, str, str]]) -> object:
    head = None
    for key, operator, value in reversed(changes):
        name, _, resource = encode(key).partition(b".")
        # Pass a copy on C's heap, since libpbs frees and replaces some values as it checks them.
        copy = ctypes.cast(_strdup(encode(value)), c_char_p)
        head = ctypes.pointer(_Attribute(head, name, resource or None, copy, _OPERATORS[operator]))
    return head


class Library:
    """One connection. A refusal is an OSError that carries the scheduler's error number."""

    status_names: dict[str, str]
    """What follows pbs_stat in a call's name, where that is not the kind of object."""
    lib: ctypes.CDLL
    errno: c_int
    handle = -1

    def error(self, code: int) -> OSError:
        raise NotImplementedError

    def statuses(
        self, kind: str, name: str, wanted: list[str], extend: str
    ) -> Iterator[tuple[str, dict[str, str]]]:
        """Each object's name and attributes. A resource's key is ATTRIBUTE.RESOURCE."""
        call = getattr(self.lib, "pbs_stat" + self.status_names.get(kind, kind))
        target = () if kind in ("server", "sched") else (encode(name),)
        return self._listed(call, target, wanted, extend)

    def selected(
        self, key: str, value: str, wanted: list[str], operator: str = "==", extend: str = ""
    ) -> Iterator[tuple[str, dict[str, str]]]:
        """The same for the jobs that have this attribute. The server picks them out."""
        condition = _chain([(key, operator, value)])
        return self._listed(self.lib.pbs_selstat, (condition,), wanted, extend)

    def _listed(
        self, call: Any, target: tuple[object, ...], wanted: list[str], extend: str
    ) -> Iterator[tuple[str, dict[str, str]]]:
        call.restype = POINTER(_Status)
        asked, self.errno.value = _chain([(key, "=", "") for key in wanted]), 0
        entry = first = call(self.handle, *target, asked, encode(extend) or None)
        if not first and self.errno.value:
            raise self.error(self.errno.value)
        while entry:
            attributes: dict[str, str] = {}
            link = entry[0].attributes
            while link:
                item = link[0]
                key = decode(item.name + b"." + item.resource if item.resource else item.name)
                value = decode(item.value)
                attributes[key] = f"{attributes[key]},{value}" if key in attributes else value
                link = item.next
            yield decode(entry[0].name), attributes
            entry = entry[0].next
        self.lib.pbs_statfree(first)

    def status(self, kind: str, name: str, wanted: list[str], extend: str) -> object:
        return dict(self.statuses(kind, name, wanted, extend))

    def manage(
        self, command: str, kind: str, name: str, changes: list[tuple[str, str, str]], extend: str
    ) -> None:
        arguments = (_COMMANDS[command], _KINDS[kind], encode(name), _chain(changes))
        if code := self.lib.pbs_manager(self.handle, *arguments, encode(extend) or None):
            raise self.error(code)

    def delete(self, kind: str, name: str, extend: str) -> None:
        call = self.lib.pbs_deljob if kind == "job" else self.lib.pbs_delresv
        if code := call(self.handle, encode(name), encode(extend) or None):
            raise self.error(code)

    def delete_each(self, kind: str, names: list[str], extend: str) -> dict[str, int | None]:
        """The error number for each name that was refused."""
        refused = {}
        for name in names:
            try:
                self.delete(kind, name, extend)
            except (ConnectionError, BlockingIOError):
                raise
            except OSError as error:
                refused[name] = error.errno
        return refused
