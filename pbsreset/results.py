"""What pbsreset tells its caller. `--json` prints these fields."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum


@dataclass(frozen=True)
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
    waiting_subjobs: int = 0
    """Of arrays, each of which is one of `jobs`. They take time to remove all the same."""
    triggers: int = 0
    """Programs that the server is to run on some event."""

    @property
    def not_running(self) -> int:
        return self.jobs - self.running + self.history + self.waiting_subjobs

    @property
    def total(self) -> int:
        return self.jobs + self.history + self.reservations + self.triggers + self.on_hosts

    def __str__(self) -> str:
        parts = [f"{counted(self.jobs, 'job')} ({self.running} running)"]
        if self.waiting_subjobs:
            parts.append(counted(self.waiting_subjobs, "waiting subjob"))
        if self.history:
            parts.append(counted(self.history, "finished job"))
        if self.reservations:
            parts.append(counted(self.reservations, "reservation"))
        if self.triggers:
            parts.append(counted(self.triggers, "trigger"))
        if self.on_hosts > self.running:
            parts.append(f"{counted(self.on_hosts, 'job record')} on execution hosts")
        return ", ".join(parts)


class ProblemKind(str, Enum):
    """What a program can act on. The `part` and `message` of a Problem are only for people."""

    DEAD = "dead"
    FROZEN = "frozen"
    LOOPING = "looping"
    MISSING_HOME = "missing-home"
    FULL_DISK = "full-disk"
    CORE_FILE = "core-file"
    NO_NODE = "no-node"
    """No job can run, or none on this node, although every daemon is up."""
    OTHER = "other"


@dataclass(frozen=True)
class Problem:
    """One reason why an installation is unhealthy."""

    part: str
    message: str
    log: tuple[str, ...] = ()
    passing: bool = False
    """Whether waiting may cure it, as with a node that is still coming up."""
    happened_at: float | None = None
    """Set for an event, such as a core dump. The first reset after it accepts it."""
    kind: ProblemKind = ProblemKind.OTHER

    def __str__(self) -> str:
        return "\n    ".join([f"{self.part}: {self.message}", *self.log])


def counted(number: int, noun: str) -> str:
    ending = "" if number == 1 else "es" if noun.endswith("s") else "s"
    return f"{number:,} {noun}{ending}"


@dataclass(frozen=True)
class Report:
    ok: bool = False
    error: str | None = None
    scheduler: str | None = None
    strategy: str | None = None
    reason: str | None = None
    end_state: str | None = None
    dry_run: bool = False
    steps: tuple[str, ...] = ()
    jobs_removed: int = 0
    history_removed: int = 0
    reservations_removed: int = 0
    processes_killed: int = 0
    drift: tuple[str, ...] = ()
    repaired: tuple[str, ...] = ()
    suspects: tuple[str, ...] = ()
    uninspected_hosts: dict[str, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    archive: str | None = None
    seconds: float = 0.0
    fallbacks: tuple[str, ...] = ()
    """In a dry run, or after a question: the strategies that may follow if this one fails."""
    server: str | None = None

    def __str__(self) -> str:
        removed = [counted(self.jobs_removed, "job")]
        if self.history_removed:
            removed.append(counted(self.history_removed, "finished job"))
        if self.reservations_removed:
            removed.append(counted(self.reservations_removed, "reservation"))
        done = f"removed {', '.join(removed)}, killed {counted(self.processes_killed, 'process')}"
        if self.drift:
            done += f", undid {counted(len(self.drift), 'change')}"
        verdict = "verified healthy" if self.ok else "not verified"
        logs = f"; logs are in {self.archive}" if self.archive else ""
        outcome = f"{verdict} in {self.seconds:.2f} s, on {self.scheduler} server {self.server}"
        line = f"{self.strategy} ({self.reason}): {done}, {outcome}{logs}"
        if unseen := ", ".join(sorted(self.uninspected_hosts)):
            line += f"; processes and files were not inspected on {unseen}"
        return line


@dataclass(frozen=True)
class Status:
    ok: bool
    scheduler: str
    version: str
    server: str
    home: str
    workload: Workload | None
    """None when the server cannot be asked."""
    job_processes: int
    problems: tuple[Problem, ...]
    suspects: tuple[str, ...]
    uninspected_hosts: dict[str, str]
    warnings: tuple[str, ...]
    remedy: str | None = None
    """If not `ok`: what a plain reset would do, or else what the user can."""
