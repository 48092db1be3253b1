"""What a private scheduler provides if it can be a small copy of a site, however large that is."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Optional, Protocol, runtime_checkable

from pbsreset.plugin.model import Configuration
from pbsreset.plugin.private import PrivatePlace

Typed = Mapping[str, Optional[Mapping[str, str]]]
"""A baseline file's sections. One that is `absent` is None, and a value that is `unset` empty."""


class SiteCopy(Protocol):
    shape: Mapping[str, Any]
    """The fields of PrivatePlace with which the private scheduler starts, such as its nodes."""

    def baseline(self, place: PrivatePlace) -> Configuration:
        """The baseline that turns the running private scheduler into the copy."""

    def notes(self) -> Sequence[str]:
        """How the copy differs from the site.

        Called after `baseline`. Each note completes the sentence "the copy ...".
        """


@runtime_checkable
class CopiesSites(Protocol):
    """For a PrivateSetup. Without this, a baseline file is imported as it is."""

    def copy_of(self, file: Path, exported: Typed | None, shape: Mapping[str, Any]) -> SiteCopy:
        """Change nothing, or raise Refused. Unless `exported`, the file is the scheduler's own.

        `shape` has the fields of PrivatePlace that the user has set, which overrule the site.
        """
