"""What was measured, its statistics, and the file that keeps it."""

from __future__ import annotations

import json
import os
import platform
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

Notes = dict[str, float | str]

_FORMAT = 1


@dataclass(frozen=True)
class Run:
    contender: str
    how: str
    seconds: float | None
    """None if the system never became clean and healthy."""
    failure: str | None = None
    notes: Notes = field(default_factory=dict)
    sitting: str = ""
    """When the command that took this run began. Only runs of one sitting were interleaved."""


@dataclass(frozen=True)
class Summary:
    median: float
    low: float
    high: float
    count: int


def summarise(values: Iterable[float | None]) -> Summary | None:
    known = [value for value in values if value is not None]
    if not known:
        return None
    return Summary(statistics.median(known), min(known), max(known), len(known))


@dataclass
class Record:
    """All runs of one case."""

    title: str
    size: dict[str, int] = field(default_factory=dict)
    machine: dict[str, str] = field(default_factory=dict)
    runs: list[Run] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)

    def contenders(self) -> list[str]:
        return list(dict.fromkeys(run.contender for run in self.runs))

    def of(self, contender: str) -> list[Run]:
        return [run for run in self.runs if run.contender == contender]

    def seconds(self, contender: str) -> Summary | None:
        return summarise(run.seconds for run in self.of(contender))

    def noted(self, contender: str, note: str) -> Summary | None:
        return summarise(float(run.notes[note]) for run in self.of(contender) if note in run.notes)


def machine(**versions: str) -> dict[str, str]:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return {
        **versions,
        "Python": platform.python_version(),
        "Linux": platform.release().partition("-")[0],
        "cores": str(len(os.sched_getaffinity(0))),
        "memory": f"{memory / 2**30:.0f} GiB",
    }


def read(file: Path) -> dict[str, Record]:
    """The records by case name; none if there is no such file yet."""
    if not file.exists():
        return {}
    try:
        content = json.loads(file.read_bytes())
        if content["format"] != _FORMAT:
            raise ValueError(f"format {content['format']}, not {_FORMAT}")
        return {
            name: Record(**{**case, "runs": [Run(**run) for run in case["runs"]]})
            for name, case in content["cases"].items()
        }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{file} holds no benchmark results ({error}); name another") from error


def save(file: Path, name: str, record: Record) -> None:
    """Replace one case, and keep the others."""
    cases = {case: asdict(kept) for case, kept in {**read(file), name: record}.items()}
    draft = file.with_name(f".{file.name}.draft")
    draft.write_text(json.dumps({"format": _FORMAT, "cases": cases}, indent=1) + "\n")
    draft.replace(file)
