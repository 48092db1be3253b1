"""Turns a caller's arguments into a Request, or says what is wrong with them."""

from __future__ import annotations

import math
import os
import pwd
import shlex
from dataclasses import replace
from typing import Any, TypedDict

from pbsreset.baselines.store import checked_name
from pbsreset.core import registry
from pbsreset.errors import Message, Option, UsageError
from pbsreset.plugin.model import EndState, Request
from pbsreset.spelling import hint
from pbsreset.transport.hosts import NO_REMOTE_ACCESS

_LONGEST_TIMEOUT = 7 * 24 * 3600
_AIMS = {
    EndState.EMPTY: "keep the configuration (--preserve-state)",
    EndState.DEFAULTS: "reach the defaults (--no-preserve-state)",
    EndState.BASELINE: "return to a saved state (--baseline)",
}


class Target(TypedDict, total=False):
    """The keyword arguments that every call takes."""

    scheduler: str | None
    server: str | None
    remote_command: str | None
    server_only: bool
    timeout: float


def request_for(target: Target, **others: Any) -> Request:
    if unknown := set(target) - set(Target.__annotations__):
        meant = hint(min(unknown), [*Target.__annotations__, *others])
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}{meant}")
    request = Request(**target, **others)
    if not 0 < request.timeout <= _LONGEST_TIMEOUT:
        raise UsageError(
            Message(Option("timeout"), f" must be above 0 and at most {_LONGEST_TIMEOUT} seconds")
        )
    if request.threshold is not None and request.threshold < 0:
        raise UsageError("--threshold must be 0 or more")
    if request.kill_rate is not None and not 0 < request.kill_rate < math.inf:
        raise UsageError("--kill-rate must be above 0")
    if request.only not in (None, "jobs", "reservations"):
        meant = hint(str(request.only), ["jobs", "reservations"])
        raise UsageError(f"--only takes jobs or reservations, not {request.only!r}{meant}")
    if request.baseline is not None:
        checked_name(request.baseline)
    if request.remote_command is not None:
        _check_command(request.remote_command)
    if request.server_only and request.remote_command not in (None, NO_REMOTE_ACCESS):
        raise UsageError(
            Message(
                Option("server_only"),
                " reaches no other host, so drop it or ",
                Option("remote_command"),
            )
        )
    if request.user is not None:
        _check_user(request.user)
    return request


def with_end_state(request: Request, preserve_state: bool | None) -> Request:
    reachable = registry.strategy(request.strategy, lambda warning: None).end_states
    if request.baseline is not None and preserve_state is not None:
        raise UsageError("--baseline names the end state itself; drop --(no-)preserve-state")
    if request.baseline is not None:
        end_state = EndState.BASELINE
    elif preserve_state is None:
        end_state = reachable[0]
    else:
        end_state = EndState.EMPTY if preserve_state else EndState.DEFAULTS
    if end_state not in reachable:
        raise UsageError(
            f"the strategy {request.strategy} cannot {_AIMS[end_state]}; "
            f"it can only {' or '.join(_AIMS[state] for state in reachable)}"
        )
    if (request.user or request.only) and end_state is not EndState.EMPTY:
        flag = "--user" if request.user else "--only"
        raise UsageError(f"{flag} leaves the rest alone, so it needs --preserve-state")
    return replace(request, end_state=end_state)


def _check_command(prefix: str) -> None:
    try:
        if not shlex.split(prefix):
            raise ValueError("it is empty")
    except ValueError as error:
        raise UsageError(Message("cannot read ", Option("remote_command"), f": {error}")) from None


def _check_user(name: str) -> None:
    try:
        pwd.getpwnam(name)
    except (KeyError, ValueError):
        raise UsageError(f"there is no user {name!r} on {os.uname().nodename}") from None
