"""The plugin for Torque. It only joins up the parts."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from pbsreset.plugin import Mark, Problem, Session, Settings, Site, Workload


def _home() -> str:
    return os.environ.get("PBS_SERVER_HOME") or "/var/spool/torque"


class Torque:
    def __init__(self, session: Session) -> None:
        # Late, since this module is loaded on hosts without Torque too.
        from pbsreset.schedulers.torque import cluster, cold, installation, removal, server
        from pbsreset.system.machine import is_this_host

        found = self._installation = installation.find(session, _home())
        self.site = Site(
            version=found.version,
            server=found.server_host,
            home=Path(found.home),
            server_is_here=is_this_host(found.server_host),
            privileged=os.geteuid() == 0,
            job_variable="PBS_JOBID",
            failover=len(found.servers) > 1,
        )
        self._session = session
        # Torque has no reservations.
        self._wants_jobs = session.request.only != "reservations"
        self._server = server.Server(session, self.site, found)
        self._cluster = cluster.Cluster(session, self.site, found, self._server)
        self._removal = removal.Removal(session, self.site, self._server, self._cluster)
        self._wipe = cold.Wipe(session, found, self._server, self._cluster)

    @staticmethod
    def detect() -> bool:
        return os.path.exists(f"{_home()}/server_name")

    def close(self) -> None:
        self._server.close()

    def other_hosts(self) -> Sequence[str]:
        return self._cluster.other_hosts()

    def look(self) -> Workload:
        return self._removal.workload() if self._wants_jobs else Workload()

    def job_marks(self) -> dict[str, list[Mark]]:
        return self._removal.marks() if self._wants_jobs else {}

    def health(self) -> Sequence[Problem]:
        return self._cluster.health()

    def pause(self) -> None:
        if self._wants_jobs and self._server.attributes("scheduling").get("scheduling") == "True":
            self._session.remember({"server": {"scheduling": "True"}})
            self._server.assign("scheduling", "False")

    def resume(self, earlier: Settings) -> None:
        for name, value in sorted(earlier["server"].items()):
            self._server.assign(name, value)

    def cancel(self) -> None:
        if self._wants_jobs:
            self._removal.cancel()

    def force_cancel(self, kill: Callable[[], None]) -> None:
        if self._wants_jobs:
            self._removal.force_cancel(kill)

    def repair(self) -> Sequence[str]:
        return self._cluster.revive()

    def run_canary(self) -> None:
        from pbsreset.schedulers.torque import canary

        canary.run(self._session, self._installation, self._server)

    def check_rebuild(self, kept: Sequence[str]) -> None:
        self._wipe.check(list(kept))

    def describe(self) -> str:
        return self._wipe.describe()

    def stop(self) -> None:
        self._wipe.stop()

    def log_files(self) -> dict[str, dict[str, str]]:
        return self._wipe.log_files()

    def rebuild(self) -> None:
        self._wipe.rebuild()

    def start(self) -> None:
        self._cluster.revive()
