"""Which of this host's processes are the pool's, at one moment."""

import os

from pbsreset.onhost import processes
from pbsreset.onhost.processes import Process
from pbsreset.schedulers.htcondor import jobs
from pbsreset.schedulers.htcondor.config import Config

_HELPERS = ("condor_procd", "condor_shared_port", "condor_gridmanager")
_PER_JOB = ("condor_shadow", "condor_starter")
_LONGEST_PROCESS_NAME = 15


def _process_name(program: str) -> str:
    return os.path.basename(program)[:_LONGEST_PROCESS_NAME]


class Census:
    def __init__(self, config: Config, user: str | None = None) -> None:
        self._config = config
        self._user = user
        self._everyone = processes.table()
        self._scratch = jobs.Scratch(config.execute, config.schedd)

    def daemon(self, name: str) -> Process | None:
        """The process for a name in DAEMON_LIST. The copies that it forks are younger."""
        found = self._working_in_log(self._config[name])
        return min(found, key=lambda process: (process.started, process.pid), default=None)

    def ailment(self, name: str) -> str | None:
        process = self.daemon(name)
        if process is None:
            return "is not running"
        return f"is frozen (pid {process.pid})" if process.state == "T" else None

    def standing(self) -> list[Process]:
        """The daemons that run without any job, the master first."""
        programs = [*(self._config[name] for name in self._config.daemons), *_HELPERS]
        return [process for program in programs for process in self._working_in_log(program)]

    def per_job(self) -> list[Process]:
        """All shadows and starters, those that a dead daemon left behind too."""
        parents = {process.pid for process in self.standing()}
        in_scratch = {starter for starter, _ in jobs.starters(self._everyone, self._scratch)}
        return [
            process
            for process in self._everyone.values()
            if process.name in _PER_JOB
            and (process.parent in parents or process in in_scratch or self._uses_procd(process))
        ]

    def shadows(self) -> list[Process]:
        return [process for process in self.per_job() if process.name == "condor_shadow"]

    def starters(self) -> list[Process]:
        return self._of_user(jobs.starters(self._everyone, self._scratch))

    def dagmen(self) -> list[Process]:
        return self._of_user(jobs.dagmen(self._everyone, self._scratch))

    def _of_user(self, found: list[tuple[Process, jobs.Job]]) -> list[Process]:
        return [process for process, job in found if self._user in (None, job.user)]

    def _working_in_log(self, program: str) -> list[Process]:
        """Each daemon works in LOG, which sets it apart from those of other pools."""
        name, log = _process_name(program), str(self._config.log)
        return [
            process
            for pid, process in self._everyone.items()
            if process.name == name
            and processes.link(pid, "cwd") == log
            and processes.owner(pid) == self._config.owner
            and not processes.in_container(pid)
        ]

    def _uses_procd(self, process: Process) -> bool:
        environment = processes.raw_environment(process.pid)
        address = processes.variable(environment, "CONDOR_PROCD_ADDRESS_BASE")
        return address == self._config["PROCD_ADDRESS"] and not processes.in_container(process.pid)
