"""What the next run needs in order to finish this one, written before each change."""

from __future__ import annotations

import errno
import json
import os
import re
import stat
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from pbsreset.errors import Refused
from pbsreset.plugin.context import PluginJournal
from pbsreset.plugin.model import EndState, Settings
from pbsreset.storage import check_trusted, state_directory, write_document
from pbsreset.toolkit.onhost.marks import Mark
from pbsreset.transport.shapes import conform

_NAME, _FORMAT = "journal.json", 1
# The evidence for 100,000 running jobs takes about a third of this.
_MOST_BYTES = 64 << 20
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


@dataclass(frozen=True)
class Unfinished:
    """What a run had been asked for when it began to replace the home."""

    strategy: str
    end_state: EndState
    baseline: str | None


@dataclass(frozen=True)
class OldHome:
    """A home that was set aside, so that its replacement can be undone."""

    token: str
    whole: bool = False
    """Whether all of it was kept. Only then can a run go back to it."""
    settings: Settings = field(default_factory=dict)
    """The settings to put back after going back to it."""
    hosts: list[str] = field(default_factory=list)
    """The other hosts that keep an old home under the same token."""


def _unfinished(value: Any) -> Unfinished | None:
    if value is None:
        return None
    conform(value["baseline"] or "", str)
    return Unfinished(
        conform(value["strategy"], str), EndState(value["end_state"]), value["baseline"]
    )


def _old_home(value: Any) -> OldHome | None:
    if value is None:
        return None
    return OldHome(
        _token(value["token"]),
        conform(value["whole"], bool),
        conform(value["settings"], Settings),
        conform(value.get("hosts", []), list[str]),
    )


def _token(value: Any) -> Any:
    if not re.fullmatch("[0-9a-f]+", value):
        raise ValueError(value)
    return value


def _behind(value: Any) -> dict[str, str]:
    return {host: _token(token) for host, token in conform(value, dict[str, str]).items()}


def _marks(value: Any) -> dict[str, list[Mark]]:
    conform(value, dict[str, list[Mark]])
    return {host: [Mark(*row) for row in rows] for host, rows in value.items()}


def _row(mark: Mark) -> tuple[Any, ...]:
    """A mark as it is stored: without its doubts, and without cgroups and lives if it has none."""
    return mark[: 7 if mark.cgroups or mark.lives else 5]


# For each key of the file: the field that holds it, and the function that validates and reads it.
_PARTS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "settings": ("settings", lambda value: conform(value, Settings)),
    "marks": ("marks", _marks),
    "hosts": ("hosts", lambda value: conform(value, list[str])),
    "notes": ("facts", lambda value: conform(value, dict[str, Any])),
    "unfinished": ("unfinished", _unfinished),
    "old_home": ("old_home", _old_home),
    "behind": ("behind", _behind),
    "rejected": ("rejected", lambda value: conform(value, list[str])),
}
_OPTIONAL: dict[str, Any] = {"old_home": None, "behind": {}, "rejected": []}


@dataclass
class Journal(PluginJournal):
    """Other modules read its fields, and change them only through the transitions below."""

    path: Path | None = None
    """None keeps it in memory, for runs that change no setting."""
    home: str = ""
    marks: dict[str, list[Mark]] = field(default_factory=dict)
    hosts: list[str] = field(default_factory=list)
    unfinished: Unfinished | None = None
    old_home: OldHome | None = None
    behind: dict[str, str] = field(default_factory=dict)
    """The hosts that dropped out of a replacement, each with the token of its old home."""
    rejected: list[str] = field(default_factory=list)
    """The settings that the scheduler would not take back."""
    _rejected_by_earlier_run: frozenset[str] = frozenset()
    warn: Callable[[str], None] = lambda text: None

    @classmethod
    def open(
        cls, home: Path, warn: Callable[[str], None] = lambda text: None, dry_run: bool = False
    ) -> Journal:
        """Read the journal, if there is one. A damaged one is renamed, and its valid parts used."""
        path = state_directory(home) / _NAME
        journal = cls(path=path, home=str(home.resolve()), warn=warn)
        if os.path.lexists(path) and (damage := journal._load(path)):
            kept = f"{path}.damaged-{time.time_ns()}"
            if not dry_run:
                path.rename(kept)
                journal.save()
            warn(
                f"{path} {damage}, {'and would be' if dry_run else 'and was'} set aside as {kept}; "
                "if a reset was killed, it may have left scheduling or hooks off"
            )
        journal._rejected_by_earlier_run = frozenset(journal.rejected)
        return journal

    def _load(self, path: Path) -> str | None:
        """Load the valid parts, and return what is wrong with the file, if anything."""
        status = path.lstat()
        if not stat.S_ISREG(status.st_mode):
            return "is not a plain file"
        if status.st_size > _MOST_BYTES:
            return f"is larger than {_MOST_BYTES >> 20} MB"
        try:
            check_trusted(path)
            content = json.loads(path.read_bytes())
            version, home = conform(content["format"], int), conform(content["home"], str)
        except Refused:
            return "can be changed by other users"
        except (ValueError, KeyError, TypeError, RecursionError):
            return "is damaged"
        if version > _FORMAT:
            raise Refused(
                f"{path} has format {version} and this pbsreset reads {_FORMAT}; "
                "upgrade, or let the pbsreset that wrote it finish its reset"
            )
        if home != self.home:
            if "PBSRESET_STATE_DIR" not in os.environ:
                return f"is about {home}"
            raise Refused(
                f"{path} is about {home}, not {self.home}; "
                "give each installation a PBSRESET_STATE_DIR of its own"
            )
        unsound = []
        for key, (name, read) in _PARTS.items():
            try:
                setattr(self, name, read((_OPTIONAL | content)[key]))
            except (ValueError, KeyError, TypeError):
                unsound.append(key)
        return f"is damaged (no valid {', '.join(unsound)})" if unsound else None

    @staticmethod
    def exists(home: Path) -> bool:
        return os.path.exists(state_directory(home) / _NAME)

    @property
    def pending(self) -> bool:
        of_homes = self.unfinished or self.old_home or self.behind
        return bool(self.settings or self.marks or self.facts or of_homes)

    def save(self, must: bool = False) -> None:
        """Write the journal, or delete it if nothing is pending.

        Unless it `must` be written, a full disk is only a warning: a job that this reset is about
        to remove may be what fills it.
        """
        if self.path and self.pending:
            parts = {key: getattr(self, name) for key, (name, _) in _PARTS.items()}
            parts["marks"] = {host: list(map(_row, found)) for host, found in self.marks.items()}
            parts["unfinished"] = self.unfinished and asdict(self.unfinished)
            parts["old_home"] = self.old_home and asdict(self.old_home)
            try:
                write_document(self.path, _FORMAT, {"home": self.home, **parts})
            except OSError as error:
                if must or error.errno not in _NO_ROOM:
                    raise
                self.warn(f"went on without a journal while there was no space for {self.path}")
        elif self.path:
            self.path.unlink(missing_ok=True)

    # Settings

    def settings_put_back(self) -> None:
        self.settings, self.rejected = {}, []
        self.save()

    def keep_only_settings(self, names: Collection[tuple[str, str]]) -> None:
        """All have been put back but these, each named by its section and key."""
        earlier, self.settings = self.settings, {}
        for section, key in names:
            self.settings.setdefault(section, {})[key] = earlier[section][key]
        self.save()

    def settings_rejected(self, names: Collection[tuple[str, str]]) -> None:
        """Keep only these, for the next run to try once more."""
        self.rejected = [f"{section}: {key}" for section, key in names]
        self.keep_only_settings(names)

    def was_rejected_by_earlier_run(self, section: str, key: str) -> bool:
        return f"{section}: {key}" in self._rejected_by_earlier_run

    def reset_verified(self) -> None:
        """The plugin's facts were needed only until now."""
        self.facts = {}
        self.save()

    # Hosts and their job processes. These are written by the next `save`.

    def hosts_found(self, hosts: Iterable[str]) -> None:
        self.hosts = sorted(hosts)

    def host_retired(self, host: str) -> None:
        self.behind.pop(host, None)
        self.marks.pop(host, None)

    def replace_marks(self, host: str, marks: list[Mark]) -> None:
        if marks:
            self.marks[host] = marks
        else:
            self.marks.pop(host, None)

    # The replacement of a home, in the order in which these happen

    def setting_home_aside(self, token: str) -> None:
        self.old_home = OldHome(token)
        self.save(must=True)

    def home_set_aside(self, whole: bool, other_hosts: list[str]) -> None:
        """Note the old home's state in memory.

        `replacement_begun` saves it, since the old home is not needed before then.
        """
        assert self.old_home
        self.old_home = replace(self.old_home, whole=whole, hosts=other_hosts)

    def replacement_begun(self, unfinished: Unfinished, is_first_attempt: bool) -> None:
        """Save that the home is being replaced.

        The settings to put back belong to the old home, so they move into its record.
        """
        before = self.settings, self.unfinished
        if self.old_home and is_first_attempt:
            self.old_home = replace(self.old_home, settings=self.settings)
        self.settings, self.unfinished = {}, unfinished
        try:
            self.save(must=True)
        except OSError:
            self.settings, self.unfinished = before
            raise

    def host_fell_behind(self, host: str) -> None:
        assert self.old_home
        self.behind[host] = self.old_home.token

    def new_home_started(self) -> None:
        self.unfinished = None
        self.save()

    def replacement_abandoned(self) -> None:
        """Forget the unfinished replacement, in memory only: a dry run or a refusal may follow."""
        self.unfinished = None

    def going_back(self, unfinished: Unfinished | None) -> None:
        """A new home that had started counts as half replaced again while it is undone."""
        self.unfinished = self.unfinished or unfinished
        self.save()

    def went_back(self) -> None:
        assert self.old_home
        self.settings, self.unfinished = self.old_home.settings, None
        self.save()

    def hosts_went_back(self, hosts: Iterable[str]) -> None:
        for host in hosts:
            del self.behind[host]
        self.save()

    def old_home_dropped(self) -> None:
        self.old_home = None
        self.save()
