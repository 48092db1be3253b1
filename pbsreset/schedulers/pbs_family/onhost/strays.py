"""Ties processes to jobs whose files have gone, or cannot be read, by means of the MoM's log.

Anyone can export PBS_JOBID. So a process counts only if it also has a cookie, and the oldest
process with that cookie is an orphan that was started while this MoM had the job.
"""

import os
import time
from contextlib import suppress
from typing import Dict, List, Pattern, Set, Tuple

from pbsreset.toolkit.onhost import files, processes
from pbsreset.toolkit.onhost.marks import Mark
from pbsreset.toolkit.onhost.users import user_name

_DAYS_OF_LOGS = 3
# Widen each life by this much: the log has whole seconds, and reports a start after the fact.
_EARLY_SECONDS, _LATE_SECONDS = 2, 1


def added_to(
    recorded: List[Mark],
    mom_home: str,
    event: Pattern[bytes],
    everyone: Dict[int, processes.Process],
) -> List[Mark]:
    """`event` matches the log lines of a job's life. Its groups: when, job, and begins."""
    known_jobs = {mark.job for mark in recorded if mark.secrets}
    oldest: Dict[Tuple[str, str], processes.Process] = {}
    # An orphan goes to init, or to whoever adopted the MoM when that became a daemon.
    parents = {1}
    for process in everyone.values():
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
    return recorded + [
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
    days = sorted(files.matching(mom_home, ["mom_logs/" + "[0-9]" * 8]))
    for path in days[-_DAYS_OF_LOGS:]:
        with suppress(OSError), open(path, "rb") as log:
            for line in filter(None, map(event.match, log)):
                when, job = map(os.fsdecode, line.group("when", "job"))
                if job in jobs:
                    second = time.mktime(time.strptime(when, "%m/%d/%Y %H:%M:%S"))
                    _extend(lives.setdefault(job, []), bool(line.group("begins")), second)
    # Also count a job's node file: it is there even if the MoM died before it logged the start.
    for job in jobs.intersection(files.names(f"{mom_home}/aux")):
        with suppress(FileNotFoundError):
            made = os.path.getmtime(f"{mom_home}/aux/{job}")
            lives.setdefault(job, []).append([made - _EARLY_SECONDS, time.time()])
    return lives


def _extend(spans: List[List[float]], begins: bool, second: float) -> None:
    if begins:
        spans.append([second - _EARLY_SECONDS, second + _LATE_SECONDS])
    elif spans:
        spans[-1][1] = second + _LATE_SECONDS
