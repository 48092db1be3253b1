"""The protocols of strategy and scheduler plugins, and the data that crosses them."""

from pbsreset.errors import Refused, ResetFailed, SchedulerError, TimedOut, Unhealthy
from pbsreset.plugin.context import SchedulerContext
from pbsreset.plugin.model import Configuration, Costs, EndState, Job, Settings, SiteFacts
from pbsreset.plugin.portability import Mistake, Portability, Portable
from pbsreset.plugin.private import Private, PrivatePlace, PrivateSetup
from pbsreset.plugin.scheduler import (
    Canary,
    Configure,
    Force,
    ListJobs,
    Purge,
    Rebuild,
    Repair,
    Restore,
    Scheduler,
)
from pbsreset.plugin.strategy import ObservedSituation, Plan, Step, StepContext, Strategy
from pbsreset.results import Problem, Workload
from pbsreset.toolkit.onhost.marks import Mark
from pbsreset.transport.shapes import conform
from pbsreset.transport.spelling import hint

# Other names for the same classes, which released plugins import.
Run, Session, Site, Situation = StepContext, SchedulerContext, SiteFacts, ObservedSituation

__all__ = [
    "Canary",
    "Configuration",
    "Configure",
    "Costs",
    "EndState",
    "Force",
    "Job",
    "ListJobs",
    "Mark",
    "Mistake",
    "ObservedSituation",
    "Plan",
    "Portability",
    "Portable",
    "Private",
    "PrivatePlace",
    "PrivateSetup",
    "Problem",
    "Purge",
    "Rebuild",
    "Refused",
    "Repair",
    "ResetFailed",
    "Restore",
    "Run",
    "Scheduler",
    "SchedulerContext",
    "SchedulerError",
    "Session",
    "Settings",
    "Site",
    "SiteFacts",
    "Situation",
    "Step",
    "StepContext",
    "Strategy",
    "TimedOut",
    "Unhealthy",
    "Workload",
    "conform",
    "hint",
]
