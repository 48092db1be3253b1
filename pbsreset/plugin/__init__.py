"""The protocols of strategy and scheduler plugins, and the data that crosses them."""

from pbsreset.errors import Refused, ResetFailed, SchedulerError, TimedOut, Unhealthy
from pbsreset.plugin.context import SchedulerContext
from pbsreset.plugin.model import Configuration, Costs, EndState, Job, Settings, SiteFacts
from pbsreset.plugin.portability import Mistake, Portability, Portable
from pbsreset.plugin.private import Private, PrivatePlace, PrivateSetup
from pbsreset.plugin.scheduler import (
    Canary,
    Configure,
    FindOutput,
    Force,
    JobOutput,
    ListJobs,
    Purge,
    Rebuild,
    Repair,
    Restore,
    Scheduler,
    TagJobs,
    TellAge,
)
from pbsreset.plugin.strategy import ObservedSituation, Plan, Step, StepContext, Strategy
from pbsreset.results import Problem, ProblemKind, Workload
from pbsreset.spelling import hint
from pbsreset.toolkit.onhost.marks import Mark
from pbsreset.transport.shapes import conform

__all__ = [
    "Canary",
    "Configuration",
    "Configure",
    "Costs",
    "EndState",
    "FindOutput",
    "Force",
    "Job",
    "JobOutput",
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
    "ProblemKind",
    "Purge",
    "Rebuild",
    "Refused",
    "Repair",
    "ResetFailed",
    "Restore",
    "Scheduler",
    "SchedulerContext",
    "SchedulerError",
    "Settings",
    "SiteFacts",
    "Step",
    "StepContext",
    "Strategy",
    "TagJobs",
    "TellAge",
    "TimedOut",
    "Unhealthy",
    "Workload",
    "conform",
    "hint",
]
