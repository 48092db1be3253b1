"""The state that tests return to: a run's beginning, and the layers that fixtures put on it."""

from __future__ import annotations

import os
import pwd
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from pbsreset.baselines import differences
from pbsreset.core.options import Target, request_for, with_end_state
from pbsreset.errors import Refused, UsageError
from pbsreset.plugin.model import Request
from pbsreset.results import Report
from pbsreset.testing import beginning, errands
from pbsreset.testing.daemon_logs import Bookmark
from pbsreset.testing.errands import Snapshot
from pbsreset.transport.sudo import Runner, runner


@dataclass(eq=False)
class Layer:
    """What one fixture has added."""

    name: str
    changes: list[differences.Difference]
    jobs: frozenset[str]


class KnownState:
    def __init__(
        self,
        strategy: str,
        baseline: str | os.PathLike[str] | None,
        scope: str,
        sudo: bool,
        target: Target,
    ) -> None:
        _check(baseline, scope, sudo)
        is_file = isinstance(baseline, os.PathLike) or "/" in (baseline or "")
        self._file = Path(baseline).absolute() if baseline and is_file else None
        if scope == "own" and not target.get("remote_command"):
            # An ordinary user has no business logging in to every node of a shared cluster.
            target = {**target, "server_only": True}
        self._target, self._sudo = target, sudo
        self._request = request_for(
            target,
            strategy=strategy,
            baseline=None if is_file else baseline,
            guest=scope == "own",
            in_test_run=True,
            user=pwd.getpwuid(os.geteuid()).pw_name if scope == "own" else None,
        )
        self._runner = Runner()
        self._begun: beginning.Beginning | None = None
        self._private_folder: Path | None = None
        self.first_place: tuple[str, Path] | None = None
        """With the own scope, the server and the home that the run began with."""
        self.older_jobs: frozenset[str] = frozenset()
        """With the own scope, the jobs that were there before the run."""
        self._saved_layers: list[Layer] = []
        self._has_reset = self._is_astray = False
        self.layers: list[Layer] = []

    @contextmanager
    def opened(
        self,
        warn: Callable[[str], None],
        private_folder: Path | None = None,
        older_jobs: frozenset[str] | None = None,
    ) -> Iterator[None]:
        """Claim the server, and record the beginning. Only a home in `private_folder` will do.

        `older_jobs` are those to spare, if the run began earlier in a process that has died.
        """
        self._runner = runner(self._sudo)
        self._private_folder, self.first_place = private_folder, None
        self._check_place()
        order = beginning.Order(self._request, self._target, self._file, os.getpid(), self._flags())
        with self._runner.entered(beginning.held, order) as begun:
            self._begun, self._has_reset, self._is_astray = begun, False, False
            self.older_jobs = begun.spared if older_jobs is None else older_jobs
            is_recorded = begun.baseline == beginning.SAVED != self._request.baseline
            try:
                for warning in begun.warnings:
                    warn(warning)
                yield
            finally:
                self._begun = None
                if is_recorded and not self._is_astray:
                    self._runner.call(errands.delete_baselines, self._request, beginning.SAVED)

    def reset(
        self, strategy: str | None = None, name_leaks: bool = False
    ) -> tuple[Report, list[str] | None]:
        request = self._request_now(self.layers)
        self._check_place()
        if request.baseline and (changed := [one for one in self.layers if one.changes]):
            assert self._begun
            name = f"{self._begun.spare_name}.layers"
            if changed != self._saved_layers:
                layers = [one.changes for one in changed]
                self._runner.call(errands.save_with_changes, request, name, layers)
                self._saved_layers = changed
            request = replace(request, baseline=name)
        request = replace(request, strategy=strategy or request.strategy)
        request = with_end_state(request, None if request.baseline else True)
        # Until one reset has succeeded, no test has run that could have changed anything.
        self._is_astray = self._has_reset
        outcome = self._runner.call(errands.reset, request, name_leaks)
        self._is_astray, self._has_reset = False, True
        return outcome

    def place(self) -> list[str]:
        """The server and the home to which the environment leads now."""
        return list(map(str, runner(self._sudo).call(errands.locate, self._request)))

    def leave_as_it_is(self) -> None:
        """Keep the beginning after the end, so that the next run goes back to it."""
        self._is_astray = True

    def snapshot(self) -> Snapshot:
        """Without the jobs that are older than the run."""
        return self._runner.call(errands.snapshot, self._request_now([]))

    def add_layer(self, name: str, before: Snapshot) -> Layer:
        """Make whatever has been done since `before` a part of the state."""
        after = self.snapshot()
        changed = differences.between(before.configuration, after.configuration)
        self.layers.append(Layer(name, changed, after.jobs - before.jobs))
        return self.layers[-1]

    def bookmark(self) -> Bookmark:
        return self._runner.call(Bookmark, self._target)

    def evidence(self, bookmark: Bookmark) -> dict[str, list[str]]:
        """The jobs, and each log's lines since the bookmark."""
        logs = self._runner.call(bookmark.lines_since)
        jobs = self._runner.call(errands.describe_jobs, self._request_now([]))
        return {"jobs": jobs, **logs} if jobs else logs

    def _check_place(self) -> None:
        """Refuse if a fixture has pointed the environment at a scheduler whose jobs must stay."""
        if not (self._private_folder or self._request.guest):
            return
        server, home = place = self._runner.call(errands.locate, self._request)
        self.first_place = self.first_place or place
        if self._private_folder and self._private_folder not in home.parents:
            expected = "the private scheduler"
        elif self._request.guest and place != self.first_place:
            expected = "the scheduler that the run began with"
        else:
            return
        raise Refused(
            f"the environment leads to server {server} with home {home}, which is not {expected}; "
            "leave variables such as PBS_CONF_FILE and SLURM_CONF as they were"
        )

    def _request_now(self, layers: list[Layer]) -> Request:
        if self._begun is None:
            raise UsageError("CleanPbs.reset() works only inside its `with` block")
        spared = self.older_jobs.union(*(layer.jobs for layer in layers))
        return replace(self._request, baseline=self._begun.baseline, spared=spared)

    def _flags(self) -> str:
        given = {**self._target, "timeout": None, "sudo": self._sudo}
        return "".join(
            f" --{name.replace('_', '-')}"
            + ("" if value is True else f" {shlex.quote(str(value))}")
            for name, value in given.items()
            if value
        )


def _check(baseline: object, scope: str, sudo: bool) -> None:
    if scope not in ("all", "own"):
        raise UsageError(f"scope takes all or own, not {scope!r}")
    if scope == "own" and sudo:
        raise UsageError('scope="own" needs no root, so drop either it or sudo=True')
    if scope == "own" and baseline is not None:
        raise UsageError('scope="own" leaves the configuration alone, so it takes no baseline')
