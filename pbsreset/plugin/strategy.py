"""What a strategy plugin is given, and what it returns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeVar, cast

from pbsreset.plugin.model import Baseline, EndState, Request, SiteFacts
from pbsreset.plugin.scheduler import Rebuild, Scheduler, require
from pbsreset.results import Problem, Workload

Capability = TypeVar("Capability")


@dataclass(frozen=True)
class ObservedSituation:
    """What was asked for, and what the core saw before it asked for a plan."""

    request: Request
    scheduler: str
    site: SiteFacts
    capabilities: frozenset[type]
    workload: Workload | None
    """None when the server cannot be asked."""
    job_processes: int = 0
    problems: tuple[Problem, ...] = ()
    uninspected_hosts: tuple[str, ...] = ()
    baseline: Baseline | None = None
    """The named baseline, or the defaults if they are wanted and an earlier wipe recorded them."""
    drift: tuple[str, ...] = ()

    def require(self, capability: type) -> None:
        """Raise Refused, naming the capability, if the scheduler lacks it."""
        require(capability, self.capabilities, self.scheduler)


@dataclass(frozen=True)
class StepContext:
    """What a strategy's steps act through. The core fills in the private fields."""

    scheduler: Scheduler
    situation: ObservedSituation
    warn: Callable[[str], None]
    _record_processes: Callable[[], None]
    _kill_processes: Callable[[], None]
    _repeat_until_empty: Callable[[Callable[[], object]], None]
    _archive_configuration: Callable[[str], None]
    _archive_logs: Callable[[dict[str, dict[str, str]]], None]

    def capability(self, kind: Callable[..., Capability]) -> Capability:
        """The scheduler, seen as one of the optional protocols."""
        self.situation.require(cast(type, kind))
        return cast(Capability, self.scheduler)

    def record_processes(self) -> None:
        """Journal which processes are the jobs'. Call it before anything removes a job."""
        self._record_processes()

    def kill_processes(self) -> None:
        """Kill the recorded processes and all that they have started since, on every host."""
        self._kill_processes()

    def repeat_until_empty(self, remove: Callable[[], object]) -> None:
        """Call `remove`, and wait for the jobs to go. Call it again whenever they stop going."""
        self._repeat_until_empty(remove)

    def archive_configuration(self) -> None:
        self._archive_configuration(self.capability(Rebuild).describe())

    def archive_logs(self) -> None:
        """Move the logs and core files out of the home. The daemons must have been stopped."""
        self._archive_logs(self.capability(Rebuild).log_files())


@dataclass(frozen=True)
class Step:
    name: str
    action: Callable[[StepContext], object]
    replaces_home: bool = False
    """If a run is killed once such a step has begun, the next run finishes this plan."""


@dataclass(frozen=True)
class Plan:
    reason: str
    steps: tuple[Step, ...]
    seconds: float = 0.0
    """An estimate. `auto` passes over a plan that has none."""
    strategy: str | None = None
    """Set by a strategy that hands the work to another."""
    uses_copy: bool = False
    """Whether the home is replaced by the baseline's cold copy, rather than by a new one."""
    fallback: Plan | None = None
    """Tried if this plan fails, or if jobs stop going away."""
    gentle: bool = False
    """Whether jobs get their signals and epilogues, which `auto` prefers up to its threshold."""
    restarts: bool = False
    """Whether it uses the capability Purge, which `auto` keeps for loads over its threshold."""

    @property
    def cold(self) -> bool:
        return any(step.replaces_home for step in self.steps)


class Strategy(Protocol):
    """One that also has `may_be_chosen = True` is among those that `auto` ranks."""

    destroys: str
    end_states: tuple[EndState, ...]
    """The end states that it can reach. The first is the default."""

    def plan(self, situation: ObservedSituation) -> Plan:
        """Change nothing. Raise Refused, with the reason, if this strategy cannot serve."""
