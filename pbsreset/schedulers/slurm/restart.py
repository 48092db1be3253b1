"""Has slurmctld forget its jobs. No command does that, so it is stopped and its state is cut."""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property

from pbsreset.plugin import Configuration, Refused, ResetFailed, SchedulerError, TimedOut
from pbsreset.schedulers.slurm import commands, runtime
from pbsreset.schedulers.slurm.cluster import SlurmCluster
from pbsreset.schedulers.slurm.onhost import ages, edits, jobs, layout, state
from pbsreset.schedulers.slurm.onhost.layout import CONTROLLER
from pbsreset.schedulers.slurm.reports import REPORT_SECONDS, Reports

_SETTINGS, _NEXT_JOB = "settings before the restart", "next job"
_RUNAWAYS = "slurmdbd has missed the end of jobs"
# How long a cold route waits to read slurmctld's settings, since it may hang.
_ASKING_SECONDS = 5.0


class Restart:
    def __init__(self, cluster: SlurmCluster) -> None:
        self._cluster, self._context = cluster, cluster.context
        self.reports = Reports(cluster)
        self._has_forgotten = self._has_stopped_slurmds = False
        self.is_complete = False
        """Whether this run has started the daemons, and not stopped them since."""
        self._of_old_home: Configuration | None = None
        self.ends_recorded_below = 0
        """slurmdbd has heard of the end of every job with a lower number."""
        self.only_edits_hinder = False
        """Whether the obstacle is one that a return to a baseline removes."""

    @cached_property
    def obstacle(self) -> str | None:
        """Why slurmctld must not be restarted by this reset."""
        site, request = self._cluster.site, self._context.request
        if request.spares_jobs or request.own_scope or not site.privileged:
            return "Slurm can only forget all jobs at once"
        if site.failover or not site.server_is_here:
            return "slurmctld does not run on this host alone"
        for key in ("SlurmctldPrimaryOffProg", "SlurmctldPrimaryOnProg"):
            if self._cluster.conf[key]:
                return f"a restart would run {key}"
        is_edited = runtime.controller(self._cluster).get("HASH_VAL") != "Match"
        if not state.can_forget_jobs(self._cluster.here):
            return "this Slurm saves its jobs in an unknown form"
        try:
            self._cluster.check_restart([CONTROLLER])
        except Refused as refusal:
            return str(refusal)
        if edited := [self._cluster.conf.path] if is_edited else edits.unread(self._cluster.here):
            self.only_edits_hinder = True
            return f"a restart would put changes in {', '.join(edited)} into force"
        return None

    @contextmanager
    def stopped(self, with_slurmds: bool) -> Iterator[None]:
        with nullcontext() if with_slurmds else self.reports.prepared():
            try:
                self.stop(with_slurmds)
                yield
            finally:
                with self._context.deadline.tidying():
                    self.start()

    def stop(self, with_slurmds: bool) -> None:
        cluster, context = self._cluster, self._context
        settings = runtime.controller(cluster)
        context.keep_fact(_NEXT_JOB, int(settings["NEXT_JOB_ID"]))
        context.keep_fact(
            _SETTINGS, context.fact(_SETTINGS, Configuration) or runtime.read(cluster, settings)
        )
        self.is_complete = False
        if with_slurmds:
            # End them first: slurmctld waits for their answers as it stops, unless they are gone.
            self.stop_slurmds()
        # On SIGTERM it saves its state, which may otherwise be five seconds old.
        cluster.stop([CONTROLLER], {CONTROLLER: signal.SIGTERM})

    def stop_slurmds(self) -> None:
        self._has_stopped_slurmds = True
        self._cluster.stop_on(self._cluster.everywhere(layout.slurmds))
        if self._cluster.scripts:
            self._cluster.everywhere(jobs.kill_scripts, self._context.deadline.remaining())

    def forget_jobs(self) -> None:
        state.forget_jobs(self._cluster.here, self._context.fact(_NEXT_JOB, int) or 0)
        self._has_forgotten = True
        if database := self._cluster.own_database:
            state.forget(self._cluster.here, state.ACCOUNTING)
            database.forget_jobs()
        elif self._cluster.has_database:
            self._context.warn("slurmdbd's job history remains")

    def note_dropped_jobs(self) -> None:
        """Journal that slurmdbd may get runaway jobs, unless every job's end was recorded."""
        if self._cluster.keeps_history:
            recorded = self.ends_recorded_below
            if not recorded or state.next_job(self._cluster.here) > recorded:
                self._note_runaways(ages.traces(self._cluster.here, self._held()))

    def older_runaway(self) -> str | None:
        """One in a site's slurmdbd, if it also lacks the end of jobs that are to be dropped."""
        cluster, unfinished = self._cluster, dict[str, int]()
        # sacct would wait for minutes for a slurmdbd that is frozen.
        if cluster.keeps_history and not (self.ends_recorded_below or cluster.slurmdbd.problems()):
            with suppress(SchedulerError):
                unfinished = cluster.slurmdbd.unfinished_jobs(state.next_job(cluster.here))
        older = ages.traces(cluster.here, self._held()).strangers(unfinished) if unfinished else []
        return older[0] if older and unfinished.keys() - older else None

    def _note_runaways(self, traces: ages.Traces) -> None:
        """Add to what an interrupted reset has journalled, since it may have removed the files."""
        old = self._context.fact(_RUNAWAYS, ages.Traces) or ages.Traces([], [], [])
        both = [old.jobs + traces.jobs, old.times + traces.times, old.saved_at + traces.saved_at]
        self._context.keep_fact(_RUNAWAYS, both)

    def _held(self) -> list[str]:
        return [job for found in self._cluster.everywhere(jobs.held).values() for job in found]

    def note_settings(self) -> None:
        """Journal the settings before a cold route's first stop.

        slurmctld loses them whenever it starts again on the old home: after going back, or after
        an interrupt that came before the home was replaced.
        """
        if self._of_old_home is None:
            self._of_old_home = self._context.fact(_SETTINGS, Configuration) or {}
            with suppress(ResetFailed), self._context.deadline.limited(_ASKING_SECONDS):
                self._of_old_home = self._of_old_home or runtime.read(self._cluster)
            self.return_to_noted_settings()

    def return_to_noted_settings(self) -> None:
        self._context.keep_fact(_SETTINGS, self._of_old_home)

    def abandon_settings(self) -> None:
        """Forget the journalled settings, for a route that is meant to end with others."""
        self._context.keep_fact(_SETTINGS, None)

    def start(self) -> list[str]:
        """Start what is not running, and give back what a restart loses, such as node weights."""
        cluster = self._cluster
        cluster.commands.require_files()
        is_strict = cluster.has_database and cluster.site.version >= "25.05"
        if is_strict and cluster.site.server_is_here and not cluster.has_controller():
            state.allow_missing_files(cluster.here)
        unsaved = {}
        if cluster.site.server_is_here and not (self._has_forgotten or cluster.has_controller()):
            unsaved = state.unsaved_partition_states(cluster.here)
            held = self._held()
            traces = ages.traces(cluster.here, held) if cluster.keeps_history else None
            if state.skip_lost_numbers(cluster.here, held) and traces:
                self._note_runaways(traces)
        nodes = cluster.unlisted.listed
        if done := cluster.revive():
            self.reports.wait(nodes)
        for name in unsaved.keys() & runtime.partitions(cluster).keys() if unsaved else ():
            cluster.scontrol("update", f"partitionname={name}", f"State={unsaved[name]}")
        if self._has_forgotten and self._has_stopped_slurmds:
            self._await_free_nodes()
        if earlier := self._context.fact(_SETTINGS, Configuration):
            self._put_back(earlier)
            self.abandon_settings()
        elif cluster.site.server_is_here:
            for name, node in cluster.nodes().items():
                if runtime.is_lost(node):
                    cluster.resume_node(name)
                    done.append(f"resumed node {name}, which was down ({node['Reason']})")
        if cluster.keeps_history and (dropped := self._context.fact(_RUNAWAYS, ages.Traces)):
            cluster.slurmdbd.end_runaways(dropped)
            self._context.keep_fact(_RUNAWAYS, None)
        self.is_complete = True
        if self.only_edits_hinder and done:
            # Query again, since the new slurmctld has read the files.
            self.only_edits_hinder = False
            del self.obstacle
        return done

    def _put_back(self, earlier: Configuration) -> None:
        conf = self._cluster.conf
        self._cluster.commands.ask_ahead(*commands.SETTINGS)
        in_files = {f"partition {name}" for name in conf.partitions}
        in_files |= {f"node {node.name}" for node in conf.nodes()}
        present = runtime.read(self._cluster)
        # A restart adds only what slurm.conf defines. Any other new partition or node was made by
        # somebody after a reset was killed here, so it stays.
        earlier = {name: one for name, one in present.items() if name not in in_files} | earlier
        if runtime.losses(earlier, present):
            complaints = runtime.put_back(self._cluster, earlier, present)
            # Read again, since scontrol may accept a value and not set it.
            for line in [*runtime.losses(earlier, runtime.read(self._cluster)), *complaints]:
                self._context.warn(f"the restart of slurmctld lost a setting: {line}")

    def _await_free_nodes(self) -> None:
        """Wait until no node is busy. slurmctld shows the old state until a new slurmd reports."""
        deadline = self._context.deadline
        with suppress(TimedOut), deadline.limited(REPORT_SECONDS):
            for _ in deadline.poll("the nodes to report"):
                if not any(map(runtime.is_busy, self._cluster.nodes().values())):
                    return
