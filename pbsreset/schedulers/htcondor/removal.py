"""Takes the jobs out of the queue.

A job is removed before it is killed: one that merely dies may be started again. And -forcex is
the last resort, since it drops the job but leaves its processes, and its slot claimed.
"""

import os
import signal
import time
from collections.abc import Callable
from typing import TypeVar

from pbsreset.plugin import Mark, Settings, SiteFacts, Workload
from pbsreset.schedulers.htcondor import dags
from pbsreset.schedulers.htcondor.dags import DAGMAN, IS_DAGMAN
from pbsreset.schedulers.htcondor.onhost import jobs
from pbsreset.schedulers.htcondor.onhost.layout import SHADOW, STARTER
from pbsreset.schedulers.htcondor.pool import HELD, REMOVED, Pool, job_id, literal
from pbsreset.toolkit.onhost import processes
from pbsreset.toolkit.onhost.census import Census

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


class Removal:
    def __init__(self, pool: Pool, site: SiteFacts) -> None:
        self._pool, self._site, self._context = pool, site, pool.context
        self._first_asked: float | None = None

    def look(self) -> Workload:
        workload = self._pool.workload()
        for text in [] if workload.total else dags.leftovers(self._context.fact(dags.FACT) or {}):
            self._context.warn(text)
        return workload

    def job_marks(self) -> dict[str, list[Mark]]:
        hosts, config = self._context.hosts, self._pool.config
        folders = {host: config.execute if host == hosts.here else [] for host in hosts.reachable()}
        return hosts.each(jobs.marks, {host: (folders[host], config.schedd) for host in folders})

    def pause(self) -> None:
        """Hold DAGMan, which ends it and leaves its nodes. Removing it would stop them all at once.

        Only a kill rate needs this. Otherwise all jobs are removed first, and cannot start.
        """
        if self._context.request.kill_rate is None or not dags.record(self._pool):
            return
        self._context.remember({_HELD_DAGS: {"reason": _HOLD_REASON}})
        self._pool.act(
            "condor_hold", f"{IS_DAGMAN} && JobStatus < {REMOVED}", "-reason", _HOLD_REASON
        )
        self._await(self._pool.serving_jobs(DAGMAN), processes.is_alive)

    def resume(self, earlier: Settings) -> None:
        if _HELD_DAGS in earlier:
            ours = f"regexp({literal('^' + _HOLD_REASON)}, HoldReason) =?= true"
            # Release every user's, since the run that held them may have had another --user.
            self._pool.act("condor_release", f"JobStatus == {HELD} && {ours}", everyone=True)

    def cancel(self) -> None:
        self._remove_all()
        self._unstick(_GRACE_SECONDS)

    def force_cancel(self, kill: Callable[[], None]) -> None:
        if self._context.request.kill_rate is None:
            self._end_at_once(kill)
        else:
            self._thin_out(kill, self._context.request.kill_rate)
            self._remove_all()
        # Wait for the starters' processes here, since polling the queue slows the schedd.
        self._await(self._pool.serving_jobs(STARTER), processes.is_alive)
        self._unstick(_FORCED_GRACE_SECONDS)

    def _end_at_once(self, kill: Callable[[], None]) -> None:
        may_kill_helpers = self._may_kill_helpers()
        had_dags = self._remove_all()
        scratch_folders = self._kill_helpers() if may_kill_helpers else []
        self._await(self._pool.serving_jobs(DAGMAN), processes.is_alive)
        kill()
        if had_dags:
            # Remove whatever DAGMan submitted in its last moments, such as a FINAL node.
            self._pool.act("condor_rm", "true", *_REASON)
        self._await(scratch_folders, os.path.lexists)

    def _may_kill_helpers(self) -> bool:
        """Only if all may go: a shadow does not say whose job it has, and waits for its starter."""
        site, context = self._site, self._context
        return (
            site.version in _TESTED_VERSIONS
            and site.privileged
            and site.server_is_here
            and not (context.request.spares_jobs or context.hosts.others)
            and not self._pool.jobs(_NEEDS_ITS_STARTER)
        )

    def _kill_helpers(self) -> list[str]:
        """Kill the shadows and starters, whose orderly end takes most of a removal's time.

        Returns the scratch directories, which the startd now clears.
        """
        starters = self._pool.serving_jobs(STARTER)
        folders = list(map(self._pool.here.scratch.of_starter, starters))
        for helper in [*Census(self._pool.here).members(SHADOW), *starters]:
            processes.send(helper, signal.SIGKILL)
        return list(filter(None, folders))

    def _remove_all(self) -> bool:
        """Say if there were DAGs. They go first, or they would replace what is removed."""
        had_dags = dags.record(self._pool)
        if had_dags:
            self._pool.act("condor_rm", IS_DAGMAN, *_REASON)
        self._pool.act("condor_rm", "true", *_REASON)
        return had_dags

    def _await(self, ending: list[Thing], remains: Callable[[Thing], bool]) -> None:
        """Wait for as long as these keep going away."""
        progress_at = 0.0
        for waited in self._context.deadline.poll("the jobs' processes to end"):
            left = list(filter(remains, ending))
            if len(left) < len(ending):
                ending, progress_at = left, waited
            if not left or waited - progress_at > _EXIT_SECONDS:
                return

    def _thin_out(self, kill: Callable[[], None], rate: float) -> None:
        """End the running jobs at the given rate, which removing them first would defeat."""
        self.pause()
        running = f"{_HAS_SHADOW} && !({IS_DAGMAN})"
        self._pool.act("condor_rm", f"!({_HAS_SHADOW}) && !({IS_DAGMAN})", *_REASON)
        # Make the jobs match no slot, so that one that is set to be retried cannot start again.
        self._pool.act("condor_qedit", running, "Requirements", "false")
        kill()
        # At the same rate, remove the jobs that have started since, or that run on an unreachable
        # host.
        left = [job_id(ad) for ad in self._pool.jobs(f"{running} && JobStatus != {REMOVED}")]
        done = 0
        for waited in self._context.deadline.poll(f"the jobs to be removed at {rate:g} a second"):
            if batch := left[done : int(waited * rate) + 1]:
                self._pool.tool("condor_rm", *_REASON, *batch, tolerated=[""])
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
            self._pool.act(
                "condor_rm", f"{in_x} && !({_HAS_SHADOW}) && JobUniverse != 9", "-forcex"
            )
            return
        for starter in self._pool.serving_jobs(STARTER):
            # Ask for its fast shutdown, in which it kills the job, cleans up and frees the slot.
            processes.send(starter, signal.SIGQUIT)
            processes.send(starter, signal.SIGCONT)
        for ad in self._pool.jobs(f"{in_x} && isString(GridJobId)", "GridJobId"):
            self._context.warn(f"job {job_id(ad)} may live on as {ad['GridJobId']!r}")
        self._pool.act("condor_rm", in_x, "-forcex")
