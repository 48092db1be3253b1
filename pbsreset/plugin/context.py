"""What the core lends to a scheduler plugin for the length of one call."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from pbsreset.errors import TimedOut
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

    def remember(self, earlier: Settings) -> None:
        """Add settings to put back. For one that is there already, the earlier value stays."""
        for section, values in earlier.items():
            self.settings[section] = values | self.settings.get(section, {})
        if earlier:
            self.save()

    def forget_settings(self, sections: Iterable[str]) -> None:
        """These sections need not be put back any more."""
        dropped = self.settings.keys() & sections
        self.settings = {name: one for name, one in self.settings.items() if name not in dropped}
        if dropped:
            self.save()

    def keep_fact(self, key: str, value: Any) -> None:
        self.facts[key] = value
        self.save()


class SchedulerContext:
    def __init__(self, request: Request, progress: Callable[[str], None] | None = None) -> None:
        self.request = request
        self.began = time.monotonic()
        self.deadline = Deadline(request.timeout)
        self.hosts = Hosts(self.deadline, request.remote_command, request.server_only)
        self.journal = PluginJournal()
        self.warnings: list[str] = []
        self.progress: Callable[[str], None] = progress or (lambda text: None)
        self.should_give_way: Callable[[float], bool] = lambda seconds_left: False
        """Given how long a removal has yet to run, says whether to stop it for a quicker route."""
        self.request_timeout = math.inf
        """How long one request or command may go unanswered in the present step."""
        self.processes_killed = 0
        """A plugin adds the job processes that it kills by itself, for the report."""
        self.baseline_saved_at = math.inf
        """When the baseline that is being compared was saved, in seconds since 1970."""

    @contextmanager
    def awaiting_answer(self) -> Iterator[None]:
        """Apply the request timeout to the block."""
        seconds = self.request_timeout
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

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)

    def remember(self, earlier: Settings) -> None:
        """Journal values before changing them. The core hands the earliest ones to `resume`."""
        self.journal.remember(earlier)

    def keep_fact(self, key: str, value: Any) -> None:
        """Journal a fact that must outlive the home, until a reset has been verified."""
        self.journal.keep_fact(key, value)

    def fact(self, key: str, shape: Any = Any) -> Any:
        """A kept fact. None if it is missing or does not have this shape, such as `list[str]`."""
        with suppress(TypeError):
            return conform(self.journal.facts.get(key), shape)
        return None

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
        with self.awaiting_answer():
            return commands.run(words, self.deadline, stdin, user, environment or {}, check)

    def query(
        self,
        *arguments: str | os.PathLike[str],
        environment: Mapping[str, str | None] | None = None,
        check: bool = True,
    ) -> commands.Result:
        """A quicker `command`, for a program that takes no input and leaves no process behind."""
        words = [os.fspath(argument) for argument in arguments]
        with self.awaiting_answer():
            return commands.query(words, self.deadline, environment or {}, check)

    def query_all(
        self, queries: list[list[str]], environment: Mapping[str, str | None] | None = None
    ) -> list[commands.Result]:
        """Several of `query`, side by side. Raises if any of them fails."""
        with self.awaiting_answer():
            return commands.query_all(queries, self.deadline, environment or {}, True)
