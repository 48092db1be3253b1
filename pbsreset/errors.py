"""The errors that pbsreset raises, each with its exit code, and messages that name options."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from pbsreset.results import Report


class Option(NamedTuple):
    """An option that a message names. With a value, the user is told to set it to that."""

    name: str
    """As a Python argument, such as `server_only`."""
    value: str | bool | None = None


Wording = Callable[[Option], str]


def as_flag(option: Option) -> str:
    flag = f"--{option.name.replace('_', '-')}"
    if option.value is None:
        return flag
    return f"add {flag}" if option.value is True else f"add {flag} {option.value}"


def as_argument(option: Option) -> str:
    return option.name if option.value is None else f"pass {option.name}={option.value!r}"


class Message(str):
    """Text that names options. It reads as for the command; `worded` puts it for other callers.

    Build a longer one from it with `Message(...)`, since an f-string keeps only the flags.
    """

    parts: tuple[str | Option, ...]

    def __new__(cls, *parts: str | Option) -> Message:
        message = super().__new__(cls, _joined(parts, as_flag))
        message.parts = parts
        return message


def worded(text: str, wording: Wording) -> str:
    """The text of a warning or an error, with each option as this caller would write it."""
    return _joined(text.parts, wording) if isinstance(text, Message) else text


def _joined(parts: tuple[str | Option, ...], wording: Wording) -> str:
    return "".join(
        wording(part) if isinstance(part, Option) else worded(part, wording) for part in parts
    )


class PbsResetError(Exception):
    """Base of all the errors below. One raised by `reset` has the `report` of what was done."""

    exit_code = 1
    report: Report | None = None

    @property
    def message(self) -> str:
        """Like `str(error)`, but a Message stays one."""
        return self.args[0] if self.args and isinstance(self.args[0], Message) else str(self)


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
