"""What the next run needs in order to finish this one, written before each change."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pbsreset.core.store import read_document, state_directory, write_document
from pbsreset.errors import Refused
from pbsreset.plugin.context import PluginJournal
from pbsreset.toolkit.onhost.marks import Mark

_NAME, _FORMAT = "journal.json", 1
_KEYS = {
    "home": str,
    "settings": dict,
    "marks": dict,
    "hosts": list,
    "notes": dict,
    "unfinished": (dict, type(None)),
}


@dataclass
class Journal(PluginJournal):
    path: Path | None = None
    """None keeps it in memory, for runs that change no setting."""
    home: str = ""
    marks: dict[str, list[Mark]] = field(default_factory=dict)
    hosts: list[str] = field(default_factory=list)
    unfinished: dict[str, Any] | None = None
    """The strategy, end state and baseline of a run that began to replace the home."""

    @classmethod
    def open(cls, home: Path) -> Journal:
        path, ours = state_directory(home) / _NAME, str(home.resolve())
        if not path.exists():
            return cls(path=path, home=ours)
        remedy = "check by hand that scheduling and hooks are as you want them, then delete it"
        content = read_document(path, _FORMAT, _KEYS, remedy)
        if content["home"] != ours:
            raise Refused(
                f"{path} is about {content['home']}, not {ours}; "
                "give each installation a PBSRESET_STATE_DIR of its own"
            )
        return cls(
            path=path,
            home=ours,
            settings=content["settings"],
            marks={host: [Mark(*row) for row in rows] for host, rows in content["marks"].items()},
            hosts=content["hosts"],
            facts=content["notes"],
            unfinished=content["unfinished"],
        )

    @staticmethod
    def exists(home: Path) -> bool:
        return os.path.exists(state_directory(home) / _NAME)

    @property
    def pending(self) -> bool:
        return bool(self.settings or self.marks or self.facts or self.unfinished)

    def save(self) -> None:
        if self.path and self.pending:
            fields = {**vars(self), "notes": self.facts}
            write_document(self.path, _FORMAT, {key: fields[key] for key in _KEYS})
        elif self.path:
            self.path.unlink(missing_ok=True)
