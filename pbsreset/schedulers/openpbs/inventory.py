"""Lists and counts the jobs and reservations that are in scope."""

from __future__ import annotations

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pbsreset.plugin import Job, JobOutput, Mark, SiteFacts, Workload
from pbsreset.schedulers.openpbs.cluster import PbsCluster
from pbsreset.schedulers.openpbs.onhost import jobs, scripts
from pbsreset.schedulers.pbs_family.server import OUTPUT_ATTRIBUTES, STATE_WORDS, job_outputs
from pbsreset.toolkit.machine import is_this_host
from pbsreset.toolkit.onhost import processes
from pbsreset.toolkit.worker import Rejected

# Above this many jobs, use the server's counters. Fewer are listed, so a count of zero always comes
# from a listing.
_MOST_LISTED = 200
_FINISHED, _ON_A_HOST, _WAITING = "FMX", "RESU", "QHW"
_HELD_BY_DEPENDENCY, _STARTING, _RUNNING = "22", "41", "42"

LOG_NOISE = (
    r";Type \d+ request received|;Scheduler sent command|;(Starting|Leaving) Scheduling Cycle"
    r"|;set_all_state;|request received$|;successfully sent hook file"
)
_ATTRIBUTES = ["Job_Owner", "euser", "job_state", "Job_Name", "comment", "Exit_status"]
_ATTRIBUTES += ["Variable_List"]
# A running job that has been deleted keeps its state until it exits. Only its comment tells.
_DELETED = " and terminated by "


@dataclass(frozen=True)
class Group:
    """Jobs that have their owner and state in common. An array is one job."""

    ids: list[str]
    owner: str
    state: str
    substate: str
    subjobs_running: int
    is_array: bool
    subjobs_waiting: int = 0

    @property
    def finished(self) -> bool:
        return self.state in _FINISHED

    @property
    def on_a_host(self) -> bool:
        return self.state in _ON_A_HOST or self.subjobs_running > 0

    @property
    def plainly_running(self) -> bool:
        return self.state == "R" and self.substate in (_STARTING, _RUNNING)

    @property
    def known_to_run(self) -> bool:
        """Whether its MoM has reported its start."""
        return self.state == "R" and self.substate == _RUNNING

    @property
    def awaits_another(self) -> bool:
        return self.substate == _HELD_BY_DEPENDENCY and not self.on_a_host

    @property
    def plainly_waiting(self) -> bool:
        """Whether it can be deleted in a list. An array cannot: the server may drop it first."""
        return self.state in _WAITING and not self.is_array


def _counts(text: str) -> dict[str, int]:
    return {state: int(number) for state, number in re.findall(r"(\w+):(\d+)", text)}


def _active(counts: dict[str, int]) -> int:
    return counts.get("Running", 0) + counts.get("Exiting", 0)


def _queued(subjobs: str) -> int:
    return _counts(subjobs).get("Queued", 0)


def _user(address: str) -> str:
    return address.rpartition("@")[0] or address


class Inventory:
    def __init__(self, cluster: PbsCluster, site: SiteFacts) -> None:
        self._cluster, self._site = cluster, site
        self._context, self._server = cluster.context, cluster.server
        self._user, self._only = self._context.request.user, self._context.request.only
        self._spares = self._context.request.spares
        self._numbers: set[str] | None = set() if self._only == "reservations" else None
        """The numbers of the jobs seen in reservations, when no other job is in scope."""
        self._started: set[str] = set()
        """The jobs and subjobs that had a session when `marks` was last called."""

    def groups(self) -> list[Group]:
        extend, queues = self._server.with_history(), [""]
        if self._numbers is not None:
            queues = [name.partition(".")[0] for name in self.reservations()]
        listed = [self._server.request("list jobs", "jobs", queue, extend) for queue in queues]
        groups = [
            Group(
                doomed,
                _user(owner),
                state,
                substate,
                _active(_counts(subjobs)),
                bool(subjobs),
                _queued(subjobs),
            )
            for listing in listed
            for (owner, runs_as, state, substate, subjobs), ids in listing.items()
            if self._user in (None, runs_as or _user(owner))
            and (doomed := [job for job in ids if not self._spares(job)])
        ]
        if self._numbers is not None:
            self._numbers.update(jobs.number(job) for group in groups for job in group.ids)
        return groups

    def waiting(self) -> int:
        """Of all users, by the server's counters."""
        counts = _counts(self._server.attribute("state_count") or "")
        return sum(counts.get(state, 0) for state in ("Queued", "Held", "Waiting"))

    def reservations(self) -> dict[str, str]:
        """The owner of each. Deleting one deletes its jobs, so it may be out of a user's scope."""
        found: dict[str, str] = {}
        if self._only == "jobs":
            return found
        listed = self._server.status("reservation", "", ["Reserve_Owner", "queue"])
        for name, about in listed.items():
            owner = _user(about.get("Reserve_Owner", ""))
            if self._user not in (None, owner) or self._spares(name):
                continue
            if whose := self._jobs_that_stay_in(about.get("queue", "")):
                self._context.warn(f"reservation {name} stays, since it holds {whose} jobs")
            else:
                found[name] = owner
        return found

    def _jobs_that_stay_in(self, queue: str) -> str | None:
        """Which of its jobs are out of scope, in words."""
        if not (queue and (self._user or self._context.request.names_jobs)):
            return None
        inside = self._server.status("job", queue, ["Job_Owner"])
        owners = {_user(job.get("Job_Owner", "")) for job in inside.values()}
        if self._user and owners - {self._user}:
            return "other users'"
        return "spared" if any(map(self._spares, inside)) else None

    def workload(self) -> Workload:
        about = self._server.attributes("total_jobs", "state_count", "query_other_jobs")
        if not (self._site.privileged or self._user or about.get("query_other_jobs") == "True"):
            self._context.warn("the server may hide other users' jobs from you (query_other_jobs)")
        total = int(about.get("total_jobs", 0))
        if total > _MOST_LISTED and not self._context.request.spares_jobs:
            counts = _counts(about["state_count"])
            live, running = sum(counts.values()), _active(counts)
            history = max(0, total - live)
            subjobs = sum(map(_queued, self._server.request("list arrays", "arrays")))
        else:
            live = running = history = subjobs = 0
            for group in self.groups():
                if group.finished:
                    history += len(group.ids)
                else:
                    live += len(group.ids) * (1 + group.subjobs_running)
                    running += len(group.ids) * (group.subjobs_running or group.on_a_host)
                    subjobs += len(group.ids) * group.subjobs_waiting
        # Ask the MoMs only once the server has no job left, since asking other hosts is slow.
        held = {} if live else self._on_hosts()
        return Workload(
            jobs=live,
            running=running,
            history=history,
            waiting_subjobs=subjobs,
            reservations=len(self.reservations()),
            on_hosts=sum(
                self._covers(job) and not self._spares(job)
                for found in held.values()
                for job in found
            ),
        )

    def _on_hosts(self) -> dict[str, list[str]]:
        if self._context.request.spares_jobs:
            return self._context.hosts.everywhere(jobs.held, self._user)
        return self._context.hosts.everywhere(jobs.held_or_half_received)

    def marks(self) -> dict[str, list[Mark]]:
        found = self._cluster.everywhere(scripts.marks, not self._context.request.spares_jobs)
        if self._user and not self._site.privileged:
            found[self._context.hosts.here] += self._own_sessions()
        self._started = {one.job for marks in found.values() for one in marks if one.sessions}
        return {host: [one for one in found[host] if self._covers(one.job)] for host in found}

    def not_started(self, groups: list[Group]) -> list[str]:
        """The starting jobs for which `marks` found no session, and arrays with such subjobs."""
        started = Counter(map(jobs.number, self._started))
        return [
            job
            for group in groups
            for job in group.ids
            if started[jobs.number(job)] < (group.subjobs_running or group.substate == _STARTING)
        ]

    def missing_on_hosts(self, groups: list[Group]) -> set[str]:
        """The jobs and subjobs that the server takes to be starting, though no MoM has them."""
        starting = {job for group in groups if group.substate == _STARTING for job in group.ids}
        arrays = {
            job: one.subjobs_running for one in groups if one.subjobs_running for job in one.ids
        }
        # Without root, report none, since only root can see every job that a MoM has.
        if not ((starting or arrays) and self._site.privileged):
            return set()
        hosts = self._context.hosts
        held = {job for found in hosts.everywhere(jobs.held, None).values() for job in found}
        if hosts.uninspected:
            return set()
        # List an array's subjobs, which is slow, only if the MoMs have too few of them.
        present = Counter(map(jobs.number, held))
        for array in (job for job in arrays if present[jobs.number(job)] < arrays[job]):
            with suppress(Rejected):
                listed = self._server.status("job", array, ["substate"], "t")
                starting |= {job for job in listed if listed[job].get("substate") == _STARTING}
        return starting - held

    def without_processes(self) -> list[str]:
        """The jobs that a MoM takes to be running, though their sessions have no process left."""
        marks = self.marks()
        live = self._context.hosts.everywhere(processes.sessions)
        return [
            mark.job
            for host, sessions in live.items()
            for mark in marks.get(host, [])
            if self._user in (None, mark.user)
            and not self._spares(mark.job)
            and mark.sessions
            and not any(session in sessions for session, _ in mark.sessions)
        ]

    def _covers(self, job: str) -> bool:
        return self._numbers is None or jobs.number(job) in self._numbers

    def _own_sessions(self) -> list[Mark]:
        """For an ordinary user, who cannot read the MoM's files: the first session of each job."""
        wanted = ["Job_Owner", "job_state", "session_id", "stime", "exec_host"]
        return [
            Mark(name, self._user, sessions=[(int(job["session_id"]), int(job["stime"]) + 1)])
            for name, job in self._server.status("job", "", wanted, "t").items()
            if set(wanted) <= set(job)
            and self._user == _user(job["Job_Owner"])
            and job["job_state"] in _ON_A_HOST
            and is_this_host(job["exec_host"].partition("/")[0])
        ]


def _covers(cluster: PbsCluster, name: str, owner: str) -> bool:
    request = cluster.context.request
    return request.user in (None, owner.partition("@")[0]) and not request.spares(name)


def list_outputs(cluster: PbsCluster, mom_home: Path) -> list[JobOutput]:
    jobs = cluster.server.status("job", "", OUTPUT_ATTRIBUTES, cluster.server.with_history())
    in_scope = {name: job for name, job in jobs.items() if _covers(cluster, name, job["Job_Owner"])}
    return job_outputs(in_scope, str(mom_home))


def list_jobs(cluster: PbsCluster) -> list[Job]:
    server = cluster.server
    jobs = [
        Job(
            name,
            STATE_WORDS.get(job["job_state"], job["job_state"]),
            job.get("Job_Name", ""),
            job.get("comment", ""),
            job.get("Exit_status", ""),
            ending=job["job_state"] == "E" or _DELETED in job.get("comment", ""),
            finished=job["job_state"] in "FMX",
            tagged_with=job.get("Variable_List", ""),
        )
        for name, job in server.status("job", "", _ATTRIBUTES, server.with_history()).items()
        if _covers(cluster, name, job.get("euser") or job.get("Job_Owner", ""))
    ]
    reservations = server.status(
        "reservation", "", ["Reserve_Owner", "Reserve_Name", "Variable_List"]
    )
    return jobs + [
        Job(
            name,
            "",
            about.get("Reserve_Name", ""),
            is_reservation=True,
            tagged_with=about.get("Variable_List", ""),
        )
        for name, about in reservations.items()
        if _covers(cluster, name, about.get("Reserve_Owner", ""))
    ]
