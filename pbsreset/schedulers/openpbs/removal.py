"""Removes jobs and reservations without crashing the server, and without a mail for each.

A request that names several jobs crashes the server if the last of them has gone. So jobs are
deleted one to a request, unless they were listed within `_jobs_cannot_vanish`.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress

from pbsreset.plugin import Mark, Refused, ResetFailed, SchedulerError, Settings, SiteFacts
from pbsreset.schedulers.openpbs import datastore, nodes, pausing, restart_risks
from pbsreset.schedulers.openpbs.cluster import PbsCluster
from pbsreset.schedulers.openpbs.deleter import Deleter, Refusals
from pbsreset.schedulers.openpbs.inventory import Group, Inventory
from pbsreset.schedulers.openpbs.onhost import jobs, scripts
from pbsreset.schedulers.openpbs.server import FORCE
from pbsreset.toolkit.worker import Rejected

# Each delete signals the job again, so one that was accepted is repeated only after this long.
_RESIGNAL_SECONDS = 20.0
# Also unset the duration: 0 means no history, and a short one can end at any moment.
_LASTING_HISTORY = {"job_history_enable": "True", "job_history_duration": None}
# The counts from which the shortcuts pay for themselves: see docs/benchmark.md.
_UNSYNCED_FROM = 200
_LISTS_FROM = 500
_MOM_RESTART_FROM = 400
# A running job is saved as it changes state, and then deleted: each is a commit.
_RUNNING_COMMITS = 2
# This many running jobs can be deleted in the second that a new MoM takes to greet the server.
_MOST_BEFORE_GREETING = 1500


class Removal:
    def __init__(self, cluster: PbsCluster, site: SiteFacts, shortcuts: bool) -> None:
        """`shortcuts` allows what goes around PBS's documented interfaces."""
        self._cluster, self._site, self._shortcuts = cluster, site, shortcuts
        self._context, self._server = cluster.context, cluster.server
        self._inventory = Inventory(cluster, site)
        self._delete = Deleter(cluster)
        self._signal_after: dict[str, float] = {}
        self._missing: set[str] = set()
        self._is_paused = False
        self.look = self._inventory.workload
        self.close = self._delete.close

    def job_marks(self) -> dict[str, list[Mark]]:
        found = self._inventory.marks()
        has_scripts = any(one.processes for marks in found.values() for one in marks)
        # Note the nodes before such a hook is killed. It may have been disabled in mid-run.
        if self._is_paused and has_scripts:
            with suppress(SchedulerError):
                if any(self._cluster.everywhere(scripts.runs_starting_hook).values()):
                    nodes.remember_for_kill(self._cluster, hook_is_running=True)
        return found

    def pause(self) -> None:
        pausing.pause(self._cluster)
        self._is_paused = True

    def resume(self, earlier: Settings) -> None:
        self._is_paused = False
        pausing.put_back(self._cluster, earlier)

    def cancel(self) -> None:
        groups = self._inventory.groups()
        # Delete waiting jobs first, or the end of a running one would release its dependents.
        for group in filter(lambda group: not group.on_a_host, groups):
            self._delete.singly(group.owner, group.ids, "deletehist")
        if not any(group.on_a_host for group in groups):
            self._delete_reservations()
            return
        if self._signal_after:
            self._wake_moms()
        # Force-delete only jobs that were missing on their MoM at two polls in a row. An ordinary
        # delete of such a job hangs.
        missed_before, self._missing = self._missing, self._inventory.missing_on_hosts(groups)
        self._delete.singly("root", sorted(self._missing & missed_before), FORCE)
        due = any(self._to_signal(group) for group in groups if group.plainly_running)
        if due and (self._site.privileged or not self._differing(_LASTING_HISTORY)):
            # Delete running jobs in lists: singly, each would wait for its MoM's answer.
            with self._jobs_cannot_vanish():
                groups = self._inventory.groups()
                for group in filter(lambda group: group.plainly_running, groups):
                    self._signal(group, self._delete.together, "")
            groups = [group for group in groups if not group.plainly_running]
        for group in filter(lambda group: group.on_a_host, groups):
            self._signal(group, self._delete.singly, "deletehist")

    def force_cancel(self, kill: Callable[[], None]) -> None:
        if self._context.request.spares_jobs:
            # Kill, then delete the ordinary way, since mail can only be silenced for all users.
            kill()
            asked_before = set(self._signal_after)
            self.cancel()
            for group in self._inventory.groups() if asked_before else []:
                self._delete.singly(group.owner, list(asked_before & set(group.ids)), FORCE)
            return
        with ExitStack() as stack:
            if in_lists := self._inventory.waiting() >= _LISTS_FROM:
                stack.enter_context(self._jobs_cannot_vanish())
            groups = self._inventory.groups()
            commits = sum(
                len(one.ids) * (_RUNNING_COMMITS if one.on_a_host else 1) for one in groups
            )
            if self._shortcuts and commits >= _UNSYNCED_FROM:
                stack.enter_context(datastore.unsynced_commits(self._cluster))
            if groups:
                stack.enter_context(self._without_mail(groups))
            # Delete dependent jobs first. With history on, forcing out a job that holds back a
            # runone group crashes the server.
            self._force_waiting([group for group in groups if group.awaits_another], in_lists)
            self._force_off_hosts([group for group in groups if group.on_a_host], kill)
            rest = [group for group in groups if not (group.on_a_host or group.awaits_another)]
            self._force_waiting(rest, in_lists)
        self._delete_reservations()

    def release_clients(self) -> None:
        """Force out the jobs that a qsub waits for. It would wait for ever for a dropped one."""
        if ids := list(self._server.blocking_jobs()):
            with self._without_mail([]):
                self._delete.singly("root", ids, FORCE)

    def drop_records(self) -> list[str]:
        """Replace the MoMs with empty ones, unless they also hold jobs that are out of scope."""
        held = self._context.hosts.everywhere(jobs.held, None)
        records = [f"{job} on {host}" for host in held for job in held[host]]
        if not records or len(records) > self.look().on_hosts:
            return []
        kept = f"a record of job {', '.join(records[:5])}"
        unread = restart_risks.unread_files(self._cluster, "pbs_mom")
        if risk := unread[0] if unread else restart_risks.lost_vnode(self._cluster):
            raise ResetFailed(
                f"pbs_mom keeps {kept} until it is restarted, but {risk}\n"
                "  --strategy purge restarts it all the same"
            )
        self._stop_moms(kill=lambda: None)
        with self._cluster.starting_empty_moms():
            return [f"restarted pbs_mom, which kept {kept}"]

    def _force_waiting(self, groups: list[Group], in_lists: bool) -> None:
        for group in groups:
            together = in_lists and group.plainly_waiting
            delete = self._delete.together if together else self._delete.singly
            delete(group.owner, group.ids, "forcedeletehist")

    def _force_off_hosts(self, active: list[Group], kill: Callable[[], None]) -> None:
        running = sum(len(group.ids) * max(1, group.subjobs_running) for group in active)
        if running < _MOM_RESTART_FROM or not self._may_restart_moms():
            kill()
            # Delete as root, since only a manager's forced delete does not wait for the MoM.
            self._delete.singly("root", [job for group in active for job in group.ids], FORCE)
            return
        # Replace the MoMs with empty ones: a live one scans every process for each job that ends.
        self._stop_moms(kill)
        # List the jobs again, since a scheduling cycle may have started more.
        active = [group for group in self._inventory.groups() if group.on_a_host]
        # Leave only running jobs for while the MoMs start. If a MoM greets early, the server
        # just drops those, but would keep asking it about any other job for a minute.
        last = [one for one in active if one.known_to_run and running <= _MOST_BEFORE_GREETING]
        self._force_as_owners([group for group in active if group not in last])
        with self._cluster.starting_empty_moms():
            self._force_as_owners(last)

    def _may_restart_moms(self) -> bool:
        if not self._shortcuts:
            return False
        try:
            self._cluster.check_restart(["pbs_mom"])
        except Refused:
            return False
        if self._context.hosts.uninspected:
            return False
        if risks := restart_risks.find(self._cluster, "pbs_mom"):
            self._context.warn(f"did not restart pbs_mom: {risks[0]}")
        return not risks

    def _stop_moms(self, kill: Callable[[], None]) -> None:
        nodes.remember_for_restart(self._cluster)
        self._cluster.stop_moms(kill)

    def _force_as_owners(self, groups: list[Group]) -> None:
        for group in groups:
            self._delete.singly(group.owner, group.ids, FORCE)

    def _delete_reservations(self) -> None:
        """Call it once their jobs have gone, or the server takes 30 seconds to look again."""
        for name, owner in self._inventory.reservations().items():
            self._delete.singly(owner, [name], "", "reservation")

    def _wake_moms(self) -> None:
        """Send signal 0 to jobs with no process left, or their MoM takes 10 s to notice."""
        for job in self._inventory.deserted():
            with suppress(Rejected):
                self._server.request(f"signal job {job}", "signal", job, "0")

    def _to_signal(self, group: Group) -> list[str]:
        due = [job for job in group.ids if self._signal_after.get(job, 0) < time.monotonic()]
        missing = set(map(jobs.number, self._missing))
        return [job for job in due if jobs.number(job) not in missing]

    def _signal(
        self, group: Group, delete: Callable[[str, list[str], str], Refusals], extend: str
    ) -> None:
        ids = self._to_signal(group)
        accepted = set(ids) - delete(group.owner, ids, extend).keys()
        self._signal_after |= dict.fromkeys(accepted, time.monotonic() + _RESIGNAL_SECONDS)

    def _jobs_cannot_vanish(self) -> AbstractContextManager[None]:
        """Switch history on, so that a job that ends after it was listed still exists."""
        return self._changed(_LASTING_HISTORY)

    def _without_mail(self, groups: list[Group]) -> AbstractContextManager[None]:
        # List all attributes, since asking for one that a release lacks is an error.
        if "mailer" in self._server.attributes():
            return self._changed({"mailer": "/bin/true"})
        if any(group.on_a_host and group.owner != "root" for group in groups):
            self._context.warn("this PBS has no `mailer` to switch off, so owners may get mail")
        return nullcontext()

    def _differing(self, wanted: Mapping[str, str | None]) -> dict[str, str | None]:
        """The present value of each of these server attributes that has another."""
        present = self._server.attributes(*wanted)
        return {name: present.get(name) for name in wanted if present.get(name) != wanted[name]}

    @contextmanager
    def _changed(self, wanted: Mapping[str, str | None]) -> Iterator[None]:
        """If the block fails, the core puts the values back from the journal."""
        if earlier := self._differing(wanted):
            self._context.remember({"server": earlier})
        self._server.assign("server", {name: wanted[name] for name in earlier})
        yield
        self._server.assign("server", earlier)
