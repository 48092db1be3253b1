"""Finds a pbs_sched that loops on a job that has gone.

Once a hook has rejected a suspended job's resumption, pbs_sched tries that job again and again,
even after it is deleted. Its cycle does not end, so no other job runs. Only a restart cures it.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress

from pbsreset.plugin import SchedulerContext, TimedOut
from pbsreset.schedulers.openpbs.server import Server
from pbsreset.toolkit.onhost import logs
from pbsreset.toolkit.worker import Rejected

ATTRIBUTES = ["state", "sched_log"]
"""What `looped_job` needs of a scheduler."""

_ATTEMPT = re.compile(r";Job;([^;]+);(?:Considering job to run|Failed to run)")
_LOG_LINES = 100
# A sound cycle logs each of the two messages at most once for a job.
_MOST_SOUND_LINES = 2
# A log's times may be whole seconds, so a new line can look like the last one for a second.
_CONFIRMING_SECONDS = 2.0


def looped_job(
    context: SchedulerContext, server: Server, name: str, about: Mapping[str, str]
) -> str | None:
    """The id of the job on which this scheduler loops, if it does."""
    if about.get("state") != "scheduling" or not (log := about.get("sched_log")):
        return None
    attempts = _attempts(log)
    if not attempts:
        return None
    job = attempts[-1][0]
    if sum(one == job for one, _ in attempts) <= _MOST_SOUND_LINES or _exists(server, job):
        return None
    # Those lines may be from earlier cycles, so wait for one more, or for this cycle's end.
    with suppress(TimedOut), context.deadline.limited(_CONFIRMING_SECONDS):
        for _ in context.deadline.poll(f"the scheduler {name} to end its cycle"):
            if any(one[0] == job and one not in attempts for one in _attempts(log)[-1:]):
                return job
            if server.status("sched", "", ["state"]).get(name, {}).get("state") != "scheduling":
                break
    return None


def _attempts(log: str) -> list[tuple[str, str]]:
    """The latest lines about trying to run a job, each after that job's id."""
    lines = logs.last_lines(log, _LOG_LINES)
    return [(found[1], line) for line in lines if (found := _ATTEMPT.search(line))]


def _exists(server: Server, job: str) -> bool:
    try:
        return bool(server.status("job", job, ["job_state"]))
    except Rejected:
        return False
