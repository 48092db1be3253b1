"""What the next run needs in order to finish this one, written before each change."""

from __future__ import annotations

import errno
import json
import os
import re
import stat
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pbsreset.core.store import check_trusted, state_directory, write_document
from pbsreset.errors import Refused
from pbsreset.plugin.context import PluginJournal
from pbsreset.plugin.model import EndState, Settings
from pbsreset.toolkit.onhost.marks import Mark
from pbsreset.transport.shapes import conform

_NAME, _FORMAT = "journal.json", 1
# The evidence for 100,000 running jobs takes about a third of this.
_MOST_BYTES = 64 << 20
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


def _unfinished(value: Any) -> Any:
    if value is not None:
        conform(value["strategy"], str)
        conform(value["baseline"] or "", str)
        EndState(value["end_state"])
    return value


def _old_home(value: Any) -> Any:
    if value is not None:
        conform(value["settings"], Settings)
        conform(value["whole"], bool)
        conform(value.get("hosts", []), list[str])
        _token(value["token"])
    return value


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
    """The fields after the first five are optional in the file."""
    return mark if any(mark[5:]) else mark[:5]


# For each key of the file: its field, and what reads its value or raises.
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
    path: Path | None = None
    """None keeps it in memory, for runs that change no setting."""
    home: str = ""
    marks: dict[str, list[Mark]] = field(default_factory=dict)
    hosts: list[str] = field(default_factory=list)
    unfinished: dict[str, Any] | None = None
    """The strategy, end state and baseline of a run that began to replace the home."""
    old_home: dict[str, Any] | None = None
    """The `token` of a home that was set aside, whether it is `whole`, its `settings`, and the
    other `hosts` that keep one too."""
    behind: dict[str, str] = field(default_factory=dict)
    """The hosts that dropped out of a replacement, each with the token of its old home."""
    rejected: list[str] = field(default_factory=list)
    """The settings that the scheduler would not take back."""
    warn: Callable[[str], None] = lambda text: None

    @classmethod
    def open(
        cls, home: Path, warn: Callable[[str], None] = lambda text: None, dry_run: bool = False
    ) -> Journal:
        """Of a damaged journal the sound parts are used, and the file is kept under a new name."""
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
        return journal

    def _load(self, path: Path) -> str | None:
        """Take what is sound, and say what is wrong with the rest."""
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
        """Unless it `must` be written, a full disk is a warning: a job may be what fills it."""
        if self.path and self.pending:
            parts = {key: getattr(self, name) for key, (name, _) in _PARTS.items()}
            parts["marks"] = {host: list(map(_row, found)) for host, found in self.marks.items()}
            try:
                write_document(self.path, _FORMAT, {"home": self.home, **parts})
            except OSError as error:
                if must or error.errno not in _NO_ROOM:
                    raise
                self.warn(f"went on without a journal while there was no space for {self.path}")
        elif self.path:
            self.path.unlink(missing_ok=True)
