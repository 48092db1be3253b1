"""What a strategy plugin is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from pbsreset.core.baselines import Baseline
from pbsreset.core.model import EndState, Problem, Request, Site, Workload
from pbsreset.core.scheduler import require

if TYPE_CHECKING:
    from pbsreset.core.run import Run


@dataclass(frozen=True, kw_only=True)
class Situation:
    request: Request
    scheduler: str
    site: Site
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
class Step:
    name: str
    action: Callable[["Run"], object]
    replaces_home: bool = field(default=False, kw_only=True)
    """Once such a step has begun there is no way back, so the next run finishes this plan."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    reason: str
    steps: tuple[Step, ...]
    seconds: float = 0.0
    """An estimate, for choosing between plans."""
    strategy: str | None = None
    """Set by a strategy that hands the work to another."""
    uses_copy: bool = False
    """Whether the home is replaced by the baseline's cold copy, rather than by a new one."""
    fallback: "Plan | None" = None
    """Tried if this plan fails, or if jobs stop going away."""

    @property
    def cold(self) -> bool:
        return any(step.replaces_home for step in self.steps)


class Strategy(Protocol):
    destroys: str
    end_states: tuple[EndState, ...]
    """Those it can reach. The first is meant when the user names none."""

    def plan(self, situation: Situation) -> Plan:
        """Change nothing. Raise Refused, with the reason, if this strategy cannot serve."""
