"""What pbsreset tells its caller. `--json` prints these fields."""

from dataclasses import dataclass, field

from pbsreset.core.model import Problem, Workload, counted


@dataclass(frozen=True, kw_only=True)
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
        return f"{self.strategy} ({self.reason}): {done}, {verdict} in {self.seconds:.2f} s{logs}"


@dataclass(frozen=True, kw_only=True)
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
