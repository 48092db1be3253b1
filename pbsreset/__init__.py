"""Put a test batch scheduler back to a known state, and prove it."""

from pbsreset.api import (
    delete_baseline,
    diff_baseline,
    list_baselines,
    prune_archives,
    reset,
    save_baseline,
    status,
    strategies,
    wait,
)
from pbsreset.core.model import Problem, Workload
from pbsreset.core.report import Report, Status
from pbsreset.errors import (
    HostsUninspected,
    PbsResetError,
    Refused,
    ResetFailed,
    SchedulerError,
    TimedOut,
    Unhealthy,
    UsageError,
)

__all__ = [
    "HostsUninspected",
    "PbsResetError",
    "Problem",
    "Refused",
    "Report",
    "ResetFailed",
    "SchedulerError",
    "Status",
    "TimedOut",
    "Unhealthy",
    "UsageError",
    "Workload",
    "delete_baseline",
    "diff_baseline",
    "list_baselines",
    "prune_archives",
    "reset",
    "save_baseline",
    "status",
    "strategies",
    "wait",
]
