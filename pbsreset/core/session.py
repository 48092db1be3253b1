"""What the core lends to a scheduler plugin for the length of one call."""

import os
import time
from collections.abc import Callable, Mapping
from typing import Any

from pbsreset.core.deadline import Deadline
from pbsreset.core.journal import Journal
from pbsreset.core.model import Request, Settings
from pbsreset.system import commands
from pbsreset.system.hosts import Hosts


class Session:
    def __init__(self, request: Request, progress: Callable[[str], None] | None = None) -> None:
        self.request = request
        self.began = time.time()
        self.deadline = Deadline(request.timeout)
        self.hosts = Hosts(self.deadline, request.remote_command)
        self.journal = Journal()
        self.warnings: list[str] = []
        self.progress: Callable[[str], None] = progress or (lambda text: None)
        self.forecast: Callable[[float], None] = lambda seconds_left: None
        """Told how long a removal has yet to run, it raises if another route is quicker."""

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)

    def remember(self, earlier: Settings) -> None:
        """Journal values before changing them. The core hands the earliest ones to `resume`."""
        for section, values in earlier.items():
            self.journal.settings[section] = values | self.journal.settings.get(section, {})
        if earlier:
            self.journal.save()

    def note(self, key: str, value: Any) -> None:
        """Journal a fact that must outlive the home, until a reset has been verified."""
        self.journal.notes[key] = value
        self.journal.save()

    def noted(self, key: str) -> Any:
        return self.journal.notes.get(key)

    def command(
        self,
        *arguments: str | os.PathLike[str],
        stdin: str = "",
        user: str | None = None,
        environment: Mapping[str, str] | None = None,
        check: bool = True,
    ) -> commands.Result:
        """Run a program on this host, within the deadline. `environment` adds to the caller's."""
        words = [os.fspath(argument) for argument in arguments]
        return commands.run(words, self.deadline, stdin, user, environment or {}, check)
