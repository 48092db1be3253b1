"""The frozen configuration of a test session."""

from __future__ import annotations

import shlex
from dataclasses import dataclass
from pathlib import Path

from pbsreset.core.options import Target, request_for
from pbsreset.errors import Message, Option, UsageError, as_flag
from pbsreset.plugin.model import Request
from pbsreset.toolkit.machine import own_name


@dataclass(frozen=True)
class SessionConfig:
    target: Target
    strategy: str = "auto"
    baseline: str | Path | None = None
    """A saved baseline's name or an exported file, as `name_or_file` tells them apart."""
    scope: str = "all"
    sudo: bool = False
    private_folder: Path | None = None
    """If given, the session refuses any scheduler whose home is not in this folder."""
    follows_crash: bool = False
    """Whether the caller saw a session die just now, so that all that is there is that one's."""
    session_jobs: tuple[str, ...] = ()
    """Patterns for the names of the tests' jobs that stay until the session ends."""

    def __post_init__(self) -> None:
        scope = Option("scope")
        if self.scope not in ("all", "own"):
            raise UsageError(Message(scope, f" takes all or own, not {self.scope!r}"))
        if self.is_own and self.sudo:
            raise UsageError(Message("the ", scope, " own needs no root; drop ", Option("sudo")))
        if self.is_own and self.baseline is not None:
            reason = " own leaves the configuration alone; drop "
            raise UsageError(Message("the ", scope, reason, Option("baseline")))
        self.request()

    @property
    def is_own(self) -> bool:
        return self.scope == "own"

    def request(self) -> Request:
        """What every call of the session has in common. It names no baseline."""
        target = self.target
        if self.is_own and not target.get("remote_command"):
            # An ordinary user has no business logging in to every node of a shared cluster.
            target = {**target, "server_only": True}
        return request_for(
            target,
            strategy=self.strategy,
            in_test_run=True,
            own_scope=self.is_own,
            user=own_name() if self.is_own else None,
        )

    def command(self, *words: str) -> str:
        """A pbsreset command that reaches the same scheduler, quoted for a message."""
        flags = []
        for name, value in {**self.target, "timeout": None, "sudo": self.sudo}.items():
            if value:
                flags += [as_flag(Option(name)), *([] if value is True else [str(value)])]
        return f"`{shlex.join(['pbsreset', *words, *flags])}`"
