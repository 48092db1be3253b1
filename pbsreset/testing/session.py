"""One test session: the state that its tests return to, from its beginning to its end.

CleanPbs, the unittest mixin and the pytest plugin each drive one, in this order:

    tag_jobs   from now on, the jobs that this process submits carry its tag
    begin      claim the server, make sure that nobody's work is lost, and record the state
    hand_over  a test or fixture is about to run
    add_layer  keep what a fixture has done, for as long as that fixture lives
    reset      return to the state
    end        return to the beginning, and forget it
    close      let go of everything

The beginning and the tag are forgotten only once `end` has succeeded. However else the session
stops, the next one finds them, and finishes the work.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from pbsreset import api
from pbsreset.baselines import differences
from pbsreset.core.installation import opened
from pbsreset.core.options import with_end_state
from pbsreset.errors import Message, Option, Refused, UsageError
from pbsreset.plugin.model import Configuration, Request, SiteFacts, job_number
from pbsreset.plugin.scheduler import Configure
from pbsreset.results import counted
from pbsreset.testing import job_lines, jobs, saved_state, tags, watcher
from pbsreset.testing.claim import claimed
from pbsreset.testing.config import SessionConfig
from pbsreset.testing.daemon_logs import Bookmark
from pbsreset.testing.jobs import Outcome
from pbsreset.testing.saved_state import BEGINNING
from pbsreset.transport import remote
from pbsreset.transport.sudo import Runner, runner


class Snapshot(NamedTuple):
    configuration: Configuration
    """Empty if the session leaves the configuration alone."""
    jobs: frozenset[str]
    """The numbers of the tests' jobs and reservations."""


@dataclass(eq=False)
class Layer:
    """What one fixture has added to the state."""

    name: str
    changes: list[differences.Difference]
    jobs: frozenset[str]


class Session:
    def __init__(self, config: SessionConfig, warn: Callable[[str], None]) -> None:
        self.config, self._request, self._warn = config, config.request(), warn
        self.has_begun = False
        self.is_clean = False
        """Whether nothing has run since the last reset."""
        self.is_kept = False
        """Set this to leave the scheduler as it is, for the next session to clean up."""
        self.layers: list[Layer] = []
        self._until_end, self._until_close = ExitStack(), ExitStack()
        self._was_handed_over = self._has_reset = self._has_ended = False
        self._site: SiteFacts | None = None
        # Which jobs are the tests'
        self._tag = tags.of_this_process()
        self._records: list[Path] = []
        self._killed_records: list[Path] = []
        self._older_jobs: frozenset[str] = frozenset()
        self._mentioned_jobs: set[str] = set()
        # Which configuration they start from
        self._baseline: str | None = None
        self._temporary_name = f"{BEGINNING}.{time.time_ns()}"
        self._saved_layers: list[Layer] = []

    def tag_jobs(self) -> None:
        """`begin` does this too. Call it sooner for the jobs that are submitted before that."""
        holding = self._runner.entered(
            tags.recorded,
            self._request,
            self._tag,
            dict(os.environ),
            bool(self.config.session_jobs),
        )
        if tagging := self._until_close.enter_context(holding):
            self._records.append(tagging.record)
            self._until_close.enter_context(tags.in_environment(tagging.variables))

    def begin(self) -> None:
        """After a failure it holds nothing more than before, and may be called again."""
        call, request = self._runner.call, self._request
        self._site, has_baselines = call(_look_at_site, request, self.config.baseline is not None)
        self._check_place(self._site)
        self.tag_jobs()
        try:
            self._until_end.enter_context(self._runner.entered(remote.channels_kept_open))
            if self.config.is_own:
                self._killed_records = call(tags.left_by_killed_runs, request)
                found = call(jobs.find, request)
                self._older_jobs = found.numbers - found.tagged(self._killed_tags).numbers
            else:
                claim = self._runner.entered(claimed, self._site, os.getpid(), request.timeout)
                is_outermost = self._until_end.enter_context(claim)
                self._refuse_to_lose_work(is_outermost)
                if has_baselines:
                    self._until_end.callback(
                        call, saved_state.delete, request, self._temporary_name
                    )
                    self._record_configuration(is_outermost)
        except BaseException:
            self._until_end.close()
            raise
        self.has_begun = True

    def _refuse_to_lose_work(self, is_outermost: bool) -> None:
        call = self._runner.call
        self._killed_records = call(tags.left_by_killed_runs, self._request)
        self._older_jobs = call(
            jobs.check_nothing_is_lost, self.config, self._tag, self._killed_tags, not is_outermost
        )
        if self._older_jobs and is_outermost:
            self._warn(
                f"{counted(len(self._older_jobs), 'finished job')} from before this run will stay "
                f"listed, which rules out the quickest resets; {self.config.command()} removes them"
            )

    def _record_configuration(self, is_outermost: bool) -> None:
        call, request, given = self._runner.call, self._request, self.config.baseline
        left = call(saved_state.tidy_up, request) if is_outermost else []
        if not isinstance(given, str) and call(saved_state.needs_repair, request):
            self._reset_at_start(None, "the scheduler had to be repaired")
        if isinstance(given, str):
            self._baseline = given
        elif given:
            call(api.import_baseline, self._temporary_name, given, **self.config.target)
            self._baseline = self._temporary_name
        elif obstacle := call(saved_state.obstacle, request):
            self._warn(f"only jobs are reset, and settings stay: {obstacle}")
        elif is_outermost:
            self._record_beginning(BEGINNING in left)
        else:
            call(saved_state.save, request, self._temporary_name)
            self._baseline = self._temporary_name
        for name in set(left) - {self._baseline}:
            self._warn(
                f"a test run did not end clean; {self.config.command('--baseline', name)} returns "
                "to the state that it began with, and "
                f"{self.config.command('baseline', 'delete', name)} forgets that state"
            )

    def _record_beginning(self, follows_killed_run: bool) -> None:
        assert self._site
        call = self._runner.call
        goes_back = follows_killed_run and call(saved_state.killed_run_left_changes, self.config)
        watching = self._runner.entered(watcher.watching, self._site, BEGINNING, self.config.target)
        self._until_end.enter_context(watching)
        if goes_back:
            self._reset_at_start(BEGINNING, "the last test run did not end clean")
        else:
            call(saved_state.save, self._request, BEGINNING)
        self._baseline = BEGINNING

    def _reset_at_start(self, baseline: str | None, reason: str) -> None:
        request = replace(self._request_now([]), strategy="auto", baseline=baseline)
        outcome = self._runner.call(jobs.remove_all, _aimed(request), True)
        for warning in outcome.report.warnings:
            self._warn(warning)
        self._tell_what_went(reason, outcome)

    def hand_over(self) -> None:
        """Mark the scheduler as dirty.

        Call it before code that may use the scheduler, since that code may be interrupted.
        """
        self.is_clean, self._was_handed_over = False, True

    def snapshot(self) -> Snapshot:
        call, request = self._runner.call, self._request
        found = call(jobs.find, self._request_now([]))
        listed = (found.tagged([self._tag]) if self.config.is_own else found).listed
        configuration = call(saved_state.configuration, request) if self._baseline else {}
        return Snapshot(configuration, frozenset(job_number(job.id) for job in listed))

    def add_layer(self, name: str, before: Snapshot) -> Layer:
        """Make whatever has been done since `before` a part of the state."""
        after = self.snapshot()
        changes = differences.between(before.configuration, after.configuration)
        self.layers.append(Layer(name, changes, after.jobs - before.jobs))
        return self.layers[-1]

    def lost_layer_jobs(self) -> list[str]:
        """A line for each layer that has lost jobs since the last call. They cannot be put back."""
        with_jobs, lines = [layer for layer in self.layers if layer.jobs], []
        present = self.snapshot().jobs if with_jobs else frozenset()
        for layer in with_jobs:
            if lost := ", ".join(sorted(layer.jobs - present)):
                lines.append(f"job {lost} of the fixture {layer.name} has gone")
                layer.jobs &= present
        return lines

    def bookmark(self) -> Bookmark:
        return self._runner.call(Bookmark, self._request)

    def evidence(self, bookmark: Bookmark) -> dict[str, list[str]]:
        """The jobs, and what they and the daemons have written since the bookmark."""
        call, request = self._runner.call, self._request_now([])
        logs = call(bookmark.lines_since)
        described, outputs = call(jobs.evidence, request, self._tag)
        written = call(bookmark.output_since, outputs)
        return {**({"jobs": described} if described else {}), **written, **logs}

    def reset(self, strategy: str | None = None, name_jobs: bool = False) -> Outcome:
        self.is_clean = False
        if self.config.is_own or self.config.private_folder:
            self._check_place(self.site())
        request = replace(
            self._request_now(self.layers),
            strategy=strategy or self.config.strategy,
            baseline=self._baseline_with_layers(),
        )
        call, is_first = self._runner.call, not self._has_reset
        session_jobs = self.config.session_jobs if self.has_begun else ()
        if self.config.is_own or session_jobs:
            wanted = [self._tag, *self._killed_tags] if self.config.is_own else None
            outcome = call(
                jobs.remove_chosen, _aimed(request), wanted, session_jobs, self._killed_tags
            )
            self._mention_strangers(outcome)
        else:
            outcome = call(jobs.remove_all, _aimed(request), name_jobs or is_first)
        self.is_clean = self._has_reset = True
        if is_first:
            self._tell_what_went("before the first test", outcome)
            call(tags.forget, self._killed_records)
        return outcome

    def end_job(self, job: str | int, how: str, grace: float) -> None:
        self._check_place(self.site())
        self._runner.call(api.end_job, job, how, grace=grace, **self.config.target)

    def _baseline_with_layers(self) -> str | None:
        changing = [layer for layer in self.layers if layer.changes]
        if not (self._baseline and changing):
            return self._baseline
        name = f"{self._temporary_name}.layers"
        if changing != self._saved_layers:
            changes = [change for layer in changing for change in layer.changes]
            save = saved_state.save_with_changes
            self._runner.call(save, self._request, self._baseline, name, changes)
            self._saved_layers = changing
        return name

    def _tell_what_went(self, occasion: str, outcome: Outcome) -> None:
        report = outcome.report
        history = [counted(report.history_removed, "finished job")] * bool(report.history_removed)
        done = {
            "repaired": list(report.repaired),
            "removed": [*outcome.removed, *history],
            "undone": list(map(str, report.drift)),
        }
        for verb, lines in done.items():
            if lines:
                self._warn(f"{occasion}; {verb}: {'; '.join(job_lines.first_few(lines))}")

    def _mention_strangers(self, outcome: Outcome) -> None:
        if new := [job for job in outcome.strangers if job.id not in self._mentioned_jobs]:
            self._mentioned_jobs.update(job.id for job in new)
            titles = "; ".join(job_lines.first_few(list(map(job_lines.title, new))))
            self._warn(f"left alone, since it is new but lacks this run's tag: {titles}")

    def end(self) -> None:
        """Return to the beginning and forget it, unless the scheduler is to be kept as it is."""
        with self._until_end:
            had_begun, self.has_begun = self.has_begun, False
            if not had_begun or self.is_kept:
                return
            # A layer is left if an interrupt has cut the teardown of its fixture short.
            if self.layers or (self.config.session_jobs and self._has_reset):
                self.layers.clear()
                self.hand_over()
            if self._was_handed_over and not self.is_clean:
                self._reset_unless_never_allowed()
            if self._baseline == BEGINNING != self.config.baseline:
                self._runner.call(saved_state.delete, self._request, BEGINNING)
            self._has_ended = True

    def _reset_unless_never_allowed(self) -> None:
        try:
            self.reset()
        except (Refused, UsageError):
            # If every reset was turned down, each test that asked has said so, and none has run.
            if self._has_reset:
                raise

    def remove_earlier_jobs(self) -> None:
        """After `end`, in the scope own: those that were submitted between the tag and `begin`."""
        if self._has_ended and self.config.is_own:
            self._has_ended = False
            self._check_place(self.site())
            self._runner.call(jobs.remove_chosen, _aimed(self._request), [self._tag])
            self._has_ended = True

    def close(self) -> None:
        with self._until_close:
            self._until_end.close()
            if self._records and (self._has_ended or not self._was_handed_over):
                self._runner.call(tags.forget, self._records)
                self._records = []

    def site(self) -> SiteFacts:
        """The installation to which the environment leads now."""
        return self._runner.call(_site_of, self._request)

    def _check_place(self, site: SiteFacts) -> None:
        """Refuse if a fixture has pointed the environment at a scheduler whose jobs must stay."""
        assert self._site
        folder = self.config.private_folder
        if folder and folder not in site.home.resolve().parents:
            expected = "the private scheduler"
        elif (site.server, site.home) != (self._site.server, self._site.home):
            expected = "the scheduler that the run began with"
        else:
            return
        raise Refused(
            f"the environment leads to server {site.server} with home {site.home}, which is not "
            f"{expected}; leave variables such as PBS_CONF_FILE and SLURM_CONF as they were"
        )

    def _request_now(self, layers: list[Layer]) -> Request:
        spared = self._older_jobs.union(*(layer.jobs for layer in layers))
        return replace(self._request, spared=spared)

    @property
    def _killed_tags(self) -> list[str]:
        return [record.stem for record in self._killed_records]

    @property
    def _runner(self) -> Runner:
        return runner(self.config.sudo)


def _aimed(request: Request) -> Request:
    """With its end state: the baseline if it has one, and else the configuration as it is."""
    return with_end_state(request, None if request.baseline else True)


def _site_of(request: Request) -> SiteFacts:
    with opened(request) as installation:
        return installation.site


def _look_at_site(request: Request, needs_baselines: bool) -> tuple[SiteFacts, bool]:
    """The site, and whether its scheduler has baselines. Refuses a caller who may not reset it."""
    with opened(request) as installation:
        if not (request.own_scope or installation.site.privileged):
            raise Refused(
                Message(
                    "resetting the whole scheduler needs root; ",
                    Option("scope", "own"),
                    " to remove only the jobs that these tests submit, or ",
                    Option("sudo", True),
                    " to reset through sudo (which grants root)",
                )
            )
        if needs_baselines:
            installation.require(Configure)
        return installation.site, Configure in installation.capabilities
