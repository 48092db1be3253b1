"""Keeps a trqauthd running for as long as any private Torque needs it.

Its socket's path is built into every client, so a machine can have only one. It serves any server
and keeps no state. The machine's own is used if it runs, and is never ended.
"""

from __future__ import annotations

import json
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pbsreset.plugin import PrivatePlace, SchedulerContext
from pbsreset.toolkit import locks
from pbsreset.toolkit.onhost import daemon_control, files, killing, processes
from pbsreset.toolkit.onhost.marks import Mark

_SOCKET = "/tmp/trqauthd-unix"
# This variable in a trqauthd's environment shows that pbsreset started it.
_TAG = ("PBSRESET_SHARED", "trqauthd")
_SECONDS = 30.0


@contextmanager
def _ledger(place: PrivatePlace) -> Iterator[dict[str, Any]]:
    """Which private Torques use it, and which folder was made for it. Locked for the block."""
    path = place.templates / "trqauthd-1.json"
    with locks.exclusive(path, create=True), open(path, "a+") as file:
        file.seek(0)
        ledger = json.loads(file.read() or '{"users": [], "made": []}')
        ledger["users"] = [folder for folder in ledger["users"] if os.path.exists(folder)]
        try:
            yield ledger
        finally:
            file.truncate(0)
            json.dump(ledger, file)


def join(context: SchedulerContext, prefix: Path, built_in_home: Path, place: PrivatePlace) -> None:
    with _ledger(place) as ledger:
        ledger["users"].append(str(place.folder))
        # It does not start unless it can change to that folder.
        if not built_in_home.exists():
            ledger["made"].append(str(built_in_home))
    with _ledger(place):
        if _answers():
            return
        built_in_home.mkdir(parents=True, exist_ok=True)
        environment = dict([_TAG])
        # It tells clients which server to call if they name none, which must not be a private one.
        if not (built_in_home / "server_name").exists():
            environment["PBS_DEFAULT"] = socket.gethostname()
        if libraries := os.environ.get("LD_LIBRARY_PATH"):
            environment["LD_LIBRARY_PATH"] = libraries
        files.remove(_SOCKET)
        without_log = {"trqauthd": [f"{prefix}/sbin/trqauthd", "-n"]}
        daemon_control.launch(without_log, environment, context.deadline.remaining())
        processes.wait_for(_answers, _SECONDS, lambda: "trqauthd to listen")


def leave(place: PrivatePlace) -> None:
    with _ledger(place) as ledger:
        ledger["users"] = [folder for folder in ledger["users"] if folder != str(place.folder)]
        if ledger["users"]:
            return
        if killing.kill_jobs([Mark("trqauthd", "", ["=".join(_TAG)])], _SECONDS):
            files.remove(_SOCKET)
        while ledger["made"]:
            with suppress(OSError):
                os.rmdir(ledger["made"].pop())


def _answers() -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(_SOCKET) == 0
