"""Slurm's jobs: removes them and the node actions that wait for them."""

from __future__ import annotations

import re
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress

from pbsreset.plugin import EndState, Mark, Problem, ResetFailed, Settings, Workload
from pbsreset.schedulers.slurm import commands, runtime
from pbsreset.schedulers.slurm.cluster import SlurmCluster
from pbsreset.schedulers.slurm.inventory import Inventory, Listed
from pbsreset.schedulers.slurm.onhost import jobs, state
from pbsreset.schedulers.slurm.onhost.conf import expand
from pbsreset.schedulers.slurm.restart import Restart
from pbsreset.toolkit.configuration import kind_of, name_of
from pbsreset.toolkit.onhost import killing
from pbsreset.toolkit.onhost.processes import user_name
from pbsreset.toolkit.scheduler import ConfigurableScheduler

STOPPED = "daemons"
"""The section of the remembered settings that says that they may have to be started."""
# Well within the length that a command line may have.
_IDS_AT_ONCE = 5000
# The states in which a partition starts jobs, and for each the one in which it does not, while
# taking or refusing new ones as before.
_PAUSED = {"UP": "DOWN", "DRAIN": "INACTIVE"}
# How long a forced removal waits for a Prolog or Epilog that it may not kill.
_SCRIPT_SECONDS = 10.0
# A job with no step and no script that ended this long ago is stuck. Slurm rounds the time down,
# and slurmd may sleep for a second before it reports.
_STUCK_SECONDS = 3.0
# How long a route that drops the jobs spends on having slurmdbd record their end.
_RECORDING_SECONDS = 10.0

Nodes = Mapping[str, runtime.Values]

# The reason that `scontrol update State=POWER_DOWN_ASAP` gives the drain that it adds.
_DRAINED_FOR_POWER = "POWER_DOWN_ASAP"


class SlurmJobs(ConfigurableScheduler):
    """The half of the plugin that deals with jobs. Its subclass in scheduler.py adds the rest."""

    cluster: SlurmCluster

    def __init__(self, cluster: SlurmCluster) -> None:
        super().__init__(cluster.site, cluster)
        self._request, self._privileged = cluster.context.request, cluster.site.privileged
        self.inventory, self.restart = Inventory(cluster), Restart(cluster)
        self.deferred = DeferredActions(cluster, self.inventory, self.restart)
        self._cancelled_at, self._ending = 0.0, list[str]()
        self._stuck = set[str]()
        """The jobs that were found waiting for a slurmd that has missed the order to end them."""
        self._has_triggers = True
        """False if the last look found none."""
        self._is_idle = False
        """Whether the last listing had no unfinished job."""
        self._owes_pause = False

    def pause(self) -> None:
        """With no job that could start, the partitions stay as they are until one turns up."""
        self._owes_pause = self._is_idle
        listed = {} if self._owes_pause else runtime.partitions(self.cluster)
        partitions = {name: one["State"] for name, one in listed.items()}
        active = {name: state for name, state in partitions.items() if state in _PAUSED}
        nodes = self.cluster.nodes()
        states = {f"node {name}": runtime.use_of(node) for name, node in nodes.items()}
        states = {section: use for section, use in states.items() if use == runtime.UP}
        states |= {f"partition {name}": earlier for name, earlier in active.items()}
        self.context.remember({section: {"State": one} for section, one in states.items()})
        for name, earlier in active.items():
            self.cluster.scontrol("update", f"partitionname={name}", f"State={_PAUSED[earlier]}")
        self._disarm(nodes)

    def _list(self) -> list[Listed]:
        listed = self.inventory.jobs()
        self._is_idle = all(job.is_finished for job in listed)
        self.cluster.commands.note_listing(self._is_idle)
        return listed

    def _list_for_removal(self) -> list[Listed]:
        """Also pause, if that was put off and a job has come since."""
        listed = self._list()
        if self._owes_pause and not self._is_idle:
            self.pause()
            return self._list()
        return listed

    def _disarm(self, nodes: Nodes) -> None:
        if self._has_triggers:
            self.clear_triggers()
        self.deferred.cancel_reboots(nodes)
        self.deferred.cancel_power_downs(nodes)

    def resume(self, earlier: Settings) -> None:
        cluster = self.cluster
        if STOPPED in earlier and not self.restart.is_complete:
            self.restart.start()
        for name, node in cluster.nodes().items():
            if f"node {name}" in earlier and runtime.is_out_for_a_fault(node):
                cluster.scontrol("update", f"nodename={name}", "State=UNDRAIN")
                self.context.warn(
                    f"undrained node {name}, which this reset drained: {node['Reason']}"
                )
        if cluster.keeps_history and self._cancelled_at:
            cluster.slurmdbd.await_records_briefly()
        existing = runtime.partitions(cluster)
        states = {
            name_of(section): str(values["State"])
            for section, values in earlier.items()
            if kind_of(section) == "partition" and name_of(section) in existing
        }
        state.note_partition_states(cluster.here, states)
        for name, resumed in states.items():
            cluster.scontrol("update", f"partitionname={name}", f"State={resumed}")

    def look(self) -> Workload:
        listed = self._list()
        if self._privileged and not (self._request.spares_jobs or self._request.own_scope):
            settings = commands.SETTINGS if listed or self._request.baseline else ()
            self.cluster.commands.ask_ahead(commands.TRIGGERS, commands.RESERVATIONS, *settings)
        unfinished = [job for job in listed if not job.is_finished]
        self._ending = _ending(listed)
        history = len(listed) - len(unfinished) if listed else self._accounted_jobs()
        if history and self.restart.obstacle:
            history = 0
            goes_anyway = self.restart.only_edits_hinder and self._request.baseline is not None
            if not (self._request.own_scope or goes_anyway):
                self.context.warn(
                    f"finished jobs stay listed for MinJobAge, since {self.restart.obstacle}"
                )
        triggers, running = self.inventory.triggers(), sum(not job.is_waiting for job in unfinished)
        self._has_triggers = bool(triggers)
        return Workload(
            jobs=len(unfinished),
            running=running,
            history=history,
            reservations=len(self.inventory.reservations()),
            triggers=len(triggers),
            on_hosts=len(self._held()),
            obstacle=self._power_down_obstacle() if running else None,
        )

    def _accounted_jobs(self) -> int:
        """Those in a private Slurm's database, where they stay after slurmctld has dropped them."""
        database = self.cluster.own_database
        is_in_scope = self._privileged and not (
            self._request.spares_jobs or self._request.own_scope
        )
        return database.count_jobs() if database and is_in_scope else 0

    def _power_down_obstacle(self) -> str | None:
        """Why a pending power-down cannot be cancelled, if the reset preserves state.

        Any other end state has a cold route, which discards the request with the saved state.
        """
        if self._request.end_state is not EndState.EMPTY:
            return None
        may_be_ordered = self.cluster.conf["SuspendProgram"] and not self._cancelled_at
        return self.deferred.obstacle(self.cluster.nodes()) if may_be_ordered else None

    def _held(self) -> list[str]:
        found = self.cluster.everywhere(jobs.held) if self._privileged else {}
        held = [job for ids in found.values() for job in ids] + self.buffered()
        return [job for job in held if job in self.inventory.seen or not self._request.spares_jobs]

    def buffered(self) -> list[str]:
        """The jobs whose burst buffer has not been torn down yet."""
        if not (self._privileged and self.cluster.conf["BurstBufferType"]):
            return []
        listed = self.cluster.scontrol("show", "burstbuffer")
        return re.findall(r"^ +JobID=(?:\d+_\d+\()?(\d+)", listed, re.M)

    def job_marks(self) -> dict[str, list[Mark]]:
        found = self.cluster.everywhere(jobs.marks, self._privileged, self.inventory.lives())
        only_reserved = self._request.only == "reservations"
        spares_some = self._request.names_jobs and self._request.chosen != frozenset()
        if (only_reserved or spares_some) and any(found.values()):
            # Only slurmctld knows the array or reservation of a job.
            self.inventory.jobs()
        seen, spared = self.inventory.seen, self.inventory.spared

        def completed(mark: Mark) -> Mark:
            if mark.job in seen:
                return mark._replace(user=user_name(seen[mark.job].uid))
            # The request spares an array by its own id, and its tasks have others.
            return mark._replace(job=spared.get(mark.job, mark.job))

        return {
            host: [completed(mark) for mark in marks if mark.job in seen or not only_reserved]
            for host, marks in found.items()
        }

    def cancel(self, are_killed: bool = False) -> None:
        listed = self._list_for_removal()
        self._cancelled_at = self._cancelled_at or time.monotonic()
        self.clear_triggers()
        if unfinished := [job for job in listed if not job.is_finished]:
            to_kill = {} if are_killed else self._ignoring_sigterm(unfinished)
            # Cancel the pending jobs first, so that none starts when a job that it depends on ends.
            waiting = {job.whole for job in unfinished if job.is_waiting}
            self._scancel(waiting)
            seconds = self.context.deadline.remaining()
            counts = self.context.hosts.each(
                killing.kill_jobs, {one: (to_kill[one], seconds) for one in to_kill}
            )
            self.context.processes_killed += sum(counts.values())
            # Let the killed jobs end by themselves: after a scancel, slurmd sleeps for a second.
            killed = {mark.job for marks in to_kill.values() for mark in marks}
            going = [job for job in unfinished if job.state != "COMPLETING"]
            self._scancel({job.whole for job in going if job.id not in killed} - waiting)
            if ending := _ending(listed):
                counts = self.cluster.everywhere(jobs.kill_lingering, ending, seconds)
                self.context.processes_killed += sum(counts.values())
                self._repeat_missed_orders(unfinished)
            return
        self._discard_dead_steps()
        self.delete_reservations()
        if (listed or self._accounted_jobs()) and not self.restart.obstacle and not self._held():
            self.forget_history()

    def _repeat_missed_orders(self, unfinished: list[Listed]) -> None:
        """Have slurmctld send the order to end a job again, if a slurmd has died with it.

        slurmctld would wait a minute or two to do so, but does it at once when it is restarted.
        """
        ids, limit = [job.id for job in unfinished], time.time() - _STUCK_SECONDS
        if self._stuck.issuperset(ids) or not all(job.completing_by(limit) for job in unfinished):
            return
        if self._held() or self._any_script_runs(ids):
            return
        self._stuck.update(ids)
        if not self.restart.obstacle:
            with self.restart.stopped(with_slurmds=False):
                pass

    def _any_script_runs(self, ids: list[str]) -> bool:
        may_run = ids and self.cluster.scripts
        return bool(may_run) and any(self.cluster.everywhere(jobs.any_script_runs, ids).values())

    def _ignoring_sigterm(self, unfinished: list[Listed]) -> dict[str, list[Mark]]:
        """By host, the running jobs that ignore SIGTERM in all their parts and on all nodes."""
        running = [job for job in unfinished if job.state == "RUNNING"]
        found = self.cluster.everywhere(jobs.ignoring_sigterm) if running else {}
        hosts = Counter(mark.job for marks in found.values() for mark in marks)
        heeding = {job.whole for job in running if hosts[job.id] < len(expand(job.nodes))}
        ids = {job.id for job in running if job.whole not in heeding}
        chosen = {host: [mark for mark in found[host] if mark.job in ids] for host in found}
        return {host: marks for host, marks in chosen.items() if marks}

    def delete_reservations(self) -> None:
        """One that a job still uses cannot be deleted."""
        for name in self.inventory.reservations():
            self.cluster.scontrol("delete", f"reservationname={name}")

    def forget_history(self) -> None:
        with self.restart.stopped(with_slurmds=False):
            self.restart.forget_jobs()

    def force_cancel(self, kill: Callable[[], None]) -> None:
        if not self._privileged:
            # Cancel first: with nothing paused, a job's death would start those that depend on it.
            self.cancel()
            kill()
            return
        if self._owes_pause:
            self._list_for_removal()
        # Kill first, slurmstepd included. slurmd then finds nothing to signal or to wait for.
        kill()
        self._discard_dead_steps()
        if self.cluster.scripts:
            self._get_past_scripts()
        self.cancel(are_killed=True)

    def _get_past_scripts(self) -> None:
        """Drop the jobs if a Prolog or Epilog holds one up. If that is barred, do not wait long."""
        self._ending = _ending(self.inventory.jobs())
        if not self._any_script_runs(self._ending):
            return
        if not self._obstacle_to_dropping():
            self.record_ends()
            self.require_recorded_ends()
            with self.restart.stopped(with_slurmds=True):
                self.drop_jobs()
        # A test run that spares jobs keeps waiting, since a purge would drop those too.
        elif self._has_waited_long() and not (self._request.own_scope or self._request.names_jobs):
            raise ResetFailed(str(self._delay()))

    def _has_waited_long(self) -> bool:
        return bool(self._cancelled_at) and time.monotonic() - self._cancelled_at > _SCRIPT_SECONDS

    def _obstacle_to_dropping(self) -> str | None:
        unseen = self.context.hosts.uninspected
        return f"{min(unseen)} was not inspected" if unseen else self.restart.obstacle

    def delays(self) -> list[Problem]:
        """Why the jobs may not have gone, if the last look found some that are still ending."""
        # In the scope `own` every problem becomes a warning, so do not report an ordinary wait.
        is_early = self._request.own_scope and not self._has_waited_long()
        is_stuck = self._stuck.intersection(self._ending) and self.restart.obstacle
        is_held = is_stuck or (self._cancelled_at and self._ending and self.cluster.scripts)
        return [self._delay()] if is_held and not is_early else []

    def _delay(self) -> Problem:
        advice = "--strategy fast-kill cuts that short"
        if obstacle := self._obstacle_to_dropping():
            advice = (
                f"that cannot be cut short, since {obstacle}; wait for it with --strategy qdel "
                "and a long --timeout, or reset all jobs with --strategy fast-kill or wipe"
            )
        causes = [*self.cluster.scripts, "KillWait"]
        if self._ending[0] in self._stuck:
            missed = "a slurmd that has missed the order to end it, for up to two minutes"
            # The other causes are ruled out only if every host's steps and scripts could be seen.
            has_seen_all = self._privileged and not self.context.hosts.uninspected
            causes = [missed] if has_seen_all else [*causes, missed]
        waits = f"still completing, and Slurm may be waiting for {' or '.join(causes)}"
        return Problem(f"job {self._ending[0]}", f"{waits}; {advice}", passing=True)

    def record_ends(self, seconds: float = _RECORDING_SECONDS) -> None:
        """Have a site's slurmdbd record the jobs' ends before they are dropped.

        It would otherwise list them as running for ever.
        """
        self.clear_triggers()
        if not self.cluster.keeps_history:
            return
        below = int(runtime.controller(self.cluster)["NEXT_JOB_ID"])
        if unfinished := [job for job in self.inventory.jobs() if not job.is_finished]:
            # With no slurmd, no Epilog runs, and no job starts in the place of another.
            self.context.remember({STOPPED: {"slurmd": "running"}})
            self.restart.stop_slurmds()
        # What this misses is ended after the restart, as a runaway job.
        with suppress(ResetFailed), self.context.deadline.limited(seconds):
            waiting = {job.whole for job in unfinished if job.is_waiting}
            self._scancel(waiting)
            self._scancel({job.whole for job in unfinished} - waiting)
            self.cluster.slurmdbd.await_records()
            self.restart.ends_recorded_below = below

    def require_recorded_ends(self) -> None:
        """Beside older runaway jobs, only slurmctld can end ours, however long that takes.

        sacctmgr would end them all, and alter history that is not ours.
        """
        if not (older := self.restart.older_runaway()):
            return
        cause = "it did not finish in time"
        try:
            self.restart.start()
            self.record_ends(self.context.deadline.remaining())
        except ResetFailed as error:
            cause = str(error)
        if not self.restart.ends_recorded_below:
            raise ResetFailed(
                "will not drop the jobs, since sacctmgr cannot end their records without altering "
                f"older runaway jobs, such as job {older}, and slurmctld could not: {cause}\n  "
                "if its state is damaged, start `slurmctld -i`, and end them all with "
                "`sacctmgr show runawayjobs`"
            )

    def drop_jobs(self) -> None:
        """Delete the saved jobs and the spools. slurmctld and every slurmd must be stopped."""
        self.restart.note_dropped_jobs()
        self.restart.forget_jobs()
        self.cluster.everywhere(state.clear_spools)

    def clear_triggers(self) -> None:
        """Delete the triggers. Call it before the jobs are removed, which would fire them."""
        for number in self.inventory.triggers():
            self.cluster.ask("strigger", "--clear", f"--id={number}", check=False)

    def _discard_dead_steps(self) -> None:
        if self._privileged and self._held():
            self.cluster.everywhere(jobs.discard_dead)

    def _scancel(self, wholes: set[str]) -> None:
        """The newest go first, since they may depend on older ones."""
        ids = sorted(wholes, key=int, reverse=True)
        # Otherwise a burst buffer is staged out, and its job stays for ever if that fails.
        scancel = ["scancel", *(["--hurry"] if self.cluster.conf["BurstBufferType"] else [])]
        for start in range(0, len(ids), _IDS_AT_ONCE):
            # Ignore scancel's exit code: it fails for a job that has just ended. The next listing
            # shows the result.
            self.cluster.ask(*scancel, *ids[start : start + _IDS_AT_ONCE], check=False)


def _ending(listed: list[Listed]) -> list[str]:
    return [job.id for job in listed if job.state == "COMPLETING"]


class DeferredActions:
    def __init__(self, cluster: SlurmCluster, listing: Inventory, restart: Restart) -> None:
        self._cluster, self._listing, self._restart = cluster, listing, restart
        self._context = cluster.context

    def cancel_reboots(self, nodes: Nodes) -> None:
        for name in self._flagged(nodes, "REBOOT_REQUESTED"):
            self._cluster.scontrol("cancel_reboot", name)
            self._context.warn(
                f"cancelled the pending reboot of node {name}, which this reset would set off"
            )

    def cancel_power_downs(self, nodes: Nodes) -> None:
        """Cancel pending power-downs.

        No command does that, so slurmctld is restarted without its saved state of the nodes.
        """
        if obstacle := self.obstacle(nodes):
            raise ResetFailed(obstacle)
        if not (waiting := self._awaiting_power_down(nodes)):
            return
        for name in waiting:
            if nodes[name].get("Reason") == _DRAINED_FOR_POWER:
                self._cluster.scontrol("update", f"nodename={name}", "State=UNDRAIN")
        with self._restart.stopped(with_slurmds=False):
            state.forget(self._cluster.here, ["node_state"])
        self._context.warn(
            f"cancelled the pending power-down of {', '.join(waiting)}, "
            "which this reset would set off"
        )

    def obstacle(self, nodes: Nodes) -> str | None:
        """Why a power-down that the removal would set off cannot be cancelled."""
        if not (waiting := self._awaiting_power_down(nodes)):
            return None
        cause = self._restart.obstacle
        in_file = {node.name for node in self._cluster.conf.nodes()}
        for name, node in nodes.items():
            if name not in in_file or (runtime.is_powered_down(node) and name not in waiting):
                cause = cause or f"that would lose the state of node {name}"
        return cause and (
            f"node {waiting[0]} will be powered down once its jobs end; only a restart of "
            f"slurmctld cancels that, and {cause}; cancel those jobs yourself, or use "
            "--strategy wipe"
        )

    def _awaiting_power_down(self, nodes: Nodes) -> list[str]:
        # On a shared cluster the site asked for this action, so a test's jobs must not delay it.
        if self._context.request.own_scope:
            return []
        return [name for name in self._flagged(nodes, "POWER_DOWN") if runtime.is_busy(nodes[name])]

    def _flagged(self, nodes: Nodes, flag: str) -> list[str]:
        """In a narrowed scope, only the nodes that run one of its jobs."""
        found = [name for name, node in nodes.items() if flag in runtime.flags(node)]
        if not (found and self._context.request.spares_jobs):
            return found
        running = [job for job in self._listing.jobs() if not job.is_finished]
        used = {name for job in running for name in expand(job.nodes)}
        return [name for name in found if name in used]
