"""What a scheduler plugin provides so that `pbsreset private` can start one for a test run."""

from __future__ import annotations

import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, runtime_checkable

from pbsreset.plugin.context import SchedulerContext
from pbsreset.toolkit.onhost.marks import Mark

SERVER_PORTS, NODE_PORTS = 8, 2


@dataclass(frozen=True)
class PrivatePlace:
    """What one private scheduler has to itself."""

    folder: Path
    """Empty at first, readable by all, and removed at the end. Put the home in a subfolder.

    Some variable of each job must hold a path in it. That tells its processes from others'.
    """
    ports: tuple[int, ...]
    """TCP ports in a row: eight, and then those of `ports_of_node`."""
    first_job_number: int
    """Numbers from here on are far from those of every other private scheduler."""
    templates: Path
    """A folder that outlives the run, for what makes the next start quicker."""
    cpus: int | None = None
    """How many CPUs each node should claim. None leaves that to the plugin."""
    hosts: tuple[str, ...] = ()
    """If not empty, these are isolated hosts, and the scheduler takes its standard files and ports.

    The set-up then runs on all of them at once. The first one has the server.
    """
    owner: str = "root"
    """The user who asked for it, and who must be able to manage it without sudo."""
    is_firewalled: bool = False
    """Whether other hosts are kept from its ports. If not, it must turn them away itself."""
    nodes: Sequence[str] = ()
    """The names of its nodes, all on this host. If empty, the host itself is the only one."""
    gpus: int = 0
    """How many fake GPUs each node has."""
    partitions: Sequence[str] = ()
    """The first is the default. If empty, the plugin chooses."""
    accounting: bool = True
    """Whether to have an accounting database, if its programs are installed."""

    def ports_of_node(self, number: int) -> tuple[int, ...]:
        """Two in a row for each of `nodes`, counted from 0."""
        return self.ports[SERVER_PORTS + NODE_PORTS * number :][:NODE_PORTS]

    @property
    def is_execution_host(self) -> bool:
        """Whether this is one of the isolated hosts that have no server."""
        return socket.gethostname() in self.hosts[1:]


class PrivateSetup(Protocol):
    """Makes a scheduler from the installed programs. The core waits for it, and ends it.

    It may also have `shared_processes`: the names of those that the core leaves to `clean_up`.
    And it may have `shape_options`: the fields of PrivatePlace that it heeds, out of `cpus`,
    `nodes`, `gpus`, `partitions` and `accounting`. The core refuses all others, by default all
    but `cpus`.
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
class ExplainsFailures(Protocol):
    """For a PrivateSetup that LeadsClients, and may lack what some of the commands need."""

    def failing_commands(self, place: PrivatePlace) -> Mapping[str, str]:
        """For each of them, the line that its wrapper adds when it fails."""


@runtime_checkable
class SetsCpus(Protocol):
    """For a PrivateSetup whose number of CPUs is a setting, which a baseline would replace."""

    def set_cpus(self, count: int) -> None:
        """Called last, on a healthy scheduler."""


@runtime_checkable
class HasKnownPauses(Protocol):
    """For a PrivateSetup whose daemons' pauses pbsreset's preloaded library can shorten."""

    known_releases: tuple[str, ...]
    """How the versions begin that it has been tried on. Any other runs at its stock speed."""

    def release(self) -> str:
        """The installed version."""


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
