"""All that a strategy or scheduler plugin needs to import."""

from pbsreset.core.model import Configuration, Costs, EndState, Problem, Settings, Site, Workload
from pbsreset.core.run import Run
from pbsreset.core.scheduler import Canary, Configure, Force, Rebuild, Repair, Restore, Scheduler
from pbsreset.core.session import Session
from pbsreset.core.strategy import Plan, Situation, Step, Strategy
from pbsreset.errors import Refused, SchedulerError, Unhealthy
from pbsreset.onhost.marks import Mark

__all__ = [
    "Canary",
    "Configuration",
    "Configure",
    "Costs",
    "EndState",
    "Force",
    "Mark",
    "Plan",
    "Problem",
    "Rebuild",
    "Refused",
    "Repair",
    "Restore",
    "Run",
    "Scheduler",
    "SchedulerError",
    "Session",
    "Settings",
    "Site",
    "Situation",
    "Step",
    "Strategy",
    "Unhealthy",
    "Workload",
]
