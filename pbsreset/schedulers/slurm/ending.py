"""Makes a running job end as if by a time-out, a node's failure, preemption or lack of memory.

Each way has slurmctld itself decide on the state, so that squeue, sacct and dependent jobs agree.
"""

from __future__ import annotations

import re
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from pbsreset.plugin import Mark, Refused, SchedulerError
from pbsreset.schedulers.slurm import runtime
from pbsreset.schedulers.slurm.cluster import SlurmCluster
from pbsreset.schedulers.slurm.onhost import jobs
from pbsreset.schedulers.slurm.onhost.conf import expand
from pbsreset.toolkit.onhost import killing
from pbsreset.toolkit.worker import Worker

_STATES = {
    "timeout": "TIMEOUT",
    "node-fail": "NODE_FAIL",
    "preempted": "PREEMPTED",
    "out-of-memory": "OUT_OF_MEMORY",
}
_JOB_ID = re.compile(r"[0-9]{1,10}([_+][0-9]{1,10})?")
# The reasons for which a pending job is about to start, or at least to be considered.
_ABOUT_TO_START = ("None", "Prolog")
# The exit status by which slurmstepd reports that the kernel killed a job for its memory.
_OUT_OF_MEMORY = 253
_PREEMPTOR = "pbsreset-preemptor"
# The highest tier that Slurm accepts.
_TOP_TIER = 65533


class _Job(NamedTuple):
    number: str
    """Its own, also for a task of an array."""
    task: str
    """As in 123_4, or else `number`. To scontrol, the last task's number means the whole array."""
    state: str
    partition: str
    nodes: list[str]
    reason: str


class Ending:
    def __init__(self, cluster: SlurmCluster) -> None:
        self._cluster, self._context = cluster, cluster.context
        self._deadline = cluster.context.deadline

    def end(self, named: str, how: str, grace: float) -> None:
        job = self._running(named)
        marks = self._marks(job)
        {
            "timeout": self._time_out,
            "node-fail": self._fail_node,
            "preempted": self._preempt,
            "out-of-memory": self._run_out_of_memory,
        }[how](job)
        # Slurm has sent SIGTERM, and would wait for KillWait before it sends SIGKILL.
        for waited in self._deadline.poll(f"job {named} to end"):
            if self._state(job) != "COMPLETING" or waited >= grace:
                break
        for _ in self._deadline.poll(f"job {named} to end"):
            if (state := self._state(job)) != "COMPLETING":
                break
            self._kill(self._marks(job))
        if state != _STATES[how]:
            raise SchedulerError(f"job {named} is {state}, and not {_STATES[how]}")
        self._await_accounting(job, state)
        for _ in self._deadline.poll(f"the nodes of job {named} to be usable"):
            nodes = self._cluster.nodes()
            if not any(runtime.has_not_reported(nodes[name]) for name in job.nodes):
                break
        # Without cgroups, Slurm misses a process that has left its parent.
        self._kill(marks)

    def _listed(self, *selection: str) -> list[_Job]:
        words = ("--all", "--noheader", "--array", "--format=%A|%i|%T|%P|%N|%r", *selection)
        rows = (line.split("|", 5) for line in self._cluster.ask("squeue", *words).splitlines())
        return [
            _Job(number, shown if "_" in shown else number, state, partition, expand(nodes), reason)
            for number, shown, state, partition, nodes, reason in (row for row in rows if row[5:])
        ]

    def _running(self, named: str) -> _Job:
        """A job that was only just submitted is waited for."""
        if not _JOB_ID.fullmatch(named):
            raise Refused(f"{named!r:.80} is no job's id; give one such as 123 or 123_4")
        for _ in self._deadline.poll(f"job {named} to start"):
            try:
                found = self._listed("--states=all", f"--jobs={named}")
            except SchedulerError as error:
                if "Invalid job id" not in str(error):
                    raise
                found = []
            if not found:
                raise Refused(f"there is no job {named}")
            if found[1:]:
                raise Refused(f"job {named} has {len(found)} parts; name one, as squeue shows it")
            job = found[0]
            is_starting = job.state == "PENDING" and job.reason in _ABOUT_TO_START
            if not is_starting and job.state != "CONFIGURING":
                break
        if job.state != "RUNNING":
            why = f" ({job.reason})" if job.state == "PENDING" else ""
            raise Refused(f"job {named} is {job.state}{why}, and only a running job can be ended")
        return job

    def _state(self, job: _Job) -> str:
        # An array's last task has the number of the whole, for which squeue lists every task.
        listed = self._listed("--states=all", f"--jobs={job.number}")
        return next((one.state for one in listed if one.number == job.number), "gone")

    def _marks(self, job: _Job, with_stepds: bool = False) -> dict[str, list[Mark]]:
        """Never kill what `with_stepds` gives: slurmstepd has to report the job's end."""
        found = self._cluster.everywhere(jobs.marks, with_stepds)
        return {host: [mark for mark in found[host] if mark.job == job.number] for host in found}

    def _kill(self, marks: dict[str, list[Mark]]) -> None:
        arguments = {host: (marks[host], self._deadline.remaining()) for host in marks}
        self._context.hosts.each(killing.kill_jobs, arguments)

    def _kill_tasks(self, marks: dict[str, list[Mark]]) -> None:
        self._context.hosts.each(jobs.kill_tasks, {host: (marks[host],) for host in marks})

    @contextmanager
    def _frozen(self, job: _Job) -> Iterator[dict[str, list[Mark]]]:
        """Suspend the job's tasks, and give their marks.

        Once Slurm has ended a step, the script would go on to its next line until it is killed.
        Each slurmstepd is suspended too, or it would wake them.
        """
        stepds, tasks = self._marks(job, with_stepds=True), self._marks(job)
        hosts, both = self._context.hosts, {host: stepds[host] + tasks[host] for host in tasks}
        try:
            hosts.each(jobs.send, {host: (both[host], int(signal.SIGSTOP)) for host in both})
            yield tasks
        finally:
            with self._deadline.tidying():
                hosts.each(jobs.send, {host: (both[host], int(signal.SIGCONT)) for host in both})

    def _await_accounting(self, job: _Job, state: str) -> None:
        if not self._cluster.has_database:
            return
        words = ("-nXP", f"--jobs={job.number}", "--format=JobIDRaw,State")
        for _ in self._deadline.poll(f"sacct to show job {job.number} as {state}"):
            if f"{job.number}|{state}" in self._cluster.ask("sacct", *words).split():
                return

    def _time_out(self, job: _Job) -> None:
        # slurmctld looks for overdue jobs only every 30 s. But a job that completes after its end
        # time has also timed out.
        with (
            self._partition_set(job.partition, OverTimeLimit="0"),
            self._cluster.library() as library,
        ):
            for _ in self._deadline.poll("slurmctld to take the job's end time"):
                try:
                    self._cluster.scontrol("update", f"JobId={job.task}", "EndTime=now")
                    break
                except SchedulerError as error:
                    # The clock's next second may have begun while the request was on its way.
                    if "Invalid time" not in str(error):
                        raise
            # slurmctld's clock, time(), lags by up to one tick of the kernel.
            overdue = int(time.time()) + 1.02
            for _ in self._deadline.poll("the job's end time to pass"):
                if time.time() >= overdue:
                    break
            self._complete(library, job, 0)

    def _run_out_of_memory(self, job: _Job) -> None:
        with self._cluster.library() as library, self._frozen(job) as marks:
            self._complete(library, job, _OUT_OF_MEMORY)
            self._kill_tasks(marks)

    def _complete(self, library: Worker, job: _Job, status: int) -> None:
        # If the job has ended meanwhile, its state says how.
        if self._state(job) == "RUNNING":
            library.request(f"end job {job.number}", "complete", int(job.number), status)

    def _fail_node(self, job: _Job) -> None:
        others = self._neighbours(job)
        alone = [node for node in job.nodes if not others[node]]
        if not alone:
            named = ", ".join(one.number for one in others[job.nodes[0]][:5])
            raise Refused(
                f"the failure of {job.nodes[0]} would end other jobs too ({named}); "
                f"give job {job.number} a node to itself, as with sbatch --exclusive"
            )
        # Otherwise a batch job would be queued again, and show no end.
        self._cluster.scontrol("update", f"JobId={job.task}", "Requeue=0")
        nodes = self._cluster.nodes()
        # Fail all these, since a job with --no-kill survives the loss of some.
        with ExitStack() as repairs, self._frozen(job) as marks:
            for name in alone:
                if self._state(job) == "RUNNING":
                    repairs.callback(self._return_to_use, name, nodes[name])
                    self._cluster.scontrol(
                        "update", f"NodeName={name}", "State=DOWN", "Reason=Not responding"
                    )
            if self._state(job) != "RUNNING":
                self._kill_tasks(marks)

    def _return_to_use(self, name: str, earlier: runtime.Values) -> None:
        with self._deadline.tidying():
            self._cluster.resume_node(name)
            if (use := runtime.use_of(earlier)) != runtime.UP:
                reason = f"Reason={earlier.get('Reason', use)}"
                self._cluster.scontrol("update", f"NodeName={name}", f"State={use}", reason)

    def _neighbours(self, job: _Job) -> dict[str, list[_Job]]:
        """The other jobs on each of a job's nodes."""
        listed = self._listed("--states=RUNNING,SUSPENDED,CONFIGURING")
        others = [one for one in listed if one.number != job.number]
        return {node: [one for one in others if node in one.nodes] for node in job.nodes}

    def _preempt(self, job: _Job) -> None:
        """Ask for all of one of its nodes, in a partition that outranks the others."""
        cluster = self._cluster
        if not cluster.conf["PreemptType"].endswith("partition_prio"):
            raise Refused(f"this needs PreemptType=preempt/partition_prio in {cluster.conf.path}")
        others = self._neighbours(job)
        node = min(job.nodes, key=lambda node: len(others[node]))
        with ExitStack() as stack:
            stack.enter_context(
                self._partition_set(job.partition, PreemptMode="CANCEL", GraceTime="0")
            )
            stack.enter_context(self._suspended(others[node]))
            cluster.scontrol(
                *("create", f"PartitionName={_PREEMPTOR}", f"Nodes={node}", "Hidden=YES"),
                f"PriorityTier={_TOP_TIER}",
            )
            stack.callback(self._remove_preemptor)
            cpus = cluster.nodes()[node].get("CPUEfctv") or cluster.nodes()[node]["CPUTot"]
            # This request preempts the job at once, and --immediate withdraws it before it could
            # run.
            said = self._context.query(
                *(cluster.commands.path("salloc"), "--immediate", "--no-shell", "--time=1"),
                *(f"--partition={_PREEMPTOR}", f"--job-name={_PREEMPTOR}", "--mem=1"),
                f"--cpus-per-task={cpus}",
                environment=cluster.commands.environment,
                check=False,
            )
            if self._state(job) == "RUNNING":
                raise SchedulerError(f"job {job.number} was not preempted: {said.err.strip()}")

    def _remove_preemptor(self) -> None:
        with self._deadline.tidying():
            self._cluster.ask("scancel", f"--partition={_PREEMPTOR}")
            for _ in self._deadline.poll(f"the partition {_PREEMPTOR} to be free"):
                with suppress(SchedulerError):
                    self._cluster.scontrol("delete", f"PartitionName={_PREEMPTOR}")
                    return

    @contextmanager
    def _suspended(self, others: Sequence[_Job]) -> Iterator[None]:
        """Suspend these jobs. They then hold no CPUs, so Slurm gains nothing by preempting them."""
        running = ",".join(one.task for one in others if one.state == "RUNNING")
        with ExitStack() as stack:
            if running:
                # No pending job may start on those CPUs meanwhile.
                for name, values in runtime.partitions(self._cluster).items():
                    if values["State"] == "UP":
                        stack.enter_context(self._partition_set(name, State="DOWN"))
                stack.callback(self._tidy, "resume", running)
                self._cluster.scontrol("suspend", running)
            yield

    @contextmanager
    def _partition_set(self, name: str, **wanted: str) -> Iterator[None]:
        """Within the block, the partition has these values."""
        present = runtime.partitions(self._cluster)[name]
        # scontrol cannot make a partition inherit a value again, so it gets the cluster's.
        if present["OverTimeLimit"] == "NONE":
            present["OverTimeLimit"] = self._cluster.conf["OverTimeLimit"] or "0"
        present["PreemptMode"] = present["PreemptMode"].replace("GANG,", "").replace("GANG", "OFF")
        changed = [key for key in wanted if present[key] != wanted[key]]
        update = ("update", f"PartitionName={name}")
        with ExitStack() as stack:
            if "State" in changed:
                self._context.remember({f"partition {name}": {"State": present["State"]}})
                stack.callback(self._context.journal.forget_settings, [f"partition {name}"])
            if changed:
                stack.callback(self._tidy, *update, *(f"{key}={present[key]}" for key in changed))
                self._cluster.scontrol(*update, *(f"{key}={wanted[key]}" for key in changed))
            yield

    def _tidy(self, *words: str) -> None:
        with self._deadline.tidying():
            self._cluster.scontrol(*words)
