"""Runs one real job as an ordinary user."""

import os
import uuid

from pbsreset.errors import TimedOut
from pbsreset.plugin import Unhealthy
from pbsreset.schedulers.htcondor.pool import COMPLETED, HELD, Pool, literal, parse_ads
from pbsreset.system.machine import ordinary_user

# The negotiator may have only just ended a cycle, and by default it runs once a minute.
_SECONDS = 90.0
_PROOF = 42
_JOB = f"""
executable = /bin/sh
arguments = "-c 'exit {_PROOF}'"
transfer_executable = false
notification = never
request_memory = 1
request_disk = 1
leave_in_queue = JobStatus == {COMPLETED}
"""


def run(pool: Pool) -> None:
    session, deadline = pool.session, pool.session.deadline
    user, name = pool.owner or ordinary_user(), f"pbsreset-canary-{uuid.uuid4().hex}"
    it = f"JobBatchName =?= {literal(name)}"

    def find() -> list[dict[str, object]]:
        attributes = ("-json", "-attributes", "JobStatus,ExitCode,HoldReason")
        return parse_ads(pool.tool("condor_q", "-allusers", "-constraint", it, *attributes).out)

    try:
        submit = os.path.join(pool.config["BIN"], "condor_submit")
        text = f"{_JOB}batch_name = {name}\nqueue\n"
        result = session.command(submit, "-", stdin=text, user=user, check=False)
        if result.code:
            raise Unhealthy(f"the canary job of user {user} was refused: {result.err.strip()}")
        with deadline.limited(min(_SECONDS, deadline.remaining() * 0.8)):
            for _ in deadline.poll("the canary job"):
                ad = next(iter(find()), {})
                if ad.get("JobStatus") in (None, COMPLETED, HELD):
                    break
        if ad.get("ExitCode") != _PROOF:
            why = ad.get("HoldReason") or f"exit status {ad.get('ExitCode')}"
            raise Unhealthy(f"the canary job of user {user} failed: {why}")
    except TimedOut:
        raise Unhealthy(f"the canary job of user {user} did not finish in time") from None
    finally:
        with deadline.tidying():
            for _ in deadline.poll("the canary job to go"):
                pool.act("condor_rm", it, everyone=True)
                if not find():
                    break
