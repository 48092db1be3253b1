"""Optional capabilities with which the core gets an installation out of trouble."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol, runtime_checkable


@runtime_checkable
class KeepOldHome(Protocol):
    """Lets a cold route be undone. Each can be repeated, and by default covers every host."""

    def check_means(self) -> None:
        """Raise Refused if a program is missing, or a new home would not fit at all."""

    def keep_old_home(self, token: str) -> bool:
        """Keep the home, but for its logs, where `rebuild` spares it. False if that cannot be."""

    def bring_back_old_home(self, token: str) -> None:
        """The daemons have been stopped, and the logs archived."""

    def stop_hosts(self, hosts: Sequence[str]) -> None:
        """Like `stop`, on these other hosts alone."""

    def bring_back_hosts(self, tokens: Mapping[str, str]) -> None:
        """Like `bring_back_old_home`, on these other hosts alone, each with its own token."""

    def drop_old_home(self) -> None: ...


@runtime_checkable
class KeepSiteFiles(Protocol):
    """The files that the scheduler cannot make again, in the form of `Rebuild.log_files`."""

    def site_files(self) -> dict[str, dict[str, str]]:
        """Scripts, notes and undelivered output. Replacing the home leaves them in place."""

    def settings_files(self) -> dict[str, dict[str, str]]:
        """The configuration files that replacing the home overwrites or removes."""


@runtime_checkable
class CutOutput(Protocol):
    def cut_output(self, jobs: Sequence[str] | None) -> Sequence[str]:
        """Empty what these dead jobs, or all, have spooled on a full disk, and name the files."""


@runtime_checkable
class DropRecords(Protocol):
    def drop_records(self) -> Sequence[str]:
        """Make execution daemons forget jobs that the server has let go, and say what was done."""
