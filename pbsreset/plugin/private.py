"""What a scheduler plugin provides so that `pbsreset private` can start one for a test run."""

from __future__ import annotations

import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, runtime_checkable

from pbsreset.plugin.context import SchedulerContext
from pbsreset.toolkit.onhost.marks import Mark


@dataclass(frozen=True)
class PrivatePlace:
    """What one private scheduler has to itself."""

    folder: Path
    """Empty at first, readable by all, and removed at the end. Put the home in a subfolder.

    Some variable of each job must hold a path in it. That tells its processes from others'.
    """
    ports: tuple[int, ...]
    """Eight TCP ports in a row."""
    first_job_number: int
    """Numbers from here on are far from those of every other private scheduler."""
    templates: Path
    """A folder that outlives the run, for what makes the next start quicker."""
    cpus: int | None = None
    """How many CPUs each node should claim. None means as many as it has."""
    hosts: tuple[str, ...] = ()
    """If not empty, these are isolated hosts, and the scheduler takes its standard files and ports.

    The set-up then runs on all of them at once. The first one has the server.
    """
    owner: str = "root"
    """The user who asked for it, and who must be able to manage it without sudo."""
    is_firewalled: bool = False
    """Whether other hosts are kept from its ports. If not, it must turn them away itself."""

    @property
    def is_execution_host(self) -> bool:
        """Whether this is one of the isolated hosts that have no server."""
        return socket.gethostname() in self.hosts[1:]


class PrivateSetup(Protocol):
    """Makes a scheduler from the installed programs. The core waits for it, and ends it.

    It may also have `shared_processes`: the names of those that the core leaves to `clean_up`.
    """

    needs_root: bool
    has_standard_places: bool
    """Whether it can serve a place with `hosts`. If not, it is never given one."""

    @property
    def variables(self) -> Sequence[str]:
        """The environment variables that steer its clients, which are dropped.

        A name that ends in an underscore stands for all that begin with it.
        """

    def environment(self, place: PrivatePlace) -> Mapping[str, str]:
        """The variables that point the clients and the plugin at it, PATH too. Changes nothing."""

    def start(self, place: PrivatePlace) -> None:
        """Write its files and start its daemons. `os.environ` has the variables by now."""

    def clean_up(self, place: PrivatePlace) -> None:
        """With its processes dead, remove what is outside the folder. `start` may have failed."""


@runtime_checkable
class LeadsClients(Protocol):
    """For a PrivateSetup whose commands should reach it when they have lost the variables."""

    commands: Sequence[str]
    """Their names. Each that is installed gets a wrapper on PATH, which sets the variables."""

    def standard_files(self, place: PrivatePlace) -> Mapping[Path, Path]:
        """For each file that a command reads if none is named, the private one's own."""


@runtime_checkable
class SetsCpus(Protocol):
    """For a PrivateSetup whose number of CPUs is a setting, which a baseline would replace."""

    def set_cpus(self, count: int) -> None:
        """Called last, on a healthy scheduler."""


@runtime_checkable
class Demonstrable(Protocol):
    """`pbsreset demo` can show a scheduler whose PrivateSetup also has this."""

    def submission(self, script: Path) -> tuple[list[str], str]:
        """A command and its input, which submit `/bin/sh SCRIPT` for one CPU with no output."""


@runtime_checkable
class FindsEscapees(Protocol):
    """For a Scheduler that can tell its own daemons from the other processes with its tag."""

    def escapees(self, known: Sequence[Mark]) -> list[Mark]:
        """What the jobs of a private one have started on this host, besides the `known`."""


@runtime_checkable
class Private(Protocol):
    @staticmethod
    def private(context: SchedulerContext) -> PrivateSetup:
        """Find the programs, or raise Refused. The machine may have no scheduler set up."""
