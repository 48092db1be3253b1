"""The plugin for OpenPBS. It only joins up the parts."""

import os
import zlib
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from pbsreset.plugin import (
    Configuration,
    Costs,
    Mark,
    Problem,
    Refused,
    Session,
    Settings,
    Site,
    Workload,
)
from pbsreset.schedulers.openpbs import pausing
from pbsreset.schedulers.openpbs.cluster import STOPPED, Cluster
from pbsreset.schedulers.openpbs.cold import ColdRoutes
from pbsreset.schedulers.openpbs.inventory import Inventory
from pbsreset.schedulers.openpbs.onhost import conf, home
from pbsreset.schedulers.openpbs.onhost.census import is_owner
from pbsreset.schedulers.openpbs.removal import Removal
from pbsreset.schedulers.openpbs.server import Server
from pbsreset.system.machine import is_this_host

if TYPE_CHECKING:
    from pbsreset.schedulers.openpbs.configuration.configurator import Configurator

# Only on these are PBS's private files and tables touched.
_TESTED_VERSIONS = {"23.06.06"}
# From the crossover cases in docs/benchmark.md.
_COSTS = Costs(
    cancel_running=0.01,
    cancel_queued=0.0007,
    force_running=0.003,
    force_queued=0.0002,
    restore=4.2,
    rebuild=15,
)


def _read_site() -> Site:
    settings = conf.load()
    if not any(Path(settings.exec_dir, "lib").glob("libpbs.*")):
        raise OSError(f"there is no libpbs in {settings.exec_dir}/lib; check PBS_EXEC")
    server_host = settings.values.get("PBS_SERVER_HOST_NAME") or settings.server
    return Site(
        version=conf.version(settings),
        server=settings.server,
        home=Path(settings.values["PBS_HOME"]),
        server_is_here=is_this_host(server_host),
        privileged=is_owner(settings),
        job_variable="PBS_JOBID",
        second_home=None if settings.mom_home == settings.home else Path(settings.mom_home),
        failover=bool(settings.values.get("PBS_SECONDARY")),
        fingerprint=f"{zlib.crc32(Path(settings.path).read_bytes()):08x}",
        costs=_COSTS,
    )


class OpenPBS:
    def __init__(self, session: Session) -> None:
        try:
            self.site = _read_site()
        except OSError as error:
            raise Refused(f"cannot use this PBS installation: {error}") from None
        self._session = session
        self._server = Server(session)
        self._inventory = Inventory(session, self.site, self._server)
        self._cluster = Cluster(session, self.site, self._server)
        self._removal = Removal(session, self.site, self._server, self._inventory, self._cluster)
        self._cold = ColdRoutes(session, self._server, self._cluster)
        self._is_tested = self.site.version in _TESTED_VERSIONS

    @staticmethod
    def detect() -> bool:
        return bool(os.environ.get("PBS_CONF_FILE")) or os.path.exists(conf.location())

    def close(self) -> None:
        self._removal.close()
        self._server.close()

    def other_hosts(self) -> Sequence[str]:
        return self._cluster.other_hosts()

    def look(self) -> Workload:
        return self._inventory.workload()

    def job_marks(self) -> dict[str, list[Mark]]:
        return self._inventory.marks()

    def health(self) -> Sequence[Problem]:
        return self._cluster.health()

    def pause(self) -> None:
        pausing.pause(self._session, self._server)

    def resume(self, earlier: Settings) -> None:
        if STOPPED in earlier:
            self._cluster.revive()
        pausing.put_back(self._server, {key: earlier[key] for key in earlier if key != STOPPED})

    def cancel(self) -> None:
        self._removal.cancel()

    def force_cancel(self, kill: Callable[[], None]) -> None:
        local = self.site.server_is_here and not self.site.failover
        self._removal.force_cancel(kill, shortcuts=self._is_tested and local)

    def repair(self) -> Sequence[str]:
        return [*self._cluster.revive(), *self._cold.create_nodes_again()]

    def run_canary(self) -> None:
        from pbsreset.schedulers.openpbs import canary

        canary.run(self._session, self._server)

    def check_rebuild(self, kept: Sequence[str]) -> None:
        self._cold.check(list(kept))

    def describe(self) -> str:
        return self._configurator.describe()

    def stop(self) -> None:
        self._removal.close()
        self._cold.stop()

    def log_files(self) -> dict[str, dict[str, str]]:
        return self._session.hosts.everywhere(home.log_files)

    def rebuild(self) -> None:
        self._cold.rebuild()

    def start(self) -> None:
        self.repair()

    def configuration(self) -> Configuration:
        return self._configurator.read()

    def drift(self, wanted: Configuration) -> Sequence[str]:
        return self._configurator.drift(wanted)

    def configure(self, wanted: Configuration) -> None:
        self._configurator.converge(wanted)

    def save_copy(self, file: Path) -> bool:
        possible = self._is_tested and self.site.server_is_here and self._cold.can_copy()
        if possible:
            self._cold.save_copy(file)
        return possible

    def restore_copy(self, file: Path, wanted: Configuration) -> None:
        self._cold.restore_copy(file)
        self._configurator.write_files(wanted)

    @cached_property
    def _configurator(self) -> "Configurator":
        from pbsreset.schedulers.openpbs.configuration.configurator import Configurator

        return Configurator(self._session, self._server, self._cluster)
