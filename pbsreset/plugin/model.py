"""What was asked for, and the facts of an installation."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Literal, Optional

from pbsreset.toolkit.onhost import private_tags

Configuration = dict[str, dict[str, str]]
"""Section (an object or a file), then key, then value."""

Settings = dict[str, dict[str, Optional[str]]]
"""Earlier values of what a reset changed for its own length. None stands for unset."""

DEFAULT_TIMEOUT = 300.0

ISOLATION_MARKER = private_tags.ISOLATION_MARKER
_IN_PRIVATE_FOLDER = re.compile(r"/running/pbsreset-private-[0-9a-f]{8}/")


class EndState(str, Enum):
    EMPTY = "empty"
    DEFAULTS = "defaults"
    BASELINE = "baseline"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class Request:
    """The options of one call."""

    strategy: str = "auto"
    end_state: EndState = EndState.EMPTY
    baseline: str | None = None
    user: str | None = None
    only: Literal["jobs", "reservations"] | None = None
    """A reservation takes the jobs in it along."""
    threshold: int | None = None
    kill_rate: float | None = None
    archive_dir: Path | None = None
    canary: bool = False
    dry_run: bool = False
    scheduler: str | None = None
    server: str | None = None
    remote_command: str | None = None
    timeout: float = DEFAULT_TIMEOUT
    spared: frozenset[str] = frozenset()
    """The `job_number` of each job and reservation that must stay."""
    chosen: frozenset[str] | None = None
    """If given, the `job_number` of each job and reservation that may go. All others stay."""
    own_scope: bool = False
    """Whether a test run in the scope own asks: it only tidies up after itself."""
    in_test_run: bool = False
    """Whether a test session asks. It judges at its start whose the jobs are, not by their age."""
    server_only: bool = False
    """Whether other hosts are left uninspected, and the server's word on them is enough."""
    waits: bool = False
    """Whether the call is `wait`, whose canary must disturb nothing."""

    def spares(self, job: str) -> bool:
        if not self.names_jobs:
            return False
        number = job_number(job)
        return number in self.spared or (self.chosen is not None and number not in self.chosen)

    @property
    def names_jobs(self) -> bool:
        """Whether a job's number decides if it stays, as only a test session asks."""
        return bool(self.spared) or self.chosen is not None

    @property
    def spares_jobs(self) -> bool:
        """Whether some jobs are outside the scope, and must go on undisturbed."""
        return self.user is not None or self.only == "reservations" or self.names_jobs


def job_number(job: str) -> str:
    """What the id of a job shares with its parts: 12 for 12.host, 12[3].host, 12_3 and 12.0."""
    found = re.match(r"[A-Z]?\d+\b|\d+(?=_)", job)
    return found[0] if found else job


@dataclass(frozen=True)
class Job:
    """A job or a reservation, in the scheduler's own words."""

    id: str
    state: str
    name: str = ""
    comment: str = ""
    exit_status: str = ""
    ending: bool = False
    """Whether it has been deleted or has exited, and will go by itself."""
    finished: bool = False
    is_reservation: bool = False
    tagged_with: str = ""
    """The text of the attributes in which it would carry a test run's tag. See TagJobs."""
    parts: tuple[str, ...] = ()
    """The ids of its tasks or components, where they do not share its `job_number`."""


@dataclass(frozen=True)
class Costs:
    """Seconds that a scheduler takes: for each job, and for each whole cold route."""

    cancel_running: float = 0.015
    cancel_queued: float = 0.005
    force_running: float = 0.005
    force_queued: float = 0.001
    restore: float = 5.0
    rebuild: float = 15.0
    fixed: float = 0.05
    """Of a live route with no job at all."""
    purge: float = 0.0
    """Of a whole purge. With 0, `auto` never picks one."""


@dataclass(frozen=True)
class SiteFacts:
    """An installation, as its files describe it. No daemon is asked."""

    version: str
    server: str
    home: Path
    server_is_here: bool
    privileged: bool
    """Whether this process may act on every user's jobs and on the daemons."""
    job_variable: str
    """A process with this environment variable looks like a job's."""
    second_home: Path | None = None
    """Where the execution daemon keeps its files, if not in the home."""
    failover: bool = False
    fingerprint: str = ""
    """Changes whenever a wipe would give other defaults."""
    costs: Costs = Costs()
    wipe_keeps_files: bool = False
    """Whether a wipe leaves the configuration files as they are, so that no defaults are fixed."""

    @property
    def is_private(self) -> bool:
        """Whether it was made for a test run, so that all that it has is the tests' own.

        That is a private scheduler, or any on an isolated host, which reaches only its fellows.
        """
        return (self.has_private_home and self.server_is_here) or os.path.exists(ISOLATION_MARKER)

    @property
    def has_private_home(self) -> bool:
        """Whether it is a private scheduler that shares its host, and so keeps to one folder."""
        return _IN_PRIVATE_FOLDER.search(str(self.home.resolve())) is not None


@dataclass(frozen=True)
class Baseline:
    """A saved configuration, and the cold copy of the home that was saved with it."""

    name: str
    configuration: Configuration
    other_hosts: list[str]
    copy: Path | None = None
    copy_sha256: str = ""
