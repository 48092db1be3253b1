"""What was asked for, and what was seen."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Literal

Configuration = dict[str, dict[str, str]]
"""Section (an object or a file), then key, then value."""

Settings = dict[str, dict[str, str | None]]
"""Earlier values of what a reset changed for its own length. None stands for unset."""

DEFAULT_TIMEOUT = 300.0


class EndState(StrEnum):
    EMPTY = "empty"
    DEFAULTS = "defaults"
    BASELINE = "baseline"


@dataclass(frozen=True, kw_only=True)
class Request:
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

    @property
    def spares_jobs(self) -> bool:
        """Whether some jobs are outside the scope, and must go on undisturbed."""
        return self.user is not None or self.only == "reservations"


@dataclass(frozen=True, kw_only=True)
class Costs:
    """Seconds that a scheduler takes: for each job, and for each whole cold route."""

    cancel_running: float = 0.015
    cancel_queued: float = 0.005
    force_running: float = 0.005
    force_queued: float = 0.001
    restore: float = 5.0
    rebuild: float = 15.0


@dataclass(frozen=True, kw_only=True)
class Site:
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


@dataclass(frozen=True, kw_only=True)
class Workload:
    """How much there is to remove."""

    jobs: int = 0
    """Unfinished jobs, running ones and running subjobs included."""
    running: int = 0
    history: int = 0
    reservations: int = 0
    on_hosts: int = 0
    """Jobs of which an execution daemon still has a record."""
    obstacle: str | None = None
    """Why the caller may not remove all this, and what to do. A reset is then refused."""

    @property
    def not_running(self) -> int:
        return self.jobs - self.running + self.history

    @property
    def total(self) -> int:
        return self.jobs + self.history + self.reservations + self.on_hosts

    def __str__(self) -> str:
        parts = [f"{counted(self.jobs, 'job')} ({self.running} running)"]
        if self.history:
            parts.append(counted(self.history, "finished job"))
        if self.reservations:
            parts.append(counted(self.reservations, "reservation"))
        if self.on_hosts > self.running:
            parts.append(f"{counted(self.on_hosts, 'job record')} on execution hosts")
        return ", ".join(parts)


@dataclass(frozen=True)
class Problem:
    """One reason why an installation is unhealthy."""

    part: str
    message: str
    log: tuple[str, ...] = ()
    passing: bool = field(default=False, kw_only=True)
    """Whether waiting may cure it, as with a node that is still coming up."""
    happened_at: float | None = field(default=None, kw_only=True)
    """Set for an event, such as a core dump. The first reset after it accepts it."""

    def __str__(self) -> str:
        return "\n    ".join([f"{self.part}: {self.message}", *self.log])


def counted(number: int, noun: str) -> str:
    ending = "" if number == 1 else "es" if noun.endswith("s") else "s"
    return f"{number:,} {noun}{ending}"


def named(reasons: Mapping[str, str]) -> str:
    return "; ".join(f"{name} ({reason})" for name, reason in sorted(reasons.items()))
