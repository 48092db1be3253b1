"""Torque's jobs: lists and removes those in scope, and runs the canary."""

from __future__ import annotations

import os
import re
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

from pbsreset.plugin import Job, JobOutput, Mark, ResetFailed, SchedulerError, Settings, Workload
from pbsreset.schedulers.pbs_family.onhost import half_received
from pbsreset.schedulers.pbs_family.server import OUTPUT_ATTRIBUTES, STATE_WORDS, job_outputs
from pbsreset.schedulers.torque.daemons import TorqueCluster
from pbsreset.schedulers.torque.onhost import jobs
from pbsreset.toolkit.canary import CanaryJob
from pbsreset.toolkit.onhost import daemon_control, logs
from pbsreset.toolkit.onhost.processes import user_name
from pbsreset.toolkit.scheduler import ConfigurableScheduler

PURGE = "delpurge=1"
"""With this option the server forgets a job, and tells no MoM."""
_FINISHED, _ON_A_HOST = "C", ("R", "E", "S")
# Wait this long before deleting a job again, since each deletion by another user sends mail.
_REPEAT_SECONDS = 5.0
# Use a new connection after this many, since each of a MoM's replies repeats all earlier ones.
_CLEARED_AT_ONCE = 50
_CLEAR_SECONDS = 10.0
_MAY_NOT_PURGE = (
    "Torque keeps deleted jobs listed, and you may not purge them; run pbsreset as root, "
    'or have a manager run: qmgr -c "set server owner_purge = True"'
)

States = dict[str, str]

# With -m p, not even an abort sends mail.
_OPTIONS = ["-m", "p", "-o", "/dev/null", "-e", "/dev/null"]
_ACCOUNTING_LINES = 100


def array_of(job: str) -> str:
    """The array that a subjob belongs to. Any other job stands for itself."""
    return re.sub(r"\[\d+\]", "[]", job, count=1)


def newest_first(states: States) -> list[str]:
    """Jobs and whole arrays. A job that depends on another is newer, and so is not set off."""
    jobs_and_arrays = set(map(array_of, states))
    return sorted(jobs_and_arrays, key=lambda job: -int(re.sub(r"\D.*", "", job) or 0))


class TorqueJobs(ConfigurableScheduler):
    """The half of the plugin that deals with jobs. Its subclass in scheduler.py adds the rest."""

    cluster: TorqueCluster

    def __init__(self, cluster: TorqueCluster) -> None:
        super().__init__(cluster.site, cluster)
        self._server, self._home = cluster.server, cluster.programs.home
        # There are no reservations, so --only reservations has nothing to do.
        self._only_reservations = self.context.request.only == "reservations"
        self._request = self.context.request
        self._user = self._request.user
        self.created_at: dict[str, float] = {}
        """Of each job and array in scope that has been listed."""
        self._deleted_at: dict[str, float] = {}
        self._marks: dict[str, list[Mark]] = {}

    def pause(self) -> None:
        if self._only_reservations:
            return
        if self._server.attribute("scheduling") == "True":
            self.context.remember({"server": {"scheduling": "True"}})
            self._server.assign("server", {"scheduling": "False"})

    def resume(self, earlier: Settings) -> None:
        self._server.assign("server", dict(sorted(earlier["server"].items())))

    def look(self) -> Workload:
        if self._only_reservations:
            return Workload()
        states = list(self._states().values())
        hosts = self.context.hosts
        held = [*hosts.everywhere(jobs.held, self._home, self._user).values()]
        if not (states or self._request.spares_jobs):
            held += hosts.everywhere(half_received.jobs, self._home).values()
        return Workload(
            jobs=len(states) - states.count(_FINISHED),
            running=sum(state in _ON_A_HOST for state in states),
            history=states.count(_FINISHED),
            on_hosts=sum(not self._request.spares(job) for found in held for job in found),
            obstacle=_MAY_NOT_PURGE if states and self._would_stay_listed() else None,
        )

    def list_jobs(self) -> list[Job]:
        wanted = ["Job_Owner", "job_state", "Job_Name", "comment", "exit_status", "Variable_List"]
        return [
            Job(
                name,
                STATE_WORDS.get(job["job_state"], job["job_state"]),
                job.get("Job_Name", ""),
                job.get("comment", ""),
                job.get("exit_status", ""),
                ending=job["job_state"] == "E",
                finished=job["job_state"] == _FINISHED,
                tagged_with=job.get("Variable_List", ""),
            )
            for name, job in self._server.status("job", "", wanted, "summarize_arrays").items()
            if self._covers(name, job.get("Job_Owner", ""))
        ]

    def job_outputs(self) -> list[JobOutput]:
        jobs = self._server.status("job", "", OUTPUT_ATTRIBUTES, "summarize_arrays")
        in_scope = {name: job for name, job in jobs.items() if self._covers(name, job["Job_Owner"])}
        return job_outputs(in_scope, self._home)

    def job_marks(self) -> dict[str, list[Mark]]:
        if self._only_reservations:
            return {}
        self._marks = self.context.hosts.everywhere(jobs.marks, self._home)
        return self._marks

    def cancel(self) -> None:
        if self._only_reservations:
            return
        self._discard_half_received()
        states = self._states()
        unfinished = {job: state for job, state in states.items() if state != _FINISHED}
        # Delete subjobs that outlive their array's deletion one by one: only that sends SIGKILL.
        outliving = [
            job
            for job, state in unfinished.items()
            if state == "R" and job != array_of(job) and array_of(job) in self._deleted_at
        ]
        going = newest_first(unfinished)
        due = time.monotonic() - _REPEAT_SECONDS
        chosen = [job for job in going + outliving if self._deleted_at.get(job, due) <= due]
        self._server.delete(chosen)
        self._deleted_at |= dict.fromkeys(chosen, time.monotonic())
        if self._may_purge:
            self._server.delete(sorted(set(newest_first(states)) - set(going)), PURGE)

    def force_cancel(self, kill: Callable[[], None]) -> None:
        if self._only_reservations:
            return
        if self.context.hosts.uninspected and not self._deleted_at:
            # Delete the ordinary way first: no MoM hears of a purge, and we cannot kill there.
            self.cancel()
            kill()
            return
        if not self._may_purge:
            self.cancel()
        elif not self._request.spares_jobs:
            # Switch mail off, since a job whose dependency is purged is aborted with one.
            self.context.remember(
                {"server": {"mail_domain": self._server.attribute("mail_domain")}}
            )
            self._server.assign("server", {"mail_domain": "never"})
            self._server.delete(["all"], PURGE)
        if self._may_purge:
            self._server.delete(newest_first(self._states()), PURGE)
        cleared = self._clear_from_moms() if self.site.privileged else {}
        # Kill only after the purge, or the server would see the jobs to their end one at a time.
        kill()
        if not self._request.spares_jobs:
            # Kill the epilogues and copies that were under way, whose jobs the MoM has forgotten.
            arguments = ("pbs_mom", self.context.deadline.remaining())
            self.cluster.each(daemon_control.kill_forks, dict.fromkeys(cleared, arguments))
        spooled = {host: (self._home, ids) for host, ids in cleared.items()}
        self.context.hosts.each(jobs.discard_output, spooled)
        self._discard_half_received()

    def _discard_half_received(self) -> None:
        if not self._request.spares_jobs:
            self.context.hosts.everywhere(half_received.discard, self._home)

    def _clear_from_moms(self) -> dict[str, list[str]]:
        """Have the MoMs drop the jobs whose processes have been recorded, and return those jobs.

        Left alone, a MoM would run epilogues, copy output, and report all the deaths at once,
        which uses up a small server's threads and stalls both daemons for 10 s.
        """
        hosts_of = Counter(mark.job for found in self._marks.values() for mark in found)
        cleared: dict[str, list[str]] = {}
        # Port 0 stands for the standard one.
        port = int(self.cluster.here.mom_ports().get("mom_manager_port", 0))
        for host, marks in self._marks.items():
            # Leave a job that is still starting, or that other MoMs share, to end the usual way.
            alone = [mark for mark in marks if mark.sessions and hosts_of[mark.job] == 1]
            ids = [mark.job for mark in alone if self._covers(mark.job, mark.user)]
            # Skip a MoM that does not answer. It is repaired later, and ends its jobs itself.
            with suppress(ResetFailed):
                for start in range(0, len(ids), _CLEARED_AT_ONCE):
                    batch = ids[start : start + _CLEARED_AT_ONCE]
                    with self.context.deadline.limited(_CLEAR_SECONDS):
                        self._server.request(
                            "clear jobs from a MoM", "clear_from_mom", host, port, batch
                        )
                    cleared.setdefault(host, []).extend(batch)
        return cleared

    @cached_property
    def _may_purge(self) -> bool:
        if self.site.privileged:
            return True
        about = self._server.attributes("owner_purge", "managers", "operators")
        staff = re.findall(r"([^,@]+)@", f"{about.get('managers')},{about.get('operators')}")
        return about.get("owner_purge") == "True" or user_name(os.geteuid()) in staff

    def _would_stay_listed(self) -> bool:
        """A queue's keep_completed overrides the server's, and job_must_report overrides a 0."""
        if self._may_purge:
            return False
        server = self._server.attributes("keep_completed", "job_must_report")
        queues = self._server.status("queue", attributes=["queue_type", "keep_completed"])
        listed = self._server.status("job", "", ["Job_Owner", "queue"], "summarize_arrays")
        return server.get("job_must_report") == "True" or any(
            (server | queues.get(job.get("queue", ""), {})).get("keep_completed") != "0"
            for name, job in listed.items()
            if self._covers(name, job.get("Job_Owner", ""))
        )

    def _states(self) -> States:
        """Of each job and subjob. An array is listed only if none of its subjobs is."""
        states = self._listed("")
        if not states or any("[" in job for job in states):
            arrays = self._listed("summarize_arrays").items()
            known = set(map(array_of, states))
            states |= {job: state for job, state in arrays if job not in known}
        return states

    def _listed(self, extend: str) -> States:
        listed = self._server.status("job", "", ["Job_Owner", "job_state", "ctime"], extend)
        states = {}
        for job, about in listed.items():
            if self._covers(job, about.get("Job_Owner", "")):
                states[job] = about.get("job_state", "")
                self.created_at.setdefault(array_of(job), float(about.get("ctime", "inf")))
        return states

    def _covers(self, job: str, owner: str) -> bool:
        return self._user in (None, owner.partition("@")[0]) and not self._request.spares(job)


class TorqueCanary(CanaryJob):
    def __init__(self, cluster: TorqueCluster) -> None:
        super().__init__(cluster.context)
        self._server, self._programs = cluster.server, cluster.programs
        self._job, self._about = "", dict[str, str]()

    def obstacle(self) -> str | None:
        return self._server.why_no_job_starts()

    def submit(self) -> None:
        qsub = [self._programs.program("bin/qsub"), "-N", self.name, *_OPTIONS]
        queues = self._server.queue_options()
        self._job = self.submit_with_any(queues, qsub, self._programs.environment).out.strip()

    def outcome(self) -> object:
        wanted = ["job_state", "exit_status", "comment"]
        self._about = self._server.status("job", self._job, wanted).get(self._job, {})
        if self._about:
            return (
                self._about.get("exit_status", "unknown")
                if self._about["job_state"] == "C"
                else None
            )
        # Read the accounting log: a server whose keep_completed is 0 forgets a job as it ends.
        for line in logs.last_lines(
            f"{self._programs.home}/server_priv/accounting", _ACCOUNTING_LINES
        ):
            if f";E;{self._job};" in line:
                return line.partition(" Exit_status=")[2].partition(" ")[0]
        return "its exit status is unknown, since the server keeps no completed jobs"

    def why_waiting(self) -> str:
        return self._about.get("comment", "no comment")

    def remove(self, waited: float) -> bool:
        if self._job and self._about.get("job_state") != "C":
            self._server.delete([self._job])
            self._about = {"job_state": "C"}
        held = self.context.hosts.everywhere(jobs.held, self._programs.home, self.user)
        if any(f"{self._job}.JB" in names for names in held.values()):
            return False
        with suppress(SchedulerError):  # An ordinary user may not be allowed to purge.
            self._server.delete([self._job] if self._job else [], PURGE)
        return True
