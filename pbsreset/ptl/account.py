"""The drop-in's account of a run: the time of its resets, and what it handed over to PTL."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from pbsreset.results import counted


@dataclass
class Account:
    resets: int = 0
    seconds: float = 0.0
    """All the time spent in pbsreset, on attempts that failed too."""
    hand_overs: list[dict[str, Any]] = field(default_factory=list)
    """Each has the test, the task, the reason, and the seconds that PTL then took."""
    port_seconds: float = 0.0
    """The time spent waiting for free privileged ports."""
    repairs: list[str] = field(default_factory=list)
    """What tests have left broken and a reset has mended, each with the test's name."""

    def take(self) -> dict[str, Any]:
        """Return the totals as a dictionary for `add`, and start again from zero."""
        taken = asdict(self)
        vars(self).update(vars(Account()))
        return taken

    def add(self, other: Mapping[str, Any]) -> None:
        self.resets += other.get("resets", 0)
        self.seconds += other.get("seconds", 0.0)
        self.port_seconds += other.get("port_seconds", 0.0)
        self.hand_overs += other.get("hand_overs", [])
        self.repairs += other.get("repairs", [])

    def lines(self) -> list[str]:
        total = sum(one["seconds"] for one in self.hand_overs)
        handed = f"{counted(len(self.hand_overs), 'hand-over')} to PTL took {total:.1f} s"
        lines = [
            f"{counted(self.resets, 'reset')} took {self.seconds:.1f} s; "
            + (handed if self.hand_overs else "no hand-over to PTL")
        ]
        alike: dict[tuple[str, str], list[dict[str, Any]]] = {}
        for one in self.hand_overs:
            alike.setdefault((one["task"], one["reason"]), []).append(one)
        for (task, reason), group in alike.items():
            seconds = sum(one["seconds"] for one in group)
            more = f" and {len(group) - 1} more" if group[1:] else ""
            lines.append(f"  {task} of {group[0]['test']}{more}, {seconds:.1f} s: {reason}")
        lines += self.repairs
        if self.port_seconds >= 1:
            lines.append(f"waiting for free privileged ports took {self.port_seconds:.0f} s")
        return lines


current = Account()
"""This process's. PTL's classes are patched for the whole process, so there is only one."""
last_test = "the start"
"""The test whose setUp ended last, and so the one that can have broken something."""
