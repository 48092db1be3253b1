"""Sends deletions over connections that stay open, in the owner's name wherever that works.

The server mails a job's owner unless the owner deletes it, and its switch against that cannot be
turned back.
"""

import os
import pwd
import time
from collections.abc import Iterator

from pbsreset.plugin import SchedulerError, Session
from pbsreset.schedulers.openpbs.server import Server

Refusals = dict[str, int]
"""PBS's error number for each name. Most are routine: what they leave shows in the next look."""

_NOT_PERMITTED = 15007
_IDS_PER_REQUEST = 1000
# Each owner costs a connection. The jobs of the others are deleted by root.
_MOST_OWNERS = 16


class Deleter:
    def __init__(self, session: Session, server: Server) -> None:
        self._session = session
        self._server = server
        self._owners: dict[str, Server] = {}

    def close(self) -> None:
        for connection in self._owners.values():
            if connection is not self._server:
                connection.close()

    def singly(self, owner: str, names: list[str], extend: str, kind: str = "job") -> Refusals:
        refusals: Refusals = {}
        for batch in self._batches(names):
            asked = ("delete_each", kind, batch, extend)
            refusals |= self._as(owner).request(f"delete {kind}s", *asked)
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
            if start:
                self._session.forecast((time.monotonic() - began) / start * (len(names) - start))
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
