"""A connection to the stand-in's server, with the methods of the real library's wrapper."""

from __future__ import annotations

import json
import os
import socket
import sys
from collections.abc import Callable, Iterator

from pbsreset.standin.layout import ROOT

# mypy takes this name as true wherever it is set. Importing typing for it would take 4 ms.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

UNKNOWN_JOB, NOT_PERMITTED, LOST, NO_HISTORY, CANNOT_CONNECT = 15001, 15007, 15031, 15140, 15010
Attributes = dict[str, str]
Change = tuple[str, str, str]


def at_socket(call: Callable[[str], None]) -> None:
    """Bind or connect, by a path that stays within 108 bytes however deep the directory is."""
    folder = os.open(ROOT, os.O_PATH)
    try:
        call(f"/proc/self/fd/{folder}/socket")
    finally:
        os.close(folder)


class Library:
    """A refusal is an OSError that carries PBS's error number."""

    def __init__(self, path: str = "") -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._replies = self._socket.makefile("rb")

    def connect(self) -> None:
        try:
            at_socket(self._socket.connect)
        except OSError:
            raise OSError(CANNOT_CONNECT, "Connection refused") from None

    def request(self, method: str, *arguments: object) -> Any:
        try:
            self._socket.sendall(json.dumps([method, arguments]).encode() + b"\n")
            code, result = json.loads(self._replies.readline())
        except (OSError, ValueError):
            raise ConnectionError(LOST, "Protocol error") from None
        if code:
            raise OSError(code, result)
        return result

    def statuses(
        self, kind: str, name: str, wanted: list[str], extend: str
    ) -> Iterator[tuple[str, Attributes]]:
        yield from self.request("status", kind, name, wanted, extend).items()

    def selected(
        self, key: str, value: str, wanted: list[str], operator: str = "==", extend: str = ""
    ) -> Iterator[tuple[str, Attributes]]:
        jobs = self.statuses("job", "", [key, *wanted], extend)
        if operator == "<":
            return ((name, job) for name, job in jobs if int(job[key]) < int(value))
        return ((name, job) for name, job in jobs if job.get(key) == value)

    def manage(
        self, command: str, kind: str, name: str, changes: list[Change], extend: str
    ) -> None:
        self.request("manage", command, kind, name, changes)

    def delete(self, kind: str, name: str, extend: str) -> None:
        self.request("delete", kind, name, extend)

    def signal(self, job: str, name: str) -> None:
        """Only ever the null signal, which this MoM does not need to notice an end."""

    def delete_list(self, jobs: list[str], extend: str) -> dict[str, int]:
        return {name: code for name, code, _ in self.request("delete_list", jobs, extend)}


def worker(words: list[str]) -> None:
    """Takes Python's place for pbsreset's worker, and gives it this class in place of libpbs."""
    _flags, _option, program, name, package_folder = words
    sys.modules["pbsreset"].__path__.append(package_folder)
    libpbs: Any = __import__("pbsreset.schedulers.openpbs.libpbs", fromlist=["Library"])
    real, imitation = libpbs.Library, type("Library", (Library, libpbs.Library), {})
    libpbs.Library = lambda path: (imitation if path.startswith(f"{ROOT}/") else real)(path)
    sys.argv = ["-c", name, package_folder]
    exec(program, {})
