"""The plugin for HTCondor. It only joins up the parts, and imports them only once it is chosen."""

import os
from collections.abc import Callable, Sequence

from pbsreset.plugin import Mark, Problem, Refused, Session, Settings, Workload

_USUAL_CONFIGS = ("/etc/condor/condor_config", "/usr/local/etc/condor_config")


class HTCondor:
    def __init__(self, session: Session) -> None:
        from pbsreset.schedulers.htcondor import config, dags, pool, removal

        self._session = session
        self._config = config.load(session)
        self.site = self._config.site()
        self._pool = pool.Pool(session, self._config, self.site)
        self._dags = dags.Dags(self._pool)
        self._removal = removal.Removal(self._pool, self._dags)
        # HTCondor has no reservations.
        self._covers_jobs = session.request.only != "reservations"

    @staticmethod
    def detect() -> bool:
        if chosen := os.environ.get("CONDOR_CONFIG"):
            return chosen == "ONLY_ENV" or os.path.exists(chosen)
        return any(map(os.path.exists, _USUAL_CONFIGS))

    def close(self) -> None:
        pass

    def other_hosts(self) -> Sequence[str]:
        return self._pool.other_hosts()

    def look(self) -> Workload:
        if not self._covers_jobs:
            return Workload()
        workload = self._pool.workload()
        if not workload.total:
            self._dags.report()
        return workload

    def job_marks(self) -> dict[str, list[Mark]]:
        from pbsreset.schedulers.htcondor import jobs

        if not self._covers_jobs:
            return {}
        hosts, config = self._session.hosts, self._config
        arguments = {
            host: (config.execute if host == hosts.here else [], config.schedd)
            for host in hosts.reachable()
        }
        return hosts.each(jobs.marks, arguments)

    def health(self) -> Sequence[Problem]:
        from pbsreset.schedulers.htcondor import health

        return health.problems(self._pool)

    def pause(self) -> None:
        # Otherwise there is no need: a job that has been removed can no longer start.
        if self._covers_jobs and self._session.request.kill_rate is not None:
            self._removal.hold_dags()

    def resume(self, earlier: Settings) -> None:
        self._removal.release_dags(earlier)

    def cancel(self) -> None:
        if self._covers_jobs:
            self._removal.cancel()

    def force_cancel(self, kill: Callable[[], None]) -> None:
        if self._covers_jobs:
            self._removal.force_cancel(kill)

    def repair(self) -> Sequence[str]:
        from pbsreset.schedulers.htcondor import daemons

        return daemons.revive(self._pool)

    def run_canary(self) -> None:
        from pbsreset.schedulers.htcondor import canary

        canary.run(self._pool)

    def check_rebuild(self, kept: Sequence[str]) -> None:
        from pbsreset.schedulers.htcondor import spool

        if others := self._session.hosts.others:
            raise Refused(
                f"htcondor does not support wipes of a pool with other hosts ({others[0]}) yet; "
                "use qdel or fast-kill"
            )
        spool.check(self._config, list(kept))

    def describe(self) -> str:
        return self._config.dump

    def stop(self) -> None:
        from pbsreset.schedulers.htcondor import daemons

        self._dags.note()
        daemons.stop(self._pool)

    def log_files(self) -> dict[str, dict[str, str]]:
        from pbsreset.schedulers.htcondor import spool

        return {self._session.hosts.here: spool.log_files(self._config)}

    def rebuild(self) -> None:
        from pbsreset.schedulers.htcondor import spool

        spool.clear(self._config)

    def start(self) -> None:
        self.repair()
