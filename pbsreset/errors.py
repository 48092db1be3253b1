"""The errors that pbsreset raises, each with the exit code that the command gives for it."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pbsreset.results import Report


class PbsResetError(Exception):
    """Base of all the errors below. One raised by `reset` has the `report` of what was done."""

    exit_code = 1
    report: "Report | None" = None


class UsageError(PbsResetError):
    """The request is malformed or contradicts itself."""

    exit_code = 2


class Refused(PbsResetError):
    """The request was turned down, and nothing was changed."""

    exit_code = 3


class ResetFailed(PbsResetError):
    """The end state was not reached, or could not be verified."""


class SchedulerError(ResetFailed):
    """The scheduler did not answer, or rejected what it was asked."""


class TimedOut(ResetFailed):
    """A deadline passed. The message names what was being waited for."""


class Unhealthy(ResetFailed):
    """A daemon, the datastore or a node is not fit for use."""


class HostsUninspected(ResetFailed):
    """An execution host could not be reached, so nothing is claimed for it."""
