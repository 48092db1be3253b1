"""Takes the jobs out of the queue.

A job is removed before it is killed: one that merely dies may be started again. And -forcex is
the last resort, since it drops the job but leaves its processes, and its slot claimed.
"""

import os
import signal
import time
from collections.abc import Callable
from typing import TypeVar

from pbsreset.onhost import processes
from pbsreset.plugin import Settings
from pbsreset.schedulers.htcondor.census import Census
from pbsreset.schedulers.htcondor.dags import IS_DAGMAN, Dags
from pbsreset.schedulers.htcondor.pool import HELD, REMOVED, Pool, job_id, literal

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
# HTCondor itself would wait MachineMaxVacateTime, ten minutes, for a job that ignores SIGTERM.
_GRACE_SECONDS = 8.0
_FORCED_GRACE_SECONDS = 2.0
# Time for DAGMan to write its rescue file and take its lock file away.
_EXIT_SECONDS = 1.0


class Removal:
    def __init__(self, pool: Pool, dags: Dags) -> None:
        self._pool = pool
        self._dags = dags
        self._session = pool.session
        self._first_asked: float | None = None

    def hold_dags(self) -> None:
        """Holding DAGMan ends it and leaves its nodes. Removing it would stop them all at once."""
        if not self._dags.note():
            return
        self._session.remember({_HELD_DAGS: {"reason": _HOLD_REASON}})
        self._pool.act(
            "condor_hold", f"{IS_DAGMAN} && JobStatus < {REMOVED}", "-reason", _HOLD_REASON
        )
        self._await(self._pool.census().dagmen(), processes.is_alive)

    def release_dags(self, earlier: Settings) -> None:
        if _HELD_DAGS in earlier:
            ours = f"regexp({literal('^' + _HOLD_REASON)}, HoldReason) =?= true"
            # The run that held them may have had another --user.
            self._pool.act("condor_release", f"JobStatus == {HELD} && {ours}", everyone=True)

    def cancel(self) -> None:
        self._remove_all()
        self._unstick(_GRACE_SECONDS)

    def force_cancel(self, kill: Callable[[], None]) -> None:
        if self._session.request.kill_rate is None:
            self._end_at_once(kill)
        else:
            self._thin_out(kill, self._session.request.kill_rate)
            self._remove_all()
        # Watching the starters costs nothing, while each look at the queue slows the schedd.
        self._await(self._pool.census().starters(), processes.is_alive)
        self._unstick(_FORCED_GRACE_SECONDS)

    def _end_at_once(self, kill: Callable[[], None]) -> None:
        may_kill_helpers = self._may_kill_helpers()
        had_dags = self._remove_all()
        census = self._pool.census()
        scratch_folders = self._kill_helpers(census) if may_kill_helpers else []
        self._await(census.dagmen(), processes.is_alive)
        kill()
        if had_dags:
            # Whatever DAGMan submitted in its last moments, a FINAL node for one.
            self._pool.act("condor_rm", "true", *_REASON)
        self._await(scratch_folders, os.path.lexists)

    def _may_kill_helpers(self) -> bool:
        """All or none: a shadow does not say whose job it has, and waits for a lost starter."""
        site, session = self._pool.site, self._session
        return (
            site.version in _TESTED_VERSIONS
            and site.privileged
            and site.server_is_here
            and not (session.request.user or session.hosts.others)
            and not self._pool.jobs(_NEEDS_ITS_STARTER)
        )

    def _kill_helpers(self, census: Census) -> list[str]:
        """An orderly end of shadows and starters takes most of a removal's time.

        Returns the scratch directories, which the startd now clears.
        """
        starters = census.starters()
        folders = [processes.link(starter.pid, "cwd") for starter in starters]
        for helper in [*census.shadows(), *starters]:
            processes.send(helper, signal.SIGKILL)
        return list(filter(None, folders))

    def _remove_all(self) -> bool:
        """Say if there were DAGs. They go first, or they would replace what is removed."""
        had_dags = self._dags.note()
        if had_dags:
            self._pool.act("condor_rm", IS_DAGMAN, *_REASON)
        self._pool.act("condor_rm", "true", *_REASON)
        return had_dags

    def _await(self, ending: list[Thing], remains: Callable[[Thing], bool]) -> None:
        """Wait for as long as these keep going away."""
        progress_at = 0.0
        for waited in self._session.deadline.poll("the jobs' processes to end"):
            left = list(filter(remains, ending))
            if len(left) < len(ending):
                ending, progress_at = left, waited
            if not left or waited - progress_at > _EXIT_SECONDS:
                return

    def _thin_out(self, kill: Callable[[], None], rate: float) -> None:
        """End the running jobs at the given rate, which removing them first would defeat."""
        self.hold_dags()
        running = f"{_HAS_SHADOW} && !({IS_DAGMAN})"
        self._pool.act("condor_rm", f"!({_HAS_SHADOW}) && !({IS_DAGMAN})", *_REASON)
        # A job that is set to be retried must find no slot to start on again.
        self._pool.act("condor_qedit", running, "Requirements", "false")
        kill()
        # These began after the processes were noted, or run out of reach.
        left = [job_id(ad) for ad in self._pool.jobs(f"{running} && JobStatus != {REMOVED}")]
        done = 0
        for waited in self._session.deadline.poll(f"the jobs to be removed at {rate:g} a second"):
            if batch := left[done : int(waited * rate) + 1]:
                self._pool.tool("condor_rm", *_REASON, *batch, check=False)
                done += len(batch)
            if done == len(left):
                return

    def _unstick(self, grace: float) -> None:
        """A removal is only repeated when it has stalled, so from the second one on, push."""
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
        for starter in self._pool.census().starters():
            # Its fast shutdown: it kills the job, cleans up and frees the slot.
            processes.send(starter, signal.SIGQUIT)
            processes.send(starter, signal.SIGCONT)
        for ad in self._pool.jobs(f"{in_x} && isString(GridJobId)", "GridJobId"):
            self._session.warn(f"job {job_id(ad)} may live on as {ad['GridJobId']!r}")
        self._pool.act("condor_rm", in_x, "-forcex")
