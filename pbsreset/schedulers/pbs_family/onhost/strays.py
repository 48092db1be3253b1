"""Ties processes to jobs whose files have gone, or cannot be read.

Anyone can export PBS_JOBID. So a process counts only if it also has a cookie, and the oldest
process with that cookie is an orphan that was started while this MoM had the job. An orphan that
writes to a job's spooled output counts too.
"""

import os
import re
import time
from contextlib import suppress
from typing import Dict, List, Optional, Pattern, Tuple

from pbsreset.schedulers.pbs_family.onhost import lives
from pbsreset.schedulers.pbs_family.onhost.lives import Life
from pbsreset.toolkit.onhost import files, orphans, private_tags, processes, procfs
from pbsreset.toolkit.onhost.census import lock_holder
from pbsreset.toolkit.onhost.marks import Mark
from pbsreset.toolkit.onhost.processes import Process, user_name

OWN_PROGRAMS = ("pbs_", "qsub", "trqauthd", "postgres", "postmaster")
# A start is logged after the fact, by up to this much.
_EARLY_SECONDS = 2
# The MoM writes its lock file within this long of its start, unless the clock was set since.
_STARTING_SECONDS = 10
_SPOOLED = re.compile(r"(\d[^/]*)\.(OU|ER)")


def added_to(
    recorded: List[Mark],
    mom_home: str,
    event: Pattern[bytes],
    everyone: Dict[int, Process],
    server_home: Optional[str] = None,
) -> List[Mark]:
    """`event` matches the lines of a job's life in the MoM's log."""
    mom = _Mom(os.path.realpath(mom_home), everyone)
    loose = orphans.among(everyone, OWN_PROGRAMS)
    claimants = mom.oldest_by_cookie(recorded, loose)
    nameless = [one for one in loose if _variable(one, "PBS_JOBID") is None]
    # Read the logs only for processes that need them, and as a rule there are none.
    moments = [moment for one in [*nameless, *claimants.values()] for moment in mom.starts(one)]
    known = mom.lives(event, server_home or mom_home, moments) if moments else []
    by_job: Dict[str, List[Life]] = {}
    for life in known:
        by_job.setdefault(life.job, []).append(life)
    found = [mom.with_own_children(mark) for mark in recorded]
    for (job, cookie), process in claimants.items():
        found += mom.judge(process, job, cookie, by_job.get(job, []))
    for process in nameless:
        found += mom.by_output(process) or mom.by_time(process, known)
    return found


def _variable(process: Process, name: str) -> Optional[str]:
    return processes.variable(processes.raw_environment(process.pid), name)


class _Mom:
    def __init__(self, home: str, everyone: Dict[int, Process]) -> None:
        self._home, self._everyone = home, everyone
        lock = f"{home}/mom_priv/mom.lock"
        self._process = everyone.get(lock_holder(lock) or 0)
        self._cgroups = procfs.cgroups(self._process.pid) if self._process else set()
        self._clock_steps = [0.0]
        with suppress(OSError):
            step = self._process and os.path.getmtime(lock) - processes.start_time(self._process)
            self._clock_steps += [step] if step and not -1 < step < _STARTING_SECONDS else []

    def starts(self, process: Process) -> List[float]:
        """The process's start time by the present clock, and by the old one if it has been set.

        The old clock is that at the MoM's start.
        """
        return [processes.start_time(process) + step for step in self._clock_steps]

    def with_own_children(self, mark: Mark) -> Mark:
        """Add the job's session leaders that are still the MoM's children, and their cgroups.

        Their parent proves whose they are, so no start time has to be compared.
        """
        leaders = filter(None, (self._everyone.get(session) for session, _ in mark.sessions))
        children = [one for one in leaders if self._process and one.parent == self._process.pid]
        groups = [
            path
            for child in children
            for path in procfs.cgroups(child.pid) - self._cgroups
            if _names_job(os.path.basename(path), mark.job)
        ]
        return mark._replace(processes=[(one.pid, one.started) for one in children], cgroups=groups)

    def oldest_by_cookie(
        self, recorded: List[Mark], loose: List[Process]
    ) -> Dict[Tuple[str, str], Process]:
        """The oldest process with each job id and cookie that no job file records.

        It counts only if it is an orphan or the MoM's child.
        """
        known_jobs = {mark.job for mark in recorded if mark.secrets}
        oldest: Dict[Tuple[str, str], Process] = {}
        # An orphan is adopted by init, or by the subreaper that adopted the MoM.
        parents = {1, *(one.parent for one in loose)}
        for process in self._everyone.values():
            if process.name == "pbs_mom":
                parents.update((process.pid, process.parent))
            environment = processes.raw_environment(process.pid)
            job = processes.variable(environment, "PBS_JOBID")
            cookie = job and processes.variable(environment, "PBS_JOBCOOKIE")
            if job and cookie and job not in known_jobs and not processes.in_container(process.pid):
                first = oldest.get((job, cookie), process)
                oldest[job, cookie] = process if process.started < first.started else first
        return {key: process for key, process in oldest.items() if process.parent in parents}

    def lives(self, event: Pattern[bytes], server_home: str, moments: List[float]) -> List[Life]:
        found = lives.in_accounting(server_home, moments)
        owners = {life.job: life.user for life in found}
        found += lives.in_mom_log(self._home, event, moments)
        # Also count a job's node file: it is there even if the MoM died before it logged the start.
        for job in files.names(f"{self._home}/aux"):
            with suppress(FileNotFoundError):
                made = os.path.getmtime(f"{self._home}/aux/{job}")
                found.append(Life(job, "", made, time.time()))
        return [life._replace(user=life.user or owners.get(life.job, "")) for life in found]

    def judge(self, process: Process, job: str, cookie: str, known: List[Life]) -> List[Mark]:
        """Whether a process is the job's that it says it is."""
        user = user_name(processes.owner(process.pid))
        node_file = _variable(process, "PBS_NODEFILE")
        # Two installations on one host can use the same job ids, but each has its own node files.
        if node_file and os.path.realpath(os.path.dirname(node_file)) != f"{self._home}/aux":
            return []
        spans = [(life.began - _EARLY_SECONDS, life.ended) for life in known]
        in_time = any(began <= at <= ended for began, ended in spans for at in self.starts(process))
        # A private scheduler's logs are closed to most users, but its tag shows the descent.
        is_tagged = private_tags.is_tagged_for(self._home, process.pid)
        is_tagged = is_tagged or (bool(node_file) and self._shares_tests_tag(process))
        if in_time or is_tagged or self.by_output(process):
            return [Mark(job, user, [f"PBS_JOBCOOKIE={cookie}\0PBS_JOBID={job}"])]
        if known or not node_file:
            return []
        message = (
            f"{processes.describe(process)} has the variables of job {job[:80]!a}, but no log "
            "says when that job ran; end it if it is the job's"
        )
        return [Mark(job, user, hidden=[message], doubted=[process.pid])]

    def _shares_tests_tag(self, process: Process) -> bool:
        """A MoM that a test has started by hand passes the tests' tag on to its jobs.

        Any process of the tests has that tag, and may have a made-up job id and cookie. So it
        counts only beside the name of one of our node files, and only if the logs cannot decide.
        """
        tag = private_tags.client_tag_of(self._home)
        if not (tag and self._process) or os.access(f"{self._home}/mom_logs", os.R_OK):
            return False
        return procfs.lock_limit(process.pid) == procfs.lock_limit(self._process.pid) == tag

    def by_output(self, process: Process) -> List[Mark]:
        for stream in ("fd/1", "fd/2"):
            folder, name = os.path.split(processes.link(process.pid, stream) or "")
            spooled = folder == f"{self._home}/spool" and _SPOOLED.fullmatch(name)
            if spooled:
                user, pin = orphans.starter(process), (process.pid, process.started)
                return [Mark(spooled[1], user, processes=[pin])]
        return []

    def by_time(self, process: Process, known: List[Life]) -> List[Mark]:
        """A mark for a job of this user that was running when the process started.

        It lets the survey report the process as a suspect, and is no evidence for killing it.
        """
        user, now = orphans.starter(process), processes.start_time(process)
        # If a job's owner is unknown, consider any user but root, whose services start processes
        # all the time.
        users = {user} if user == "root" else {user, ""}
        starts = self.starts(process)
        for life in known:
            if life.user in users and any(life.began <= at <= life.ended for at in starts):
                return [Mark(life.job, user, lives=[(now - 1, now + 1)])]
        return []


def _names_job(cgroup: str, job: str) -> bool:
    """PBS's hook and Torque name a job's cgroup by its id or its number, or pbspro-ID.slice."""
    name = re.sub(r"^pbs\w*-|\.slice$", "", cgroup).replace("\\x2d", "-")
    return name in (job, job.partition(".")[0])
