"""Put a test batch scheduler back to a known state, and prove it."""

from typing import TYPE_CHECKING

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

if TYPE_CHECKING:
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
else:

    def __getattr__(name: str) -> object:
        # Every pytest run imports this package for its plugin, and should not pay for the rest.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from pbsreset import api
        from pbsreset.core import model

        return getattr(api if hasattr(api, name) else model, name)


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
