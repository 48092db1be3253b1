"""Deletes jobs and reservations without crashing the server, and without a mail for each.

A request that names several jobs crashes the server if the last of them has gone, so jobs are
deleted one to a request, over connections that stay open. The one exception is `_delete_together`.
The server mails a job's owner unless the owner deletes it, and its switch against that cannot be
turned back, so jobs are deleted in their owner's name wherever that works.
"""

import os
import pwd
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from pbsreset.plugin import SchedulerError, Session, Site
from pbsreset.schedulers.openpbs import datastore
from pbsreset.schedulers.openpbs.cluster import Cluster
from pbsreset.schedulers.openpbs.connection import Rejected
from pbsreset.schedulers.openpbs.inventory import Group, Inventory
from pbsreset.schedulers.openpbs.server import FORCE, Server

Refusals = dict[str, int]

_NOT_PERMITTED = 15007
_RESIGNAL_SECONDS = 20.0
_IDS_PER_REQUEST = 1000
# Each owner costs a connection. The jobs of the others are deleted by root.
_MOST_OWNERS = 16
# The counts from which the shortcuts pay for themselves: see docs/benchmark.md.
_UNSYNCED_FROM = 200
_MOM_RESTART_FROM = 300


class Removal:
    def __init__(
        self, session: Session, site: Site, server: Server, inventory: Inventory, cluster: Cluster
    ) -> None:
        self._session = session
        self._site = site
        self._server = server
        self._inventory = inventory
        self._cluster = cluster
        self._owners: dict[str, Server] = {}
        self._signal_after: dict[str, float] = {}

    def close(self) -> None:
        for connection in self._owners.values():
            if connection is not self._server:
                connection.close()

    def cancel(self) -> None:
        groups = self._inventory.groups()
        # Waiting jobs go first, or the end of a running one would release its dependents.
        self._delete([group for group in groups if not group.on_a_host], "deletehist")
        if not any(group.on_a_host for group in groups):
            self._delete_reservations()
            return
        if self._signal_after:
            self._wake_moms()
        # With history on, a job that ends between a listing and a request still exists.
        lists_are_safe = self._site.privileged or self._server.keeps_history()
        if lists_are_safe and any(self._to_signal(one) for one in groups if one.plainly_running):
            with self._changed("job_history_enable", "True"):
                groups = self._inventory.groups()
                for group in filter(lambda group: group.plainly_running, groups):
                    self._signal(group, self._delete_together)
            groups = [group for group in groups if not group.plainly_running]
        for group in filter(lambda group: group.on_a_host, groups):
            self._signal(group, lambda owner, ids: self._delete_as(owner, "job", ids, "deletehist"))

    def force_cancel(self, kill: Callable[[], None], shortcuts: bool) -> None:
        if self._session.request.spares_jobs:
            # Mail can only be silenced for everybody, and the other jobs go on.
            kill()
            asked_before = set(self._signal_after)
            self.cancel()
            for group in self._inventory.groups() if asked_before else []:
                self._delete_as(group.owner, "job", list(asked_before & set(group.ids)), FORCE)
            return
        groups = self._inventory.groups()
        active = [group for group in groups if group.on_a_host]
        running = sum(len(group.ids) * max(1, group.subjobs_running) for group in active)
        with ExitStack() as stack:
            if shortcuts and sum(len(group.ids) for group in groups) >= _UNSYNCED_FROM:
                stack.enter_context(datastore.unsynced_commits(self._session))
            if active:
                stack.enter_context(self._changed("mailer", "/bin/true"))
            hosts = self._session.hosts
            if shortcuts and running >= _MOM_RESTART_FROM and not hosts.uninspected:
                with self._cluster.without_moms(kill):
                    self._delete(active, FORCE)
            else:
                kill()
                # Only a manager's forced delete does not wait for the MoM.
                ids = [job for group in active for job in group.ids]
                self._delete_over(self._server, "job", ids, FORCE)
            self._delete([group for group in groups if not group.on_a_host], "forcedeletehist")
        self._delete_reservations()

    def _delete(self, groups: list[Group], extend: str) -> None:
        for group in groups:
            self._delete_as(group.owner, "job", group.ids, extend)

    def _delete_reservations(self) -> None:
        """Only after their jobs: otherwise the server looks again in 30 seconds."""
        for name, owner in self._inventory.reservations().items():
            self._delete_as(owner, "reservation", [name], "")

    def _wake_moms(self) -> None:
        """A MoM that saw a job's shell end before its children looks again only 10 s later.

        The null signal makes it look at once, and runs no hook.
        """
        for job in self._inventory.deserted():
            with suppress(Rejected):
                self._server.request(f"signal job {job}", "signal", job, "0")

    def _to_signal(self, group: Group) -> list[str]:
        """Each delete signals the job again, so one that was accepted is seldom repeated."""
        return [job for job in group.ids if self._signal_after.get(job, 0) < time.monotonic()]

    def _signal(self, group: Group, delete: Callable[[str, list[str]], Refusals]) -> None:
        ids = self._to_signal(group)
        accepted = set(ids) - delete(group.owner, ids).keys()
        self._signal_after |= dict.fromkeys(accepted, time.monotonic() + _RESIGNAL_SECONDS)

    def _delete_together(self, owner: str, ids: list[str]) -> Refusals:
        """Singly, each running job would wait for its MoM's answer."""
        refusals: Refusals = {}
        for batch in self._batches(ids):
            refusals |= self._as(owner).request("delete jobs", "delete_list", batch, "")
        return self._retry_as_root("job", refusals, "")

    def _delete_as(self, owner: str, kind: str, names: list[str], extend: str) -> Refusals:
        refusals = self._delete_over(self._as(owner), kind, names, extend) if names else {}
        return self._retry_as_root(kind, refusals, extend)

    def _retry_as_root(self, kind: str, refusals: Refusals, extend: str) -> Refusals:
        """Other refusals are routine, and what they leave shows in the next look."""
        denied = [name for name, code in refusals.items() if code == _NOT_PERMITTED]
        others = {name: code for name, code in refusals.items() if code != _NOT_PERMITTED}
        return others | self._delete_over(self._server, kind, denied, extend)

    def _delete_over(self, server: Server, kind: str, names: list[str], extend: str) -> Refusals:
        refusals: Refusals = {}
        for batch in self._batches(names):
            refusals |= server.request(f"delete {kind}s", "delete_each", kind, batch, extend)
        return refusals

    def _batches(self, names: list[str]) -> Iterator[list[str]]:
        for start in range(0, len(names), _IDS_PER_REQUEST):
            self._session.progress(f"deleting: {start:,} of {len(names):,} done")
            yield names[start : start + _IDS_PER_REQUEST]

    def _as(self, owner: str) -> Server:
        if owner not in self._owners:
            self._owners[owner] = self._server
            if os.geteuid() == 0 and owner != "root" and len(self._owners) <= _MOST_OWNERS:
                try:
                    connection = Server(self._session, pwd.getpwnam(owner))
                    connection.attributes("server_state")
                    self._owners[owner] = connection
                except KeyError:
                    pass
                except SchedulerError:
                    connection.close()
        return self._owners[owner]

    @contextmanager
    def _changed(self, attribute: str, value: str) -> Iterator[None]:
        """If the block fails, the core puts the value back from the journal."""
        earlier = self._server.attributes().get(attribute)
        if earlier != value:
            self._session.remember({"server": {attribute: earlier}})
            self._server.assign("server", {attribute: value})
        yield
        if earlier != value:
            self._server.assign("server", {attribute: earlier})
