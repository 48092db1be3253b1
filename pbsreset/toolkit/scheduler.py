"""A scheduler plugin base class: given a Cluster, it leaves only the calls for jobs to write."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pbsreset.plugin import (
    Configuration,
    Mark,
    Portability,
    Problem,
    Refused,
    ResetFailed,
    Settings,
    SiteFacts,
    Workload,
)
from pbsreset.toolkit.canary import CanaryJob
from pbsreset.toolkit.cluster import Cluster
from pbsreset.toolkit.onhost import disk_space, escapees, home, old_home
from pbsreset.transport import commands

if TYPE_CHECKING:
    from pbsreset.toolkit.configurator import Configurator


class DescribedScheduler(ABC):
    """A Scheduler with the capabilities Force, Repair, Canary and Rebuild, and rollback.

    The abstract methods for jobs mean what those of Scheduler and Force do.
    """

    def __init__(self, site: SiteFacts, cluster: Cluster[Any]) -> None:
        self.site = site
        self.context = cluster.context
        self.cluster = cluster

    @abstractmethod
    def canary(self) -> CanaryJob: ...

    @abstractmethod
    def describe(self) -> str: ...

    def close(self) -> None:
        self.cluster.disconnect()

    def other_hosts(self) -> Sequence[str]:
        return self.cluster.other_hosts()

    @abstractmethod
    def look(self) -> Workload: ...

    @abstractmethod
    def job_marks(self) -> dict[str, list[Mark]]: ...

    def escapees(self, known: Sequence[Mark]) -> list[Mark]:
        return escapees.find(self.cluster.here, known)

    @abstractmethod
    def pause(self) -> None: ...

    @abstractmethod
    def resume(self, earlier: Settings) -> None: ...

    @abstractmethod
    def cancel(self) -> None: ...

    @abstractmethod
    def force_cancel(self, kill: Callable[[], None]) -> None: ...

    def health(self) -> Sequence[Problem]:
        return self.cluster.health()

    def repair(self) -> Sequence[str]:
        return self.cluster.revive()

    def run_canary(self) -> None:
        self.canary().run()

    def check_rebuild(self, kept: Sequence[str]) -> None:
        for host, objection in self.cluster.everywhere(home.objection, kept).items():
            if objection:
                raise Refused(f"will not replace the home on {host}: {objection}")
        if cause := self.cluster.start_obstacle():
            raise Refused(f"the daemons would not start again: {cause}")
        self.cluster.check_restart()

    def stop(self) -> None:
        self.close()
        self.cluster.stop()

    def log_files(self) -> dict[str, dict[str, str]]:
        return self.cluster.everywhere(home.log_files)

    def rebuild(self) -> None:
        self.cluster.everywhere(home.clear)

    def start(self) -> None:
        self.repair()

    def cold_programs(self) -> Sequence[str]:
        """The programs that a cold route looks for in this host's PATH."""
        return ()

    def check_means(self) -> None:
        for program in self.cold_programs():
            if not commands.find(program):
                raise Refused(f"replacing the home needs {program}, which is not installed")
        for host, shortage in self.cluster.everywhere(disk_space.shortage).items():
            if shortage:
                raise Refused(f"on {host}, {shortage}")

    def keep_old_home(self, token: str) -> bool:
        kept = self.cluster.everywhere(old_home.keep, token)
        for host in (host for host in kept if kept[host] is False):
            self.context.warn(f"{host} has no room for two homes, so the old one was not kept")
        return bool(kept[self.context.hosts.here]) and False not in kept.values()

    def site_files(self) -> dict[str, dict[str, str]]:
        return self.cluster.everywhere(home.site_files)

    def settings_files(self) -> dict[str, dict[str, str]]:
        return self.cluster.everywhere(home.settings_files)

    def bring_back_old_home(self, token: str) -> None:
        if not self.cluster.everywhere(old_home.bring_back, token)[self.context.hosts.here]:
            raise ResetFailed("the old home is not there any more; make one with --strategy wipe")

    def stop_hosts(self, hosts: Sequence[str]) -> None:
        self.cluster.stop_on(dict.fromkeys(hosts))

    def bring_back_hosts(self, tokens: Mapping[str, str]) -> None:
        self.cluster.each(old_home.bring_back, {host: [tokens[host]] for host in tokens})

    def drop_old_home(self) -> None:
        self.cluster.everywhere(old_home.drop)

    def cut_output(self, jobs: Sequence[str] | None) -> Sequence[str]:
        user, seconds = self.context.request.user, time.monotonic() - self.context.began
        cut = self.cluster.everywhere(disk_space.cut_output, user, jobs, seconds)
        return [f"{path} on {host}" for host in cut for path in cut[host]]


class ConfigurableScheduler(DescribedScheduler):
    """Adds the capabilities Configure and Restore."""

    @abstractmethod
    def make_configurator(self) -> Configurator[Any]:
        """Import its module here, since a reset that preserves state needs none of it."""

    @cached_property
    def configurator(self) -> Configurator[Any]:
        return self.make_configurator()

    def describe(self) -> str:
        return self.configurator.describe()

    def configuration(self) -> Configuration:
        return self.configurator.read()

    def drift(self, wanted: Configuration) -> Sequence[object]:
        return self.configurator.drift(wanted)

    def configure(self, wanted: Configuration) -> None:
        self.configurator.configure(wanted)

    def portability(self, present: Configuration) -> Portability:
        described = self.configurator.portability(present)
        return replace(described, in_closed_folders=self.configurator.in_closed_folders)

    def save_copy(self, file: Path) -> bool:
        """By default the copy is empty: a new home and the baseline's files are all it takes."""
        file.touch()
        return True

    def restore_copy(self, file: Path, wanted: Configuration) -> None:
        self.rebuild()
        self.configurator.write_files(wanted)
