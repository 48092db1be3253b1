"""HTCondor's jobs: removes them, reports what removed DAGs leave, and runs the canary."""

import glob
import os
import re
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from pbsreset.plugin import Mark, ResetFailed, Settings, SiteFacts, Workload
from pbsreset.schedulers.htcondor.daemons import (
    COMPLETED,
    HELD,
    REMOVED,
    Ad,
    Pool,
    job_id,
    literal,
    parse_ads,
)
from pbsreset.schedulers.htcondor.onhost import jobs
from pbsreset.schedulers.htcondor.onhost.layout import SHADOW, STARTER, remove_slot_cgroups
from pbsreset.toolkit.canary import PROOF, CanaryJob
from pbsreset.toolkit.onhost import processes
from pbsreset.toolkit.onhost.census import Census
from pbsreset.toolkit.scheduler import ConfigurableScheduler

DAGMAN = "condor_dagman"
IS_DAGMAN = 'JobUniverse =?= 7 && regexp("(^|/)condor_dagman$", Cmd) =?= true'
DAGS_FACT = "htcondor-dags"
_WORD = re.compile(r"(?:'(?:[^']|'')*'|[^\s'])+")
_QUOTED = re.compile(r"'((?:[^']|'')*)'")

Thing = TypeVar("Thing")

_REASON = ("-reason", "pbsreset")
_HOLD_REASON = "paused by pbsreset"
_HELD_DAGS = "held DAGs"
_HAS_SHADOW = "ShadowBday =!= undefined"
# A container, a virtual machine or the like may outlive a starter that does not end it.
_NEEDS_ITS_STARTER = (
    "(!member(JobUniverse, {5, 7}) || WantDocker =?= true || WantContainer =?= true)"
)
# Only on these is it known that a killed starter leaves its slot usable.
_TESTED_VERSIONS = {"23.9.6"}
# How long a removed job gets to end. HTCondor itself would wait MachineMaxVacateTime, ten minutes,
# for a job that ignores SIGTERM.
_GRACE_SECONDS = 8.0
_FORCED_GRACE_SECONDS = 2.0
# Time for DAGMan to write its rescue file and take its lock file away.
_EXIT_SECONDS = 1.0

_JOB = f"""
executable = /bin/sh
arguments = "-c 'exit {PROOF}'"
transfer_executable = false
notification = never
request_memory = 1
request_disk = 1
leave_in_queue = JobStatus == {COMPLETED}
"""


def split_arguments(text: str) -> list[str]:
    """A job's Arguments: single quotes keep blanks, and within them '' is one quote."""
    return [
        _QUOTED.sub(lambda quoted: quoted[1].replace("''", "'"), word)
        for word in _WORD.findall(text)
    ]


def dag_files(folder: str, arguments: list[str]) -> dict[str, str]:
    """From DAGMan's command line: the start of its rescue files' names, and its lock file."""
    options = [(option.lower(), value) for option, value in zip(arguments, arguments[1:])]
    dags = [value for option, value in options if option == "-dag"]
    if not dags:
        return {}
    stem = dags[0] + ("_multi" if len(dags) > 1 else "")
    lock = dict(options).get("-lockfile", f"{dags[0]}.lock")
    return {os.path.join(folder, stem): os.path.join(folder, lock)}


def dag_leftovers(dags: dict[str, str]) -> list[str]:
    found = []
    for stem, lock in sorted(dags.items()):
        if rescues := sorted(glob.glob(f"{glob.escape(stem)}.rescue[0-9][0-9][0-9]")):
            found.append(
                f"rescue file {rescues[-1]} makes the next run of its DAG skip finished nodes; "
                "to start afresh, submit it with -force"
            )
        if os.path.lexists(lock):
            found.append(
                f"lock file {lock} makes the next run of its DAG try to recover this one; "
                "to start afresh, delete it"
            )
    return found


def record_dags(pool: Pool) -> bool:
    """Journal the DAGs before they go, nested ones included. Say if there are any."""
    found: dict[str, str] = {}
    for dagman in pool.serving_jobs(DAGMAN):
        if folder := processes.link(dagman.pid, "cwd"):
            found |= dag_files(folder, processes.arguments(dagman.pid))
    with suppress(ResetFailed):
        pool.require("schedd")
        for ad in pool.jobs(IS_DAGMAN, "Iwd", "Arguments"):
            found |= dag_files(str(ad.get("Iwd")), split_arguments(str(ad.get("Arguments"))))
    earlier = pool.context.fact(DAGS_FACT) or {}
    if found.keys() - earlier.keys():
        pool.context.keep_fact(DAGS_FACT, earlier | found)
    return bool(found)


class CondorJobs(ConfigurableScheduler):
    """The half of the plugin that deals with jobs. Its subclass in scheduler.py adds the rest."""

    cluster: Pool

    def __init__(self, pool: Pool, site: SiteFacts) -> None:
        super().__init__(site, pool)
        # There are no reservations, so --only reservations has nothing to do.
        self._only_reservations = self.context.request.only == "reservations"
        self._first_asked: float | None = None

    def look(self) -> Workload:
        if self._only_reservations:
            return Workload()
        workload = self.cluster.workload()
        for text in [] if workload.total else dag_leftovers(self.context.fact(DAGS_FACT) or {}):
            self.context.warn(text)
        return workload

    def job_marks(self) -> dict[str, list[Mark]]:
        if self._only_reservations:
            return {}
        hosts, config = self.context.hosts, self.cluster.config
        folders = {host: config.execute if host == hosts.here else [] for host in hosts.reachable()}
        return hosts.each(jobs.marks, {host: (folders[host], config.schedd) for host in folders})

    def pause(self) -> None:
        """Hold DAGMan, which ends it and leaves its nodes. Removing it would stop them all at once.

        Only a kill rate needs this. Otherwise all jobs are removed first, and cannot start.
        """
        if self._only_reservations:
            return
        if self.context.request.kill_rate is None or not record_dags(self.cluster):
            return
        self.context.remember({_HELD_DAGS: {"reason": _HOLD_REASON}})
        self.cluster.act(
            "condor_hold", f"{IS_DAGMAN} && JobStatus < {REMOVED}", "-reason", _HOLD_REASON
        )
        self._await(self.cluster.serving_jobs(DAGMAN), processes.is_alive)

    def resume(self, earlier: Settings) -> None:
        if _HELD_DAGS in earlier:
            ours = f"regexp({literal('^' + _HOLD_REASON)}, HoldReason) =?= true"
            # Release every user's, since the run that held them may have had another --user.
            self.cluster.act("condor_release", f"JobStatus == {HELD} && {ours}", everyone=True)

    def cancel(self) -> None:
        if self._only_reservations:
            return
        self._remove_all()
        self._unstick(_GRACE_SECONDS)

    def force_cancel(self, kill: Callable[[], None]) -> None:
        if self._only_reservations:
            return
        if self.context.request.kill_rate is None:
            self._end_at_once(kill)
        else:
            self._thin_out(kill, self.context.request.kill_rate)
            self._remove_all()
        # Wait for the starters' processes here, since polling the queue slows the schedd.
        self._await(self.cluster.serving_jobs(STARTER), processes.is_alive)
        self._unstick(_FORCED_GRACE_SECONDS)

    def _end_at_once(self, kill: Callable[[], None]) -> None:
        may_kill_helpers = self._may_kill_helpers()
        had_dags = self._remove_all()
        scratch_folders = self._kill_helpers() if may_kill_helpers else []
        self._await(self.cluster.serving_jobs(DAGMAN), processes.is_alive)
        kill()
        if had_dags:
            # Remove whatever DAGMan submitted in its last moments, such as a FINAL node.
            self.cluster.act("condor_rm", "true", *_REASON)
        self._await(scratch_folders, os.path.lexists)
        if scratch_folders:
            remove_slot_cgroups(self.cluster.here)

    def _may_kill_helpers(self) -> bool:
        """Whether the shadows and starters may be killed directly.

        Every job must be in scope: a shadow does not name its job, and waits for its starter.
        """
        site, context = self.site, self.context
        return (
            site.version in _TESTED_VERSIONS
            and site.privileged
            and site.server_is_here
            and not (context.request.spares_jobs or context.hosts.others)
            and not self.cluster.jobs(_NEEDS_ITS_STARTER)
        )

    def _kill_helpers(self) -> list[str]:
        """Kill the shadows and starters, whose orderly end takes most of a removal's time.

        Returns the scratch directories, which the startd now clears.
        """
        starters = self.cluster.serving_jobs(STARTER)
        folders = list(map(self.cluster.here.scratch.of_starter, starters))
        for helper in [*Census(self.cluster.here).members(SHADOW), *starters]:
            processes.send(helper, signal.SIGKILL)
        return list(filter(None, folders))

    def _remove_all(self) -> bool:
        """Say if there were DAGs. They go first, or they would replace what is removed."""
        had_dags = record_dags(self.cluster)
        if had_dags:
            self.cluster.act("condor_rm", IS_DAGMAN, *_REASON)
        self.cluster.act("condor_rm", "true", *_REASON)
        return had_dags

    def _await(self, ending: list[Thing], remains: Callable[[Thing], bool]) -> None:
        """Wait for as long as these keep going away."""
        progress_at = 0.0
        for waited in self.context.deadline.poll("the jobs' processes to end"):
            left = list(filter(remains, ending))
            if len(left) < len(ending):
                ending, progress_at = left, waited
            if not left or waited - progress_at > _EXIT_SECONDS:
                return

    def _thin_out(self, kill: Callable[[], None], rate: float) -> None:
        """End the running jobs at the given rate, which removing them first would defeat."""
        self.pause()
        running = f"{_HAS_SHADOW} && !({IS_DAGMAN})"
        self.cluster.act("condor_rm", f"!({_HAS_SHADOW}) && !({IS_DAGMAN})", *_REASON)
        # Make the jobs match no slot, so that one that is set to be retried cannot start again.
        self.cluster.act("condor_qedit", running, "Requirements", "false")
        kill()
        # At the same rate, remove the jobs that have started since, or that run on an unreachable
        # host.
        left = [job_id(ad) for ad in self.cluster.jobs(f"{running} && JobStatus != {REMOVED}")]
        done = 0
        for waited in self.context.deadline.poll(f"the jobs to be removed at {rate:g} a second"):
            if batch := left[done : int(waited * rate) + 1]:
                self.cluster.tool("condor_rm", *_REASON, *batch, tolerated=[""])
                done += len(batch)
            if done == len(left):
                return

    def _unstick(self, grace: float) -> None:
        """From the second call on, force stuck jobs out: only a stalled removal is repeated."""
        if self._first_asked is None:
            self._first_asked = time.monotonic()
            return
        overdue = time.monotonic() - self._first_asked > grace
        in_x = f"JobStatus == {REMOVED}"
        if not overdue:
            self.cluster.act(
                "condor_rm", f"{in_x} && !({_HAS_SHADOW}) && JobUniverse != 9", "-forcex"
            )
            return
        for starter in self.cluster.serving_jobs(STARTER):
            # Ask for its fast shutdown, in which it kills the job, cleans up and frees the slot.
            processes.send(starter, signal.SIGQUIT)
            processes.send(starter, signal.SIGCONT)
        for ad in self.cluster.jobs(f"{in_x} && isString(GridJobId)", "GridJobId"):
            self.context.warn(f"job {job_id(ad)} may live on as {ad['GridJobId']!r}")
        self.cluster.act("condor_rm", in_x, "-forcex")


class CondorCanary(CanaryJob):
    # The negotiator may have only just ended a cycle, and by default it runs once a minute.
    seconds = 90.0

    def __init__(self, pool: Pool) -> None:
        super().__init__(pool.context, pool.config.acting_user)
        self._pool, self._it = pool, f"JobBatchName =?= {literal(self.name)}"

    def submit(self) -> None:
        text = f"{_JOB}batch_name = {self.name}\nqueue\n"
        self.command([self._pool.config.program("condor_submit"), "-"], text, {})

    def outcome(self) -> object:
        ad = next(iter(self._listed()), {})
        ended = ad.get("JobStatus") in (None, COMPLETED, HELD)
        return ad.get("HoldReason") or ad.get("ExitCode", "it has gone") if ended else None

    def remove(self, waited: float) -> bool:
        self._pool.act("condor_rm", self._it, everyone=True)
        return not self._listed()

    def _listed(self) -> list[Ad]:
        wanted = ("-json", "-attributes", "JobStatus,ExitCode,HoldReason")
        return parse_ads(self._pool.tool("condor_q", "-allusers", "-constraint", self._it, *wanted))
