"""How two configurations differ, as data: to judge, to apply to a third, or to put into words."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from pbsreset.plugin.model import Configuration
from pbsreset.results import counted
from pbsreset.toolkit.configuration import (
    TEXT_KEYS,
    host_of,
    hosts_of,
    kind_of,
    name_of,
    of_kind,
    title_of,
)

Differing = Callable[[str, Mapping[str, str], Mapping[str, str]], list[str]]
"""Given a section, and its earlier and present values, names the keys that differ."""

REWRITTEN = "rewritten"
"""A key that marks a file which is as in the baseline, but which a daemon has yet to read again."""

_MOST_LINES_SHOWN = 3
_LONGEST_VALUE_SHOWN = 70


class Change(Enum):
    SECTION_ADDED = auto()
    SECTION_REMOVED = auto()
    VALUE = auto()
    """One key of a section was set, unset or given another value."""
    ORDER = auto()
    """The section has lost its place among those of its kind. `now` names the one that has it."""
    HOST_UNRECORDED = auto()
    """The earlier configuration has none of a host's files, so any of them may differ."""


@dataclass(frozen=True)
class Difference:
    """One way in which a configuration differs from an earlier one. `str` gives one line."""

    change: Change
    section: str
    key: str = ""
    was: str | None = field(default=None, repr=False)
    """None if the key was unset, and likewise for `now`."""
    now: str | None = field(default=None, repr=False)
    values: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Those of a section that was added."""
    secret: bool = False
    """Whether other users may not read this text, so that `str` must show no line of it."""

    @property
    def kind(self) -> str:
        return kind_of(self.section)

    @property
    def host(self) -> str | None:
        """None for what the server holds."""
        return host_of(self.section)

    @property
    def name(self) -> str:
        """Of the object, or of the file on its host."""
        name = name_of(self.section)
        return name_of(name) if self.host else name

    @property
    def added_lines(self) -> list[str]:
        return _lines_only_in(self.now, self.was)

    @property
    def removed_lines(self) -> list[str]:
        return _lines_only_in(self.was, self.now)

    def __str__(self) -> str:
        return "".join(one if one.isprintable() else repr(one)[1:-1] for one in _in_words(self))


def differing_keys(section: str, was: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    return [key for key in {**was, **now} if was.get(key) != now.get(key)]


def between(
    earlier: Configuration, present: Configuration, differing: Differing = differing_keys
) -> list[Difference]:
    found = []
    for section in earlier | present:
        was, now = earlier.get(section, {}), present.get(section, {})
        # A `daemons` section only lists what runs on a host, so each daemon counts by itself.
        if (section in earlier and section in present) or kind_of(section) == "daemons":
            found += [
                Difference(Change.VALUE, section, key, was.get(key), now.get(key))
                for key in differing(section, was, now)
            ]
        elif section in present:
            found.append(Difference(Change.SECTION_ADDED, section, values=now))
        else:
            found.append(Difference(Change.SECTION_REMOVED, section))
    return found


def in_order(earlier: Configuration, present: Configuration, kind: str) -> list[Difference]:
    """The first difference in the order of those sections of this kind that both have."""
    was = [section for section in of_kind(earlier, kind) if section in present]
    now = [section for section in of_kind(present, kind) if section in earlier]
    moved = [(one, other) for one, other in zip(was, now) if one != other]
    return [Difference(Change.ORDER, one, now=other) for one, other in moved[:1]]


def unrecorded_hosts(configuration: Configuration, hosts: Iterable[str]) -> list[Difference]:
    """A difference for each of these hosts whose files the configuration does not record.

    There is none if it records no host at all, as with some plugins.
    """
    recorded = hosts_of(configuration)
    lacking = [host for host in hosts if recorded and host not in recorded]
    return [Difference(Change.HOST_UNRECORDED, f"daemons {host}") for host in lacking]


def applied(configuration: Configuration, differences: Iterable[Difference]) -> Configuration:
    """A copy of the configuration in which the same changes have been made."""
    result = {section: dict(values) for section, values in configuration.items()}
    for one in differences:
        if one.change is Change.SECTION_REMOVED:
            result.pop(one.section, None)
        elif one.change is Change.SECTION_ADDED:
            result.setdefault(one.section, {}).update(one.values)
        elif one.change is not Change.VALUE:
            continue
        elif one.now is None:
            result.get(one.section, {}).pop(one.key, None)
        else:
            result.setdefault(one.section, {})[one.key] = one.now
    return result


def is_a_mix(found: Configuration, one: Configuration, other: Configuration) -> bool:
    """Whether each part of `found`, present or absent, is as in `one` or as in `other`."""
    return not _differing_parts(one, found) & _differing_parts(other, found)


def _differing_parts(earlier: Configuration, present: Configuration) -> set[tuple[str, str]]:
    """Each as a section and a key. The empty key stands for the section's existence."""
    return {
        (one.section, key) for one in between(earlier, present) for key in (one.key, *one.values)
    }


def _lines_only_in(text: str | None, other: str | None) -> list[str]:
    surplus = Counter((text or "").split("\n")) - Counter((other or "").split("\n"))
    return [line for line in surplus if line]


def _in_words(difference: Difference) -> str:
    if difference.change is Change.HOST_UNRECORDED:
        return f"files on {difference.host}: not in the baseline, so not compared; save it again"
    title, key = title_of(difference.section), difference.key
    if difference.change is Change.SECTION_ADDED:
        return f"{title}: added"
    if difference.change is Change.SECTION_REMOVED:
        return f"{title}: removed"
    if difference.change is Change.ORDER:
        return f"{title}: listed after {difference.now}, was before it"
    if difference.kind == "daemons":
        return f"{key} on {difference.host}: {'stopped' if difference.now is None else 'started'}"
    if key == REWRITTEN:
        return f"{title}: rewritten, so a daemon may still act on another version"
    if key in TEXT_KEYS:
        part = "" if difference.kind == "file" else f" {key}"
        return f"{title}{part}: {_changed_lines(difference)}"
    return f"{title}: {key} is {_shown(difference.now)}, was {_shown(difference.was)}"


def _changed_lines(difference: Difference) -> str:
    parts = []
    for verb, lines in (("added", difference.added_lines), ("removed", difference.removed_lines)):
        if lines and difference.secret:
            parts.append(f"{verb} {counted(len(lines), 'line')}")
        elif lines:
            shown = ", ".join(map(_shown, lines[:_MOST_LINES_SHOWN]))
            left_out = len(lines) - _MOST_LINES_SHOWN
            parts.append(f"{verb} {shown}" + (f" and {left_out} more" if left_out > 0 else ""))
    if not parts:
        return "the order of lines or the blank lines changed"
    why_hidden = " (not shown, since not every user may read it)" if difference.secret else ""
    return "; ".join(parts) + why_hidden


def _shown(value: str | None) -> str:
    if value is None:
        return "unset"
    return repr(value[:_LONGEST_VALUE_SHOWN]) + ("..." if len(value) > _LONGEST_VALUE_SHOWN else "")
