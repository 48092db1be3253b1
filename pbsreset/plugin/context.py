"""What the core lends to a scheduler plugin for the length of one call."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

from pbsreset.errors import ResetFailed, TimedOut
from pbsreset.plugin.model import Request, Settings
from pbsreset.transport import commands
from pbsreset.transport.deadline import Deadline
from pbsreset.transport.hosts import Hosts
from pbsreset.transport.shapes import conform


@dataclass
class PluginJournal:
    """The plugin's part of the journal. Outside a reset it is only kept in memory."""

    settings: Settings = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)

    def save(self) -> None:
        """The core's journal writes itself to disk here."""


class SchedulerContext:
    def __init__(self, request: Request, progress: Callable[[str], None] | None = None) -> None:
        self.request = request
        self.deadline = Deadline(request.timeout)
        self.hosts = Hosts(self.deadline, request.remote_command, request.server_only)
        self.journal = PluginJournal()
        self.warnings: list[str] = []
        self.progress: Callable[[str], None] = progress or (lambda text: None)
        self.should_give_way: Callable[[float], bool] = lambda seconds_left: False
        """Given how long a removal has yet to run, says whether to stop it for a quicker route."""
        self.patience_seconds = math.inf
        """How long one request or command may go unanswered in the present step."""
        self.limits_commands = False
        """Whether programs keep to the patience too. Released plugins count on the deadline."""

    @contextmanager
    def awaiting_answer(self) -> Iterator[None]:
        """Within the block, time is up once the patience is."""
        seconds = self.patience_seconds
        is_the_limit = seconds < self.deadline.remaining()
        try:
            with self.deadline.limited(seconds):
                yield
        except TimedOut as error:
            if not is_the_limit:
                raise
            raise TimedOut(
                f"{error}: no answer in {seconds:.0f} s\n  a hook may be holding the server up; "
                "--strategy restore and --strategy wipe need no answer from it"
            ) from None

    def forecast(self, seconds_left: float) -> None:
        """Like `should_give_way`, but raises in place of returning true."""
        if self.should_give_way(seconds_left):
            raise ResetFailed(f"removing the rest would take about {seconds_left:.0f} s")

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)

    def remember(self, earlier: Settings) -> None:
        """Journal values before changing them. The core hands the earliest ones to `resume`."""
        for section, values in earlier.items():
            self.journal.settings[section] = values | self.journal.settings.get(section, {})
        if earlier:
            self.journal.save()

    def keep_fact(self, key: str, value: Any) -> None:
        """Journal a fact that must outlive the home, until a reset has been verified."""
        self.journal.facts[key] = value
        self.journal.save()

    def fact(self, key: str, shape: Any = Any) -> Any:
        """None if there is none, or if it is not of this type, such as `list[str]`."""
        with suppress(TypeError):
            return conform(self.journal.facts.get(key), shape)
        return None

    # Other names for the two above, which released plugins call.
    note, noted = keep_fact, fact

    def command(
        self,
        *arguments: str | os.PathLike[str],
        stdin: str = "",
        user: str | None = None,
        environment: Mapping[str, str | None] | None = None,
        check: bool = True,
    ) -> commands.Result:
        """Run a program on this host, within the deadline.

        `environment` adds to the caller's, and takes away each variable that it sets to None.
        """
        words = [os.fspath(argument) for argument in arguments]
        with self.awaiting_answer() if self.limits_commands else nullcontext():
            return commands.run(words, self.deadline, stdin, user, environment or {}, check)

    def query(
        self,
        *arguments: str | os.PathLike[str],
        environment: Mapping[str, str | None] | None = None,
        check: bool = True,
    ) -> commands.Result:
        """A quicker `command`, for a program that takes no input and leaves no process behind."""
        words = [os.fspath(argument) for argument in arguments]
        with self.awaiting_answer() if self.limits_commands else nullcontext():
            return commands.query(words, self.deadline, environment or {}, check)
