"""Ties processes to jobs whose files have gone, or cannot be read, by means of the MoM's log.

Anyone can export PBS_JOBID. A process counts only if it also has a cookie, and it or another with
that cookie was started while this MoM had the job.
"""

import glob
import os
import re
import time
from contextlib import suppress
from typing import Dict, List, Set, Tuple

from pbsreset.onhost import processes
from pbsreset.onhost.marks import Mark, user_name
from pbsreset.schedulers.openpbs.onhost.conf import Conf

_DAYS_OF_LOGS = 3
_EVENT = re.compile(
    rb"(\d\d/\d\d/\d{4} \d\d:\d\d:\d\d)[.\d]*;\w+;[^;]+;Job;([^;]+);"
    rb"(Started, pid|JOIN_JOB|Terminated|kill_job|Obit sent|KILL_JOB)"
)
_BEGINNINGS = ("Started, pid", "JOIN_JOB")


def marks(settings: Conf, known_jobs: Set[str]) -> List[Mark]:
    oldest: Dict[Tuple[str, str], processes.Process] = {}
    for process in processes.scan():
        environment = processes.raw_environment(process.pid)
        job = processes.variable(environment, "PBS_JOBID")
        cookie = job and processes.variable(environment, "PBS_JOBCOOKIE")
        if job and cookie and job not in known_jobs and not processes.in_container(process.pid):
            first = oldest.get((job, cookie), process)
            oldest[job, cookie] = process if process.started < first.started else first
    lives = _lifetimes(settings, {job for job, _ in oldest}) if oldest else {}
    return [
        Mark(job, user_name(processes.owner(process.pid)), ["PBS_JOBCOOKIE=" + cookie])
        for (job, cookie), process in oldest.items()
        if any(
            began <= processes.start_time(process) <= ended for began, ended in lives.get(job, [])
        )
    ]


def _lifetimes(settings: Conf, jobs: Set[str]) -> Dict[str, List[List[float]]]:
    lives: Dict[str, List[List[float]]] = {}
    days = sorted(glob.glob(glob.escape(settings.mom_home) + "/mom_logs/" + "[0-9]" * 8))
    for path in days[-_DAYS_OF_LOGS:]:
        with suppress(OSError), open(path, "rb") as log:
            for event in filter(None, map(_EVENT.match, log)):
                when, job, what = map(os.fsdecode, event.groups())
                if job in jobs:
                    second = time.mktime(time.strptime(when, "%m/%d/%Y %H:%M:%S"))
                    _extend(lives.setdefault(job, []), what in _BEGINNINGS, second)
    for job, spans in lives.items():
        if spans and os.path.exists(f"{settings.mom_home}/aux/{job}"):
            spans[-1][1] = time.time()
    return lives


def _extend(spans: List[List[float]], begins: bool, second: float) -> None:
    """The log has whole seconds, and reports a start after the fact."""
    if begins:
        spans.append([second - 2, second + 1])
    elif spans:
        spans[-1][1] = second + 1
