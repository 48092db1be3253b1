"""Judges whether the system is clean and healthy, by /proc, files and qmgr alone."""

from __future__ import annotations

import os
import time
from pathlib import Path

from benchmark.openpbs.host import PID_FILES, Host
from benchmark.shell import run
from benchmark.timing import Failed

Listing = dict[str, dict[str, str]]
"""An object, such as 'Queue workq', then its attributes."""

# What the loads change, and what a contender may change for the length of its run.
_WATCHED = (
    "scheduling",
    "mailer",
    "job_history_enable",
    "max_user_run",
    "resources_available.ncpus",
    "queue_type",
)
# Each question takes one of 512 privileged ports for a minute.
_SECONDS_BETWEEN_QUESTIONS = 0.1


def parsed(text: str) -> Listing:
    listing: Listing = {}
    attributes: dict[str, str] = {}
    for line in text.splitlines():
        key, equals, value = line.strip().partition(" = ")
        if line[:1].isalpha():
            attributes = listing.setdefault("Server" if line.startswith("Server ") else key, {})
        elif equals:
            attributes[key] = value
    return listing


def settings(listing: Listing) -> dict[str, str]:
    return {
        f"{name} {key}": attributes[key]
        for name, attributes in listing.items()
        for key in _WATCHED
        if key in attributes
    }


def complaint(listing: Listing, expected: dict[str, str] | None, jobs: int = 0) -> str | None:
    states = [found.get("state") for name, found in listing.items() if name.startswith("Node ")]
    if "total_jobs" not in listing.get("Server", {}):
        return "the server does not answer"
    if (total := int(listing["Server"]["total_jobs"])) != jobs:
        return f"the server has {total:,} jobs"
    if states != ["free"]:
        return f"the node is not free: {states}"
    if expected is not None and (differing := settings(listing).items() ^ expected.items()):
        return f"settings differ: {', '.join(sorted({key for key, _ in differing}))}"
    return None


class Observer:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._last_question = 0.0
        self.expected: dict[str, str] | None = None

    def __call__(self) -> str | None:
        if any(os.listdir(folder) for folder in self._host.home.glob("mom_priv/jobs")):
            return "the MoM has job files"
        if next(self._host.job_processes(), None):
            return "a job's process is alive"
        return self.dead_daemon() or complaint(self.listing(), self.expected)

    def dead_daemon(self) -> str | None:
        return next((f"{name} is down" for name in PID_FILES if not self._host.pid(name)), None)

    def listing(self) -> Listing:
        """All over one connection."""
        time.sleep(max(0.0, self._last_question + _SECONDS_BETWEEN_QUESTIONS - time.monotonic()))
        self._last_question = time.monotonic()
        questions = "list server\nlist queue @default\nlist node @default\n"
        try:
            return parsed(run("qmgr", stdin=questions, timeout=60))
        except Failed:
            return {}

    def rest(self) -> None:
        """So that the first question of a run does not have to wait its turn."""
        time.sleep(_SECONDS_BETWEEN_QUESTIONS)


def connections_logged(host: Host) -> int:
    """The server logs a request of type 0 for each client that connects."""
    logs = (host.home / "server_logs").iterdir()
    return sum(log.read_bytes().count(b";Type 0 request received") for log in logs)


def ports_scarce() -> str | None:
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    taken = {port for row in rows if (port := int(row[1].partition(":")[2], 16)) < 1024}
    return f"{len(taken)} privileged ports are taken" if len(taken) > 256 else None
