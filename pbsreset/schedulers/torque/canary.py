"""Torque's canary job."""

from __future__ import annotations

from contextlib import suppress

from pbsreset.plugin import SchedulerError
from pbsreset.schedulers.torque.cluster import TorqueCluster
from pbsreset.schedulers.torque.onhost import jobs
from pbsreset.schedulers.torque.removal import PURGE
from pbsreset.toolkit.canary import PROOF, CanaryJob
from pbsreset.toolkit.onhost import logs

# With -m p, not even an abort sends mail.
_OPTIONS = ["-m", "p", "-o", "/dev/null", "-e", "/dev/null"]
_ACCOUNTING_LINES = 100


class TorqueCanary(CanaryJob):
    def __init__(self, cluster: TorqueCluster) -> None:
        super().__init__(cluster.context)
        self._server, self._programs = cluster.server, cluster.programs
        self._job, self._about = "", dict[str, str]()

    def obstacle(self) -> str | None:
        return self._server.why_no_job_starts()

    def submit(self) -> None:
        qsub = [self._programs.program("bin/qsub"), "-N", self.name, *_OPTIONS]
        self._job = self.command(qsub, f"exit {PROOF}\n", self._programs.environment).out.strip()

    def outcome(self) -> object:
        wanted = ["job_state", "exit_status", "comment"]
        self._about = self._server.status("job", self._job, wanted).get(self._job, {})
        if self._about:
            return (
                self._about.get("exit_status", "unknown")
                if self._about["job_state"] == "C"
                else None
            )
        # Read the accounting log: a server whose keep_completed is 0 forgets a job as it ends.
        for line in logs.last_lines(
            f"{self._programs.home}/server_priv/accounting", _ACCOUNTING_LINES
        ):
            if f";E;{self._job};" in line:
                return line.partition(" Exit_status=")[2].partition(" ")[0]
        return "its exit status is unknown, since the server keeps no completed jobs"

    def why_waiting(self) -> str:
        return self._about.get("comment", "no comment")

    def remove(self, waited: float) -> bool:
        if self._job and self._about.get("job_state") != "C":
            self._server.delete([self._job])
            self._about = {"job_state": "C"}
        held = self.context.hosts.everywhere(jobs.held, self._programs.home, self.user)
        if any(f"{self._job}.JB" in names for names in held.values()):
            return False
        with suppress(SchedulerError):  # An ordinary user may not be allowed to purge.
            self._server.delete([self._job] if self._job else [], PURGE)
        return True
