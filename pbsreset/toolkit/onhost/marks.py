"""Decides which processes belong to which job. Nothing is killed on weaker evidence."""

import os
import time
from typing import Dict, Iterable, Iterator, List, NamedTuple, Optional, Sequence, Set, Tuple

from pbsreset.toolkit.onhost import orphans, private_tags, processes, procfs
from pbsreset.toolkit.onhost.processes import Process, user_name

# A session that has lost its leader still counts as the job's for this long after it was last
# seen to be. Later, its number may have been reused.
_RECENT_SECONDS = 60
# Start times are known to this much.
_TICK_SECONDS = 0.01


class Mark(NamedTuple):
    """The evidence for one job on one host."""

    job: str
    user: str
    """The job's owner. Empty if unknown, which puts it outside any one user's reset."""
    secrets: Sequence[str] = ()
    """NAME=value entries that only this job's processes have in their environment.

    One may be several entries joined by NUL, of which a process needs all. The rarest goes first.
    """
    sessions: Sequence[Tuple[int, float]] = ()
    """Session ids, each with a time at which it was the job's: later, the id may be reused."""
    processes: Sequence[Tuple[int, int]] = ()
    """Pids, each with its Process.started."""
    cgroups: Sequence[str] = ()
    """Cgroups that hold this job alone, as /proc/PID/cgroup names them. Those below count too."""
    lives: Sequence[Tuple[float, float]] = ()
    """When it ran. An orphan that its owner started then is reported, but not killed."""
    hidden: Sequence[str] = ()
    """Messages about unreadable processes that may be the job's. Any fails the reset."""
    doubted: Sequence[int] = ()
    """The pids that those messages are about."""


class Ties:
    """The processes shown to belong to the marked jobs, which grow with each scan."""

    def __init__(self, marks: Iterable[Mark]) -> None:
        self.marks = [Mark(*row) for row in marks]
        self.everyone: Dict[int, Process] = {}
        self.environments: Dict[int, bytes] = {}
        self._jobs = {tuple(key): mark.job for mark in self.marks for key in mark.processes}
        self._secrets: Dict[bytes, List[Tuple[Set[bytes], str]]] = {}
        for mark in self.marks:
            for first, *others in (os.fsencode(secret).split(b"\0") for secret in mark.secrets):
                self._secrets.setdefault(first, []).append((set(others), mark.job))
        self._cgroups = {path: mark.job for mark in self.marks for path in mark.cgroups}
        # Ignore a job's cgroup if init is in it, since it may then hold every process.
        for path in procfs.cgroups(1) if self._cgroups else ():
            self._cgroups.pop(path, None)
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
        job = job or self._by_cgroup(process)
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
        candidates = (
            one for found in filter(None, map(self._secrets.get, entries)) for one in found
        )
        return next((job for others, job in candidates if others.issubset(entries)), None)

    def _by_cgroup(self, process: Process) -> Optional[str]:
        paths = procfs.cgroups(process.pid) if self._cgroups else ()
        return next(filter(None, map(self._cgroups.get, paths)), None)

    def _by_parent(self, process: Process) -> Optional[str]:
        parent = self.everyone.get(process.parent)
        return self.job_of(parent) if parent and parent.started <= process.started else None


def _same_session(member: Process, when: float) -> bool:
    """Whether the member's session is the one that had this number at that time."""
    if processes.start_time(member) <= when:
        return True
    return 0 <= time.time() - when < _RECENT_SECONDS and processes.read(member.session) is None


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
    alive: Dict[str, List[str]]
    """For each job, a description of each of its live processes."""
    suspects: Dict[str, str]
    """A description of each process that has no tie to a job, with the job that it may be of."""
    own_job: Optional[str]
    """The job inside which the survey itself ran."""


def survey(
    marks: List[Mark],
    job_variable: str,
    user: Optional[str],
    own_programs: Sequence[str] = (),
    home: str = "",
    spared: Sequence[str] = (),
) -> Survey:
    """`own_programs` is how the names of the scheduler's daemons and commands begin.

    An orphan is put down to one of the `spared` jobs only if no other can have started it.
    """
    began = time.time()
    ties = Ties(row for row in marks if user in (None, row[1]))
    evidence: Dict[str, List[Mark]] = {}
    for mark in ties.marks:
        evidence.setdefault(mark.job, []).append(mark)
    members: Dict[str, List[Process]] = {job: [] for job in evidence}
    for process in list(ties.scan()):
        members[ties.job_of(process) or ""].append(process)
    sessions: Dict[str, List[Tuple[int, float]]] = {job: [] for job in evidence}
    for session, job in ties.sessions.items():
        sessions[job].append((session, began))
    pinned = {job: _merged(evidence[job], members[job], sessions[job]) for job in evidence}
    suspects = _with_job_variable(ties, job_variable, user, home)
    spared_first = sorted(pinned.values(), key=lambda mark: mark.job not in spared)
    for process, job in _orphans_started_during_jobs(
        ties, spared_first, job_variable, own_programs, home
    ):
        owner = pinned[job].user
        message = (
            f"{processes.describe(process)} is an orphan that {owner} started during job {job}"
        )
        if processes.is_unreadable(process.pid):
            message += f", and cannot be looked into; end it, or {procfs.PTRACE_REMEDY}"
            hidden, doubted = [*pinned[job].hidden, message], [*pinned[job].doubted, process.pid]
            pinned[job] = pinned[job]._replace(hidden=hidden, doubted=doubted)
        else:
            suspects[message] = job
    alive = {job: [processes.describe(one) for one in found] for job, found in members.items()}
    own_job = ties.job_of(ties.everyone[os.getpid()])
    return Survey(list(pinned.values()), alive, suspects, own_job)


def _merged(marks: List[Mark], found: List[Process], sessions: List[Tuple[int, float]]) -> Mark:
    """All marks of one job as one, with the processes and sessions that it has now."""
    times = [moment for mark in marks for life in mark.lives for moment in life]
    # Count it as running until now if it has processes, or had some when it was last surveyed.
    starts = [started for mark in marks for _, started in mark.processes]
    starts += [process.started for process in found]
    lives = {(began, ended) for mark in marks for began, ended in mark.lives}
    if starts:
        first = processes.moment(min(starts)) - _TICK_SECONDS / 2
        lives = {(min([first, *times]), time.time())}
    return Mark(
        marks[0].job,
        next((mark.user for mark in reversed(marks) if mark.user), ""),
        sorted({secret for mark in marks for secret in mark.secrets}),
        sessions,
        [(process.pid, process.started) for process in found],
        sorted({path for mark in marks for path in mark.cgroups}),
        sorted(lives),
        [message for mark in marks if not found for message in mark.hidden],
        [pid for mark in marks if not found for pid in mark.doubted],
    )


def _with_job_variable(
    ties: Ties, job_variable: str, user: Optional[str], home: str
) -> Dict[str, str]:
    ours, found = own_lineage(), {}
    for pid, process in ties.everyone.items():
        value = processes.variable(ties.environments[pid], job_variable)
        if value is None or pid in ours or ties.job_of(process) or processes.in_container(pid):
            continue
        if not private_tags.is_of_our_scheduler(home, ties.environments[pid]):
            continue
        if user in (None, user_name(processes.owner(pid))) and processes.is_alive(process):
            found[f"{processes.describe(process)} with {job_variable}={value[:80]!a}"] = value
    return found


def _orphans_started_during_jobs(
    ties: Ties, marks: Iterable[Mark], job_variable: str, own_programs: Sequence[str], home: str
) -> Iterator[Tuple[Process, str]]:
    """Each unexplained orphan, with a job that its user was running when the orphan started."""
    lives = [(mark.user, mark.job, life) for mark in marks for life in mark.lives]
    ours = own_lineage()
    for process in orphans.among(ties.everyone, own_programs) if lives else ():
        environment = ties.environments[process.pid]
        if process.pid in ours or ties.job_of(process):
            continue
        has_variable = processes.variable(environment, job_variable) is not None
        if has_variable or private_tags.is_of_another(home, process.pid, environment):
            continue
        user, born = orphans.starter(process), processes.start_time(process)
        jobs = [job for owner, job, life in lives if owner == user and life[0] <= born <= life[1]]
        if jobs and processes.is_alive(process):
            yield process, jobs[-1]
