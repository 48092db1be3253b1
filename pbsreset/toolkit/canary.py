"""Runs one real job as an ordinary user, and removes every trace of it."""

from __future__ import annotations

import os
import pwd
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from pbsreset.plugin import SchedulerContext, TimedOut, Unhealthy
from pbsreset.toolkit.machine import ordinary_user
from pbsreset.transport.commands import Result

PROOF = 42
"""The job's exit status. None of a scheduler's own failures gives this one."""
_SCRIPT = f"#!/bin/sh\nexit {PROOF}\n"
_MOST_REJECTIONS_SHOWN = 5


class CanaryJob(ABC):
    seconds = 60.0

    def __init__(self, context: SchedulerContext, user: str | None = None) -> None:
        self.context = context
        self.user = user or ordinary_user()
        self.name = f"pbsreset-canary-{os.urandom(4).hex()}"

    @abstractmethod
    def submit(self) -> None:
        """Submit a job that exits with PROOF, through `command`."""

    @abstractmethod
    def outcome(self) -> object:
        """None while the job is unfinished. Then its exit status, or text on why it has none."""

    @abstractmethod
    def remove(self, waited: float) -> bool:
        """Ask for the job to go, and say whether it has. Called until it says so."""

    def obstacle(self) -> str | None:
        """Why no job could run now."""
        return None

    def why_waiting(self) -> str:
        return "the scheduler gives no reason"

    def command(
        self,
        words: list[str],
        stdin: str,
        environment: Mapping[str, str | None],
        check: bool = True,
    ) -> Result:
        """Run a program as the job's user."""
        environment = {**environment, "HOME": pwd.getpwnam(self.user).pw_dir}
        result = self.context.command(
            *words, stdin=stdin, user=self.user, environment=environment, check=False
        )
        if check and result.code:
            raise self._failure(f"was not accepted: {result.err.strip()}")
        return result

    def submit_with_any(
        self,
        choices: Iterable[Sequence[str]],
        words: list[str],
        environment: Mapping[str, str | None],
        trial: str | None = None,
    ) -> Result:
        """Submit the script with each list of options in turn, until a job's id is printed.

        `trial` is an option with which the command only tells whether such a job could run.
        """
        send = partial(self.command, stdin=_SCRIPT, environment=environment, check=False)
        rejections = []
        for options in choices:
            result = send([*words, *options, trial]) if trial else None
            if not (result and result.code):
                result = send([*words, *options])
                if result.out.strip():
                    return result
            rejections.append(f"with {' '.join(options) or 'no options'}: {result.err.strip()}")
        raise self._failure("\n  ".join(["was not accepted", *rejections[:_MOST_REJECTIONS_SHOWN]]))

    def run(self) -> None:
        deadline = self.context.deadline
        if obstacle := self.obstacle():
            raise self._failure(f"cannot run, because {obstacle}")
        try:
            with deadline.limited(deadline.allowance(self.seconds)):
                self.submit()
                for _ in deadline.poll("the canary job"):
                    if (outcome := self.outcome()) is not None:
                        break
        except TimedOut:
            with deadline.tidying():
                raise self._failure(f"did not finish: {self.why_waiting()}") from None
        finally:
            with deadline.tidying():
                for waited in deadline.poll("the canary job to go"):
                    if self.remove(waited):
                        break
        if str(outcome) != str(PROOF):
            is_status = str(outcome).lstrip("-").isdigit()
            raise self._failure(f"failed: {'its exit status is ' * is_status}{outcome}")

    def _failure(self, what: str) -> Unhealthy:
        return Unhealthy(f"the canary job of user {self.user} {what}")
