"""A scheduler plugin put together from a description of its cluster and its calls for jobs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from pbsreset.plugin import (
    Configuration,
    Mark,
    Portability,
    Problem,
    Refused,
    Settings,
    SiteFacts,
    Workload,
)
from pbsreset.toolkit.canary import CanaryJob
from pbsreset.toolkit.cluster import Cluster
from pbsreset.toolkit.onhost import escapees, home
from pbsreset.toolkit.recovery import Recovery

if TYPE_CHECKING:
    from pbsreset.toolkit.configurator import Configurator


class Jobs(Protocol):
    """A scheduler's own calls. They mean what those of Scheduler and Force do."""

    def look(self) -> Workload: ...

    def job_marks(self) -> dict[str, list[Mark]]: ...

    def pause(self) -> None: ...

    def resume(self, earlier: Settings) -> None: ...

    def cancel(self) -> None: ...

    def force_cancel(self, kill: Callable[[], None]) -> None: ...


class DescribedScheduler(Recovery, ABC):
    """A Scheduler with the capabilities Force, Repair, Canary and Rebuild."""

    has_reservations = False

    def __init__(self, site: SiteFacts, cluster: Cluster[Any], jobs: Jobs) -> None:
        self.site = site
        self.context = cluster.context
        self.cluster = cluster
        self.jobs = jobs
        self._has_work = self.has_reservations or self.context.request.only != "reservations"

    @abstractmethod
    def canary(self) -> CanaryJob: ...

    @abstractmethod
    def describe(self) -> str: ...

    def close(self) -> None:
        self.cluster.disconnect()

    def other_hosts(self) -> Sequence[str]:
        return self.cluster.other_hosts()

    def look(self) -> Workload:
        return self.jobs.look() if self._has_work else Workload()

    def job_marks(self) -> dict[str, list[Mark]]:
        return self.jobs.job_marks() if self._has_work else {}

    def escapees(self, known: Sequence[Mark]) -> list[Mark]:
        return escapees.find(self.cluster.here, known)

    def pause(self) -> None:
        if self._has_work:
            self.jobs.pause()

    def resume(self, earlier: Settings) -> None:
        self.jobs.resume(earlier)

    def cancel(self) -> None:
        if self._has_work:
            self.jobs.cancel()

    def force_cancel(self, kill: Callable[[], None]) -> None:
        if self._has_work:
            self.jobs.force_cancel(kill)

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


class ConfigurableScheduler(DescribedScheduler):
    """Adds the capabilities Configure and Restore."""

    @abstractmethod
    def make_configurator(self) -> "Configurator[Any]":
        """Import its module here, since a reset that preserves state needs none of it."""

    @cached_property
    def configurator(self) -> "Configurator[Any]":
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
