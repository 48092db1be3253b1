"""HTCondor's canary job."""

from pbsreset.schedulers.htcondor.pool import COMPLETED, HELD, Ad, Pool, literal, parse_ads
from pbsreset.toolkit.canary import PROOF, CanaryJob

_JOB = f"""
executable = /bin/sh
arguments = "-c 'exit {PROOF}'"
transfer_executable = false
notification = never
request_memory = 1
request_disk = 1
leave_in_queue = JobStatus == {COMPLETED}
"""


class CondorCanary(CanaryJob):
    # The negotiator may have only just ended a cycle, and by default it runs once a minute.
    seconds = 90.0

    def __init__(self, pool: Pool) -> None:
        super().__init__(pool.context, pool.config.acting_user)
        self._pool, self._it = pool, f"JobBatchName =?= {literal(self.name)}"

    def submit(self) -> None:
        text = f"{_JOB}batch_name = {self.name}\nqueue\n"
        self.command([self._pool.config.program("condor_submit"), "-"], text, {})

    def outcome(self) -> object:
        ad = next(iter(self._listed()), {})
        ended = ad.get("JobStatus") in (None, COMPLETED, HELD)
        return ad.get("HoldReason") or ad.get("ExitCode", "it has gone") if ended else None

    def remove(self, waited: float) -> bool:
        self._pool.act("condor_rm", self._it, everyone=True)
        return not self._listed()

    def _listed(self) -> list[Ad]:
        wanted = ("-json", "-attributes", "JobStatus,ExitCode,HoldReason")
        return parse_ads(self._pool.tool("condor_q", "-allusers", "-constraint", self._it, *wanted))
