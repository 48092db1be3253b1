"""OpenPBS's canary job."""

from __future__ import annotations

from pbsreset.schedulers.openpbs.cluster import PbsCluster
from pbsreset.schedulers.openpbs.onhost import conf
from pbsreset.schedulers.openpbs.server import FORCE
from pbsreset.schedulers.pbs_family.server import Objects
from pbsreset.toolkit.canary import PROOF, CanaryJob

# With -f, qsub leaves no background process. With block, it passes on the job's exit status.
_OPTIONS = ["-f", "-W", "block=true", "-m", "n", "-o", "/dev/null", "-e", "/dev/null"]
_FORCE_AFTER_SECONDS = 5.0


class PbsCanary(CanaryJob):
    def __init__(self, cluster: PbsCluster) -> None:
        super().__init__(cluster.context)
        self._server = cluster.server

    def obstacle(self) -> str | None:
        return self._server.why_no_job_starts()

    def submit(self) -> None:
        settings = conf.load()
        qsub = [f"{settings.exec_dir}/bin/qsub", "-N", self.name, *_OPTIONS]
        self._ended = self.command(qsub, f"exit {PROOF}\n", settings.client_environment(), False)

    def outcome(self) -> object:
        return PROOF if self._ended.code == PROOF else self._ended.err.strip() or self._ended.code

    def why_waiting(self) -> str:
        return "; ".join(about.get("comment", "no comment") for about in self._listed().values())

    def remove(self, waited: float) -> bool:
        if left := list(self._listed()):
            self._server.delete(left if waited > _FORCE_AFTER_SECONDS else [], FORCE)
            self._server.delete(left, "deletehist")
        return not left

    def _listed(self) -> Objects:
        found = self._server.status("job", "", ["Job_Name", "comment"], self._server.with_history())
        return {job: about for job, about in found.items() if about.get("Job_Name") == self.name}
