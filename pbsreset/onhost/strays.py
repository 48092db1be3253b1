"""Ties processes to jobs whose files have gone, or cannot be read, by means of the MoM's log.

For the PBS family. Anyone can export PBS_JOBID, so a process counts only if it also has a cookie,
and the oldest with that cookie was started while this MoM had the job, and has no other parent.
"""

import glob
import os
import time
from contextlib import suppress
from typing import Dict, List, Optional, Pattern, Set, Tuple

from pbsreset.onhost import processes
from pbsreset.onhost.marks import Mark, user_name

_DAYS_OF_LOGS = 3


def marks(
    mom_home: str,
    known_jobs: Set[str],
    event: Pattern[bytes],
    everyone: Optional[Dict[int, processes.Process]] = None,
) -> List[Mark]:
    """`event` matches the log lines of a job's life. Its groups: when, job, and begins."""
    oldest: Dict[Tuple[str, str], processes.Process] = {}
    # An orphan goes to init, or to whoever adopted the MoM when that became a daemon.
    parents = {1}
    for process in (everyone or processes.table()).values():
        if process.name == "pbs_mom":
            parents.update((process.pid, process.parent))
        environment = processes.raw_environment(process.pid)
        job = processes.variable(environment, "PBS_JOBID")
        cookie = job and processes.variable(environment, "PBS_JOBCOOKIE")
        if job and cookie and job not in known_jobs and not processes.in_container(process.pid):
            first = oldest.get((job, cookie), process)
            oldest[job, cookie] = process if process.started < first.started else first
    oldest = {key: process for key, process in oldest.items() if process.parent in parents}
    lives = _lifetimes(mom_home, {job for job, _ in oldest}, event) if oldest else {}
    return [
        Mark(job, user_name(processes.owner(process.pid)), ["PBS_JOBCOOKIE=" + cookie])
        for (job, cookie), process in oldest.items()
        if any(
            began <= processes.start_time(process) <= ended for began, ended in lives.get(job, [])
        )
    ]


def _lifetimes(
    mom_home: str, jobs: Set[str], event: Pattern[bytes]
) -> Dict[str, List[List[float]]]:
    lives: Dict[str, List[List[float]]] = {}
    days = sorted(glob.glob(glob.escape(mom_home) + "/mom_logs/" + "[0-9]" * 8))
    for path in days[-_DAYS_OF_LOGS:]:
        with suppress(OSError), open(path, "rb") as log:
            for line in filter(None, map(event.match, log)):
                when, job = map(os.fsdecode, line.group("when", "job"))
                if job in jobs:
                    second = time.mktime(time.strptime(when, "%m/%d/%Y %H:%M:%S"))
                    _extend(lives.setdefault(job, []), bool(line.group("begins")), second)
    # A job's node file lasts as long as the job, even if the MoM died before it logged the start.
    with suppress(FileNotFoundError):
        for job in jobs.intersection(os.listdir(f"{mom_home}/aux")):
            with suppress(FileNotFoundError):
                made = os.path.getmtime(f"{mom_home}/aux/{job}")
                lives.setdefault(job, []).append([made - 2, time.time()])
    return lives


def _extend(spans: List[List[float]], begins: bool, second: float) -> None:
    """The log has whole seconds, and reports a start after the fact."""
    if begins:
        spans.append([second - 2, second + 1])
    elif spans:
        spans[-1][1] = second + 1
