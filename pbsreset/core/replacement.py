"""The journal's account of a home that is being replaced, and the way back to the old one.

| `old_home` | `unfinished` | The home is                                      |
| set        | none         | whole, and may hold an old one that is to go     |
| set        | set          | half replaced, with the old one kept             |
| none       | set          | half replaced, and the only way is to finish it  |

A host that drops out half replaced is `behind`, until a later run reaches it and takes it back.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from pbsreset.core.archive import Archive
from pbsreset.errors import ResetFailed
from pbsreset.plugin.recovery import KeepOldHome
from pbsreset.plugin.scheduler import Rebuild

if TYPE_CHECKING:
    from pbsreset.core.installation import OpenInstallation

# Going back is a stop, a few thousand links and a start. It gets this long, even if time is up.
_GOING_BACK_SECONDS = 60.0


class Replacement:
    def __init__(self, installation: OpenInstallation) -> None:
        self._installation = installation
        self._context, self._scheduler = installation.context, installation.scheduler
        self._on_trial: dict[str, Any] | None = None
        """What was `unfinished`, from the new home's start until it has proved healthy."""

    @property
    def is_open(self) -> bool:
        return bool(self._installation.journal.unfinished or self._on_trial)

    @property
    def can_go_back(self) -> bool:
        old = self._installation.journal.old_home
        return bool(self.is_open and old and old["whole"])

    @property
    def is_on_trial(self) -> bool:
        return self._on_trial is not None and not self._installation.journal.unfinished

    @property
    def hosts_to_bring_back(self) -> list[str]:
        """Those that are behind, and within reach again."""
        behind = self._installation.journal.behind
        return [host for host in self._context.hosts.reachable() if host in behind]

    def set_old_home_aside(self) -> None:
        """Keep the home for going back, unless an earlier attempt has begun to replace it."""
        journal = self._installation.journal
        if self.is_open or not isinstance(self._scheduler, KeepOldHome):
            return
        journal.old_home = old = {"token": os.urandom(4).hex(), "whole": False, "settings": {}}
        journal.save(must=True)
        old["whole"] = self._scheduler.keep_old_home(str(old["token"]))
        old["hosts"] = self._context.hosts.reachable()[1:]

    def begin(self, unfinished: dict[str, Any]) -> None:
        """Journal that the replacing begins. The settings to put back stay with the old home."""
        journal = self._installation.journal
        before = journal.settings, journal.unfinished
        if journal.old_home and not self.is_open:
            journal.old_home["settings"] = journal.settings
        if self.can_go_back:
            self._note_hosts_behind()
        journal.settings, journal.unfinished = {}, unfinished
        try:
            journal.save(must=True)
        except OSError:
            journal.settings, journal.unfinished = before
            raise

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

    def carry_over_own_files(self) -> None:
        old = self._installation.journal.old_home
        if old and isinstance(self._scheduler, KeepOldHome):
            self._scheduler.carry_over_own_files(old["token"])

    def started(self) -> None:
        journal = self._installation.journal
        if journal.unfinished:
            self._on_trial, journal.unfinished = journal.unfinished, None
            journal.save()

    def drop_old_home(self) -> None:
        journal, self._on_trial = self._installation.journal, None
        if journal.old_home and not journal.unfinished and not self.hosts_to_bring_back:
            if isinstance(self._scheduler, KeepOldHome):
                self._scheduler.drop_old_home()
            journal.old_home = None
            journal.save()

    def go_back(self) -> None:
        """Leaves the daemons stopped, and the old home's settings in the journal."""
        journal, scheduler = self._installation.journal, self._scheduler
        assert isinstance(scheduler, Rebuild) and isinstance(scheduler, KeepOldHome)
        assert journal.old_home
        with self._context.deadline.replaced(_GOING_BACK_SECONDS):
            journal.unfinished = journal.unfinished or self._on_trial
            journal.save()
            scheduler.stop()
            self._archive(scheduler.log_files())
            scheduler.bring_back_old_home(journal.old_home["token"])
            self._note_hosts_behind()
            journal.settings, journal.unfinished = journal.old_home["settings"], None
            journal.save()
            self._context.warn("went back to the old home, with its configuration")
            with suppress(ResetFailed, OSError):
                self.drop_old_home()

    def bring_back_hosts(self) -> None:
        """Take the hosts that are behind back to their old homes. Leaves their daemons stopped."""
        journal, scheduler = self._installation.journal, self._scheduler
        assert isinstance(scheduler, Rebuild) and isinstance(scheduler, KeepOldHome)
        # Ask for the hosts anew before each call, since one may drop out again.
        scheduler.stop_hosts(self.hosts_to_bring_back)
        logs = scheduler.log_files()
        self._archive({host: logs.get(host, {}) for host in self.hosts_to_bring_back})
        scheduler.bring_back_hosts(
            {host: journal.behind[host] for host in self.hosts_to_bring_back}
        )
        for host in self.hosts_to_bring_back:
            del journal.behind[host]
            self._context.warn(f"{host} went back to its old home")
        journal.save()
        if not journal.old_home:
            scheduler.drop_old_home()

    def _note_hosts_behind(self) -> None:
        journal = self._installation.journal
        assert journal.old_home
        for host in journal.old_home.get("hosts", []):
            if host in self._context.hosts.uninspected:
                journal.behind[host] = journal.old_home["token"]
                self._context.warn(
                    f"{host} may be half replaced; the next reset that reaches it "
                    "takes it back to its old home"
                )

    def _archive(self, logs: dict[str, dict[str, str]]) -> None:
        """In an archive of their own, since the new home's logs have the old ones' names."""
        if any(logs.values()):
            archive = Archive(self._context, self._installation.site)
            archive.add_logs(logs)
            self._context.warn(f"the logs of the home that was given up are in {archive.path}")
