"""Sends deletions over connections that stay open, in the owner's name wherever that works.

The server mails a job's owner unless the owner deletes it, and its switch against that cannot be
turned back.
"""

import os
import pwd
import time
from collections.abc import Iterator

from pbsreset.plugin import SchedulerError
from pbsreset.schedulers.openpbs.cluster import PbsCluster
from pbsreset.schedulers.openpbs.server import Server

Refusals = dict[str, int]
"""PBS's error number for each name. Most are routine: what they leave shows in the next look."""

_NOT_PERMITTED = 15007
_IDS_PER_REQUEST = 1000
# Connect as at most this many owners. Root deletes the jobs of the rest.
_MOST_OWNERS = 16


class Deleter:
    def __init__(self, cluster: PbsCluster) -> None:
        self._context, self._server = cluster.context, cluster.server
        self._server_problem = cluster.server_problem
        self._owners: dict[str, Server] = {}

    def close(self) -> None:
        for connection in set(self._owners.values()) - {self._server}:
            connection.close()

    def singly(self, owner: str, names: list[str], extend: str, kind: str = "job") -> Refusals:
        refusals: Refusals = {}
        for batch in self._batches(names):
            refusals |= self._as(owner).delete(batch, extend, kind)
        return self._retry_as_root(owner, refusals, extend, kind)

    def together(self, owner: str, ids: list[str], extend: str) -> Refusals:
        """Crashes the server if the last job of a request no longer exists."""
        refusals: Refusals = {}
        for batch in self._batches(ids):
            refusals |= self._as(owner).request("delete jobs", "delete_list", batch, extend)
        return self._retry_as_root(owner, refusals, extend, "job")

    def _retry_as_root(self, owner: str, refusals: Refusals, extend: str, kind: str) -> Refusals:
        denied = [name for name, code in refusals.items() if code == _NOT_PERMITTED]
        if not denied or self._as(owner) is self._server:
            return refusals
        others = {name: code for name, code in refusals.items() if code != _NOT_PERMITTED}
        return others | self.singly("root", denied, extend, kind)

    def _batches(self, names: list[str]) -> Iterator[list[str]]:
        began = time.monotonic()
        for start in range(0, len(names), _IDS_PER_REQUEST):
            seconds_left = (time.monotonic() - began) / start * (len(names) - start) if start else 0
            if self._context.should_give_way(seconds_left):
                return
            self._context.progress(f"deleting: {start:,} of {len(names):,} done")
            yield names[start : start + _IDS_PER_REQUEST]

    def _as(self, owner: str) -> Server:
        if owner not in self._owners:
            self._owners[owner] = self._server
            if os.geteuid() == 0 and owner != "root" and len(self._owners) <= _MOST_OWNERS:
                try:
                    connection = Server(self._context, self._server_problem, pwd.getpwnam(owner))
                    connection.attributes("server_state")
                    self._owners[owner] = connection
                except KeyError:
                    pass
                except SchedulerError:
                    connection.close()
        return self._owners[owner]
