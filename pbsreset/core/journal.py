"""What the next run needs in order to finish this one, written before each change."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pbsreset.core.model import Settings
from pbsreset.core.store import read_document, state_directory, write_document
from pbsreset.errors import Refused
from pbsreset.onhost.marks import Mark

_NAME, _FORMAT = "journal.json", 1
_KEYS = {
    "home": str,
    "settings": dict,
    "marks": dict,
    "hosts": list,
    "notes": dict,
    "unfinished": dict | None,
}


@dataclass
class Journal:
    path: Path | None = None
    """None keeps it in memory, for runs that change no setting."""
    home: str = ""
    settings: Settings = field(default_factory=dict)
    marks: dict[str, list[Mark]] = field(default_factory=dict)
    hosts: list[str] = field(default_factory=list)
    notes: dict[str, Any] = field(default_factory=dict)
    unfinished: dict[str, Any] | None = None
    """The strategy, end state and baseline of a run that began to replace the home."""

    @classmethod
    def open(cls, home: Path) -> "Journal":
        path, ours = state_directory(home) / _NAME, str(home.resolve())
        if not path.exists():
            return cls(path, ours)
        remedy = "check by hand that scheduling and hooks are as you want them, then delete it"
        content = read_document(path, _FORMAT, _KEYS, remedy)
        if content["home"] != ours:
            raise Refused(
                f"{path} is about {content['home']}, not {ours}; "
                "give each installation a PBSRESET_STATE_DIR of its own"
            )
        journal = cls(path, **{key: content[key] for key in _KEYS})
        journal.marks = {host: [Mark(*row) for row in rows] for host, rows in journal.marks.items()}
        return journal

    @staticmethod
    def exists(home: Path) -> bool:
        return os.path.exists(state_directory(home) / _NAME)

    @property
    def pending(self) -> bool:
        return bool(self.settings or self.marks or self.notes or self.unfinished)

    def save(self) -> None:
        if self.path and self.pending:
            write_document(self.path, _FORMAT, {key: getattr(self, key) for key in _KEYS})
        elif self.path:
            self.path.unlink(missing_ok=True)
