"""Decides which processes belong to which job. Nothing is killed on weaker evidence."""

import os
import time
from typing import Dict, Iterable, List, NamedTuple, Optional, Sequence, Set, Tuple

from pbsreset.toolkit.onhost import kinship, processes
from pbsreset.toolkit.onhost.processes import Process
from pbsreset.toolkit.onhost.users import user_name

# A session that has lost its leader still counts as the job's for this long after it was last
# seen to be. Later, its number may have been reused.
_RECENT_SECONDS = 60


class Mark(NamedTuple):
    """The evidence for one job on one host."""

    job: str
    user: str
    """The job's owner. Empty if unknown, which puts it outside any one user's reset."""
    secrets: Sequence[str] = ()
    """NAME=value entries that only this job's processes have in their environment."""
    sessions: Sequence[Tuple[int, float]] = ()
    """Session ids, each with a time at which it was the job's: later, the id may be reused."""
    processes: Sequence[Tuple[int, int]] = ()
    """Pids, each with its Process.started."""


class Ties:
    """The processes shown to belong to the marked jobs, which grow with each scan."""

    def __init__(self, marks: Iterable[Mark]) -> None:
        self.marks = [Mark(*row) for row in marks]
        self.everyone: Dict[int, Process] = {}
        self.environments: Dict[int, bytes] = {}
        self._jobs = {tuple(key): mark.job for mark in self.marks for key in mark.processes}
        self._secrets = {os.fsencode(one): mark.job for mark in self.marks for one in mark.secrets}
        self._claimed: Dict[int, List[Tuple[str, float]]] = {}
        self.sessions: Dict[int, str] = {}
        for mark in self.marks:
            for session, when in mark.sessions:
                self._claimed.setdefault(session, []).append((mark.job, when))

    def job_of(self, process: Process) -> Optional[str]:
        return self._jobs.get((process.pid, process.started))

    def scan(self) -> Iterable[Process]:
        """Yield each tied process as soon as it is recognised."""
        self.everyone, self.sessions, undecided = {}, {}, []
        for process in processes.scan():
            self.everyone[process.pid] = process
            self.environments[process.pid] = processes.raw_environment(process.pid)
            if self._tie(process):
                yield process
            else:
                undecided.append(process)
        # Go over the rest again: pids wrap, so a child can come before the parent that ties it.
        while undecided:
            sessions_known = len(self.sessions)
            tied = [process for process in undecided if self._tie(process)]
            yield from tied
            if not tied and len(self.sessions) == sessions_known:
                return
            undecided = [process for process in undecided if not self.job_of(process)]

    def _tie(self, process: Process) -> bool:
        job = self.job_of(process) or self._by_secret(process) or self._by_parent(process)
        for claimant, when in self._claimed.get(process.session, []):
            if process.session > 1 and (job == claimant or _same_session(process, when)):
                self.sessions[process.session] = claimant
        job = job or self.sessions.get(process.session)
        if job is None:
            return False
        self._jobs[process.pid, process.started] = job
        if process.pid == process.session:
            self.sessions[process.session] = job
        return True

    def _by_secret(self, process: Process) -> Optional[str]:
        entries = self.environments[process.pid].split(b"\0") if self._secrets else []
        return next(filter(None, map(self._secrets.get, entries)), None)

    def _by_parent(self, process: Process) -> Optional[str]:
        parent = self.everyone.get(process.parent)
        return self.job_of(parent) if parent and parent.started <= process.started else None


def _same_session(member: Process, when: float) -> bool:
    """Whether the member's session is the one that had this number at that time."""
    if processes.start_time(member) <= when:
        return True
    return time.time() - when < _RECENT_SECONDS and processes.read(member.session) is None


def own_lineage() -> Set[int]:
    """This process and its ancestors, which are never killed."""
    lineage = {1}
    process = processes.read(os.getpid())
    while process and process.pid not in lineage:
        lineage.add(process.pid)
        process = processes.read(process.parent)
    return lineage


class Survey(NamedTuple):
    marks: List[Mark]
    """One for each job, brought up to date."""
    alive: List[str]
    suspects: List[str]
    """Processes that have the job variable in their environment, but no tie to any job."""
    own_job: Optional[str]
    """The job inside which the survey itself ran."""


def survey(marks: List[Mark], job_variable: str, user: Optional[str]) -> Survey:
    began = time.time()
    ties = Ties(row for row in marks if user in (None, row[1]))
    members: Dict[str, List[Process]] = {mark.job: [] for mark in ties.marks}
    for process in list(ties.scan()):
        members[ties.job_of(process) or ""].append(process)
    secrets: Dict[str, Set[str]] = {job: set() for job in members}
    for mark in ties.marks:
        secrets[mark.job].update(mark.secrets)
    sessions: Dict[str, List[Tuple[int, float]]] = {job: [] for job in members}
    for session, job in ties.sessions.items():
        sessions[job].append((session, began))
    owners = {mark.job: mark.user for mark in ties.marks if mark.user}
    pinned = [
        Mark(
            job,
            owners.get(job, ""),
            sorted(secrets[job]),
            sessions[job],
            [(process.pid, process.started) for process in found],
        )
        for job, found in members.items()
    ]
    alive = [f"{processes.describe(p)} of job {job}" for job in members for p in members[job]]
    own_job = ties.job_of(ties.everyone[os.getpid()])
    return Survey(pinned, alive, _suspects(ties, job_variable, user), own_job)


def _suspects(ties: Ties, job_variable: str, user: Optional[str]) -> List[str]:
    ours, found = own_lineage(), []
    for pid, process in ties.everyone.items():
        value = processes.variable(ties.environments[pid], job_variable)
        if value is None or pid in ours or ties.job_of(process) or processes.in_container(pid):
            continue
        if not kinship.is_of_our_scheduler(ties.environments[pid]):
            continue
        if user in (None, user_name(processes.owner(pid))) and processes.is_alive(process):
            found.append(f"{processes.describe(process)} with {job_variable}={value[:80]!a}")
    return found
