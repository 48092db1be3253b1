"""Removes jobs and reservations without crashing the server, and without a mail for each.

A request that names several jobs crashes the server if the last of them has gone. So jobs are
deleted one to a request, unless they were listed within `_jobs_cannot_vanish`.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress

from pbsreset.plugin import Session, Site
from pbsreset.schedulers.openpbs import datastore
from pbsreset.schedulers.openpbs.cluster import Cluster
from pbsreset.schedulers.openpbs.connection import Rejected
from pbsreset.schedulers.openpbs.deleter import Deleter, Refusals
from pbsreset.schedulers.openpbs.inventory import Group, Inventory
from pbsreset.schedulers.openpbs.onhost import jobs
from pbsreset.schedulers.openpbs.server import FORCE, Server

_RESIGNAL_SECONDS = 20.0
# With a duration of 0 there is no history, and a short one can end at any moment.
_LASTING_HISTORY = {"job_history_enable": "True", "job_history_duration": None}
# The counts from which the shortcuts pay for themselves: see docs/benchmark.md.
_UNSYNCED_FROM = 200
_LISTS_FROM = 500
_MOM_RESTART_FROM = 400
# So many are deleted in the second that a new MoM needs at least.
_MOST_BEFORE_GREETING = 1500


class Removal:
    def __init__(
        self, session: Session, site: Site, server: Server, inventory: Inventory, cluster: Cluster
    ) -> None:
        self._session = session
        self._site = site
        self._server = server
        self._inventory = inventory
        self._cluster = cluster
        self._delete = Deleter(session, server)
        self._signal_after: dict[str, float] = {}
        self._missing: set[str] = set()

    def close(self) -> None:
        self._delete.close()

    def cancel(self) -> None:
        groups = self._inventory.groups()
        # Waiting jobs go first, or the end of a running one would release its dependents.
        for group in filter(lambda group: not group.on_a_host, groups):
            self._delete.singly(group.owner, group.ids, "deletehist")
        if not any(group.on_a_host for group in groups):
            self._delete_reservations()
            return
        if self._signal_after:
            self._wake_moms()
        # A request for a job that its MoM has lost hangs. One that is on its way gets a round.
        missed_before, self._missing = self._missing, self._inventory.missing_on_hosts(groups)
        self._delete.singly("root", sorted(self._missing & missed_before), FORCE)
        due = any(self._to_signal(group) for group in groups if group.plainly_running)
        if due and (self._site.privileged or not self._differing(_LASTING_HISTORY)):
            # Singly, each running job would wait for its MoM's answer.
            with self._jobs_cannot_vanish():
                groups = self._inventory.groups()
                for group in filter(lambda group: group.plainly_running, groups):
                    self._signal(group, self._delete.together, "")
            groups = [group for group in groups if not group.plainly_running]
        for group in filter(lambda group: group.on_a_host, groups):
            self._signal(group, self._delete.singly, "deletehist")

    def force_cancel(self, kill: Callable[[], None], shortcuts: bool) -> None:
        if self._session.request.spares_jobs:
            # Mail can only be silenced for everybody, and the other jobs go on.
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
            if shortcuts and sum(len(group.ids) for group in groups) >= _UNSYNCED_FROM:
                stack.enter_context(datastore.unsynced_commits(self._session))
            if groups:
                stack.enter_context(self._changed({"mailer": "/bin/true"}))
            # With history on, forcing out a job that holds back a runone group crashes the server.
            self._force_waiting([group for group in groups if group.awaits_another], in_lists)
            self._force_off_hosts([group for group in groups if group.on_a_host], kill, shortcuts)
            rest = [group for group in groups if not (group.on_a_host or group.awaits_another)]
            self._force_waiting(rest, in_lists)
        self._delete_reservations()

    def _force_waiting(self, groups: list[Group], in_lists: bool) -> None:
        for group in groups:
            together = in_lists and group.plainly_waiting
            delete = self._delete.together if together else self._delete.singly
            delete(group.owner, group.ids, "forcedeletehist")

    def _force_off_hosts(
        self, active: list[Group], kill: Callable[[], None], shortcuts: bool
    ) -> None:
        running = sum(len(group.ids) * max(1, group.subjobs_running) for group in active)
        if not shortcuts or running < _MOM_RESTART_FROM or self._session.hosts.uninspected:
            kill()
            # Only a manager's forced delete does not wait for the MoM.
            self._delete.singly("root", [job for group in active for job in group.ids], FORCE)
            return
        # A MoM scans every process for each job that ends. A new, empty one is quicker.
        self._cluster.stop_moms(kill)
        # A scheduling cycle may have started more.
        active = [group for group in self._inventory.groups() if group.on_a_host]
        # Should the new MoM greet early, it denies knowing the jobs that are left. The server then
        # drops a running one without an end record, and keeps asking about any other for a minute.
        last = [one for one in active if one.known_to_run and running <= _MOST_BEFORE_GREETING]
        self._force_as_owners([group for group in active if group not in last])
        with self._cluster.starting_empty_moms():
            self._force_as_owners(last)

    def _force_as_owners(self, groups: list[Group]) -> None:
        for group in groups:
            self._delete.singly(group.owner, group.ids, FORCE)

    def _delete_reservations(self) -> None:
        """Only after their jobs: otherwise the server looks again in 30 seconds."""
        for name, owner in self._inventory.reservations().items():
            self._delete.singly(owner, [name], "", "reservation")

    def _wake_moms(self) -> None:
        """A MoM that saw a job's shell end before its children looks again only 10 s later.

        The null signal makes it look at once, and runs no hook.
        """
        for job in self._inventory.deserted():
            with suppress(Rejected):
                self._server.request(f"signal job {job}", "signal", job, "0")

    def _to_signal(self, group: Group) -> list[str]:
        """Each delete signals the job again, so one that was accepted is seldom repeated."""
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
        """With history on, a job that ends between a listing and a request still exists."""
        return self._changed(_LASTING_HISTORY)

    def _differing(self, wanted: Mapping[str, str | None]) -> dict[str, str | None]:
        """The present value of each of these server attributes that has another."""
        present = self._server.attributes(*wanted)
        return {name: present.get(name) for name in wanted if present.get(name) != wanted[name]}

    @contextmanager
    def _changed(self, wanted: Mapping[str, str | None]) -> Iterator[None]:
        """If the block fails, the core puts the values back from the journal."""
        if earlier := self._differing(wanted):
            self._session.remember({"server": earlier})
        self._server.assign("server", {name: wanted[name] for name in earlier})
        yield
        self._server.assign("server", earlier)
