"""What a scheduler can describe, to make exported baselines short, portable and validated."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from pbsreset.plugin.model import Configuration


class Mistake(Exception):
    """Something in a baseline file that cannot be applied. The core adds the line's number.

    To blame one line of a text, give it as `line` and keep it out of `why`. The message
    then begins with it, unless it is secret.
    """

    def __init__(self, why: str, section: str, key: str | None = None, line: str = "") -> None:
        super().__init__(f"{line!r:.120} {why}" if line else why)
        self.why, self.section, self.key, self.line = why, section, key, line


@dataclass(frozen=True)
class Portability:
    """Every field is optional. With none, a file holds the whole configuration."""

    installed: Configuration = field(default_factory=dict)
    """What a new installation would have here. A file holds only what differs from it."""
    new_section: Callable[[str], Mapping[str, str]] = lambda section: {}
    """The values that any other section has as soon as it is created."""
    local_lines: Mapping[str, str] = field(default_factory=dict)
    """For a pattern of file names, a pattern of the lines that each host keeps as it has them,
    such as ports and paths. Both are regular expressions; the second is matched at line starts."""
    places: Mapping[str, str] = field(default_factory=dict)
    """Folders besides the home that differ between hosts. `{{NAME}}` stands for each."""
    kinds: tuple[str, ...] = ()
    """The kinds of section besides `file`, if all are known."""
    check: Callable[[Configuration], Configuration] = lambda wanted: wanted
    """Normalise hand-written values to the form that the scheduler prints, or raise Mistake."""
    logical_lines: Callable[[str], list[str]] | None = None
    """Cut a file's text into the pieces that `local_lines` judges, if one can span lines."""
    main_file: str | None = None
    """The name of the one file that every baseline needs. An import that lacks it is refused."""
    is_only_included: Callable[[str], bool] = lambda section: False
    """Whether a present file is somebody's own, which stays as it is if an import lacks it.
    Its local lines are then added to the main file."""
    in_closed_folders: Callable[[Collection[str]], set[str]] = lambda sections: set()
    """Those of these files' sections that other users cannot reach, whatever the file's mode."""
    implied: Callable[[Configuration], Configuration] = lambda configuration: {}
    """The sections that follow from a configuration's files. A baseline file holds only what
    differs from them, so that an edit to a file's text takes effect."""
    ordered_kinds: tuple[str, ...] = ()
    """The kinds of section whose order a file sets, if it lists them all. An export does."""


@runtime_checkable
class Portable(Protocol):
    def portability(self, present: Configuration) -> Portability:
        """Change nothing. `present` is what `Configure.configuration` has just returned."""
