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
        end_job,
        export_baseline,
        import_baseline,
        list_baselines,
        prune_archives,
        reset,
        save_baseline,
        status,
        strategies,
        wait,
    )
    from pbsreset.results import Problem, Report, Status, Workload
else:

    def __getattr__(name: str) -> object:
        # Import on first use, since every pytest run loads this package for its plugin.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from pbsreset import api, results

        return getattr(api if hasattr(api, name) else results, name)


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
    "end_job",
    "export_baseline",
    "import_baseline",
    "list_baselines",
    "prune_archives",
    "reset",
    "save_baseline",
    "status",
    "strategies",
    "wait",
]
