"""Replaces a home so that it can be undone. Two fields of the journal say how far it has got:

| `old_home` | `unfinished` | The home is                                      |
| set        | none         | whole, and may hold an old one that is to go     |
| set        | set          | half replaced, with the old one kept             |
| none       | set          | half replaced, and the only way is to finish it  |

A host that drops out half replaced is `behind`, until a later run reaches it and takes it back.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from pbsreset.core.archive import Archive
from pbsreset.core.journal import Journal, Unfinished
from pbsreset.errors import ResetFailed
from pbsreset.plugin.context import SchedulerContext
from pbsreset.plugin.recovery import KeepOldHome
from pbsreset.plugin.scheduler import Rebuild, Scheduler

# Going back stops the daemons and makes a few thousand hard links. It gets this long, even if the
# reset's time is up.
_GOING_BACK_SECONDS = 60.0


class Replacement:
    def __init__(
        self, context: SchedulerContext, scheduler: Scheduler, journal: Callable[[], Journal]
    ) -> None:
        self._context, self._scheduler, self._journal = context, scheduler, journal
        self._on_trial: Unfinished | None = None
        """Set from the new home's start until it has proved healthy."""

    @property
    def is_open(self) -> bool:
        return bool(self._journal().unfinished or self._on_trial)

    @property
    def can_go_back(self) -> bool:
        old = self._journal().old_home
        return bool(self.is_open and old and old.whole)

    @property
    def is_on_trial(self) -> bool:
        return self._on_trial is not None and not self._journal().unfinished

    @property
    def hosts_to_bring_back(self) -> list[str]:
        """The hosts that were left half replaced, and can be reached again."""
        behind = self._journal().behind
        return [host for host in self._context.hosts.reachable() if host in behind]

    def set_old_home_aside(self) -> None:
        """Keep the home for going back, unless an earlier attempt has begun to replace it."""
        journal = self._journal()
        if self.is_open or not isinstance(self._scheduler, KeepOldHome):
            return
        token = os.urandom(4).hex()
        journal.setting_home_aside(token)
        whole = self._scheduler.keep_old_home(token)
        journal.home_set_aside(whole, self._context.hosts.reachable()[1:])

    def begin(self, unfinished: Unfinished) -> None:
        """Journal that the home is about to be half replaced."""
        if self.can_go_back:
            self._note_hosts_behind()
        self._journal().replacement_begun(unfinished, is_first_attempt=not self.is_open)

    @contextmanager
    def on_all_hosts(self) -> Iterator[None]:
        """A host that fails within the block fails the replacement, and goes back with the rest."""
        uninspected = self._context.hosts.uninspected
        before = set(uninspected)
        try:
            yield
        finally:
            lost = uninspected.keys() - before if self.can_go_back else ()
            failures = [f"on {host}: {uninspected.pop(host)}" for host in sorted(lost)]
        if failures:
            raise ResetFailed("\n  ".join(["could not replace the home", *failures]))

    def started(self) -> None:
        journal = self._journal()
        if journal.unfinished:
            self._on_trial = journal.unfinished
            journal.new_home_started()

    def drop_old_home(self) -> None:
        journal, self._on_trial = self._journal(), None
        if journal.old_home and not journal.unfinished and not self.hosts_to_bring_back:
            if isinstance(self._scheduler, KeepOldHome):
                self._scheduler.drop_old_home()
            journal.old_home_dropped()

    def go_back(self) -> None:
        """Return to the old home. The caller then starts the daemons and resumes its settings."""
        journal, scheduler = self._journal(), self._scheduler
        assert isinstance(scheduler, Rebuild) and isinstance(scheduler, KeepOldHome)
        assert journal.old_home
        with self._context.deadline.replaced(_GOING_BACK_SECONDS):
            journal.going_back(self._on_trial)
            scheduler.stop()
            self._archive(scheduler.log_files())
            scheduler.bring_back_old_home(journal.old_home.token)
            self._note_hosts_behind()
            journal.went_back()
            self._context.warn("went back to the old home, with its configuration")
            with suppress(ResetFailed, OSError):
                self.drop_old_home()

    def bring_back_hosts(self) -> None:
        """Take the hosts that are behind back to their old homes. Leaves their daemons stopped."""
        journal, scheduler = self._journal(), self._scheduler
        assert isinstance(scheduler, Rebuild) and isinstance(scheduler, KeepOldHome)
        # Ask for the hosts anew before each call, since one may drop out again.
        scheduler.stop_hosts(self.hosts_to_bring_back)
        logs = scheduler.log_files()
        self._archive({host: logs.get(host, {}) for host in self.hosts_to_bring_back})
        scheduler.bring_back_hosts(
            {host: journal.behind[host] for host in self.hosts_to_bring_back}
        )
        for host in self.hosts_to_bring_back:
            self._context.warn(f"{host} went back to its old home")
        journal.hosts_went_back(self.hosts_to_bring_back)
        if not journal.old_home:
            scheduler.drop_old_home()

    def _note_hosts_behind(self) -> None:
        journal = self._journal()
        assert journal.old_home
        for host in journal.old_home.hosts:
            if host in self._context.hosts.uninspected:
                journal.host_fell_behind(host)
                self._context.warn(
                    f"{host} may be half replaced; the next reset that reaches it "
                    "takes it back to its old home"
                )

    def _archive(self, logs: dict[str, dict[str, str]]) -> None:
        """Archive the new home's logs separately: they have the same names as the old home's."""
        if any(logs.values()):
            archive = Archive(self._context, self._scheduler.site)
            archive.move_in(logs)
            self._context.warn(f"the logs of the home that was given up are in {archive.path}")
