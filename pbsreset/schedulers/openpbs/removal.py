"""Deletes jobs and reservations without crashing the server, and without a mail for each.

A request that names several jobs crashes the server if the last of them has gone, so jobs are
deleted one to a request, over connections that stay open. The one exception is `_delete_together`.
The server mails a job's owner unless the owner deletes it, and its switch against that cannot be
turned back, so jobs are deleted in their owner's name wherever that works.
"""

import os
import pwd
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from pbsreset.plugin import SchedulerError, Session, Site
from pbsreset.schedulers.openpbs import datastore
from pbsreset.schedulers.openpbs.cluster import Cluster
from pbsreset.schedulers.openpbs.inventory import Group, Inventory
from pbsreset.schedulers.openpbs.server import Server

_NOT_PERMITTED = 15007
_IDS_PER_REQUEST = 1000
# Each owner costs a connection. The jobs of the others are deleted by root.
_MOST_OWNERS = 16
# The counts from which the shortcuts pay for themselves: see docs/benchmark.md.
_UNSYNCED_FROM = 200
_MOM_RESTART_FROM = 500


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
        self._asked_together: set[str] = set()

    def close(self) -> None:
        for connection in self._owners.values():
            if connection is not self._server:
                connection.close()

    def cancel(self) -> None:
        groups = self._inventory.groups()
        # Waiting jobs go first, or the end of a running one would release its dependents.
        self._delete([group for group in groups if not group.on_a_host], "deletehist")
        if any(group.on_a_host for group in groups):
            self._delete_together()
            for group in self._inventory.groups():
                rest = [job for job in group.ids if job not in self._asked_together]
                self._delete_as(group.owner, "job", rest, "deletehist")
        else:
            self._delete_reservations()

    def force_cancel(self, kill: Callable[[], None], shortcuts: bool) -> None:
        if self._session.request.spares_jobs:
            # Mail can only be silenced for everybody, and the other jobs go on.
            kill()
            self.cancel()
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
                    self._delete(active, "forcedeletehist")
            else:
                kill()
                # Only a manager's forced delete does not wait for the MoM.
                ids = [job for group in active for job in group.ids]
                self._delete_over(self._server, "job", ids, "forcedeletehist")
            self._delete([group for group in groups if not group.on_a_host], "forcedeletehist")
        self._delete_reservations()

    def _delete(self, groups: list[Group], extend: str) -> None:
        for group in groups:
            self._delete_as(group.owner, "job", group.ids, extend)

    def _delete_reservations(self) -> None:
        """Only after their jobs: otherwise the server looks again in 30 seconds."""
        for name, owner in self._inventory.reservations().items():
            self._delete_as(owner, "reservation", [name], "")

    def _delete_together(self) -> None:
        """Singly, each running job would wait for its MoM's answer.

        With history on, a job that ends between the listing and the request still exists.
        """
        keeps_history = self._inventory.history_setting() == "True"
        if not (keeps_history or self._site.privileged):
            return
        with self._changed("job_history_enable", "True"):
            for group in self._inventory.groups():
                ids = [job for job in group.ids if job not in self._asked_together]
                if group.plainly_running:
                    self._asked_together.update(ids)
                    for batch in self._batches(ids):
                        self._as(group.owner).request("delete jobs", "delete_list", batch, "")

    def _delete_as(self, owner: str, kind: str, names: list[str], extend: str) -> None:
        if names:
            refused = self._delete_over(self._as(owner), kind, names, extend)
            self._delete_over(self._server, kind, refused, extend)

    def _delete_over(self, server: Server, kind: str, names: list[str], extend: str) -> list[str]:
        """Return those not permitted. Other refusals are routine, and show in the next look."""
        refused = []
        for batch in self._batches(names):
            by_error = server.request(f"delete {kind}s", "delete_each", kind, batch, extend)
            refused += by_error.get(_NOT_PERMITTED, [])
        return refused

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
