"""pbs_server: answers one request at a time, on a socket in the stand-in's directory."""

from __future__ import annotations

import json
import os
import pwd
import selectors
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pbsreset.standin import daemons, datastore, objects, views
from pbsreset.standin.hooks import PeriodicHooks
from pbsreset.standin.jobs import Jobs
from pbsreset.standin.layout import HOST, ROOT, SERVER, log
from pbsreset.standin.library import NOT_PERMITTED, UNKNOWN_JOB, Attributes, Change, at_socket


@dataclass
class Client:
    user: str
    manager: bool
    """Root, or whoever started the stand-in."""
    daemon: str = ""
    unread: bytes = b""

    def require_manager(self) -> None:
        if not self.manager:
            raise OSError(NOT_PERMITTED, "Unauthorized Request ")


class Server:
    """Each method that starts with `on_` answers the request of that name."""

    def __init__(self) -> None:
        self._tables = datastore.Tables()
        self._tables.compact()
        self._jobs = Jobs(self._tables)
        self._clients: dict[socket.socket, Client] = {}
        self._no_mail = ""
        self._listener = socket.socket(socket.AF_UNIX)
        (ROOT / "socket").unlink(missing_ok=True)
        at_socket(self._listener.bind)
        (ROOT / "socket").chmod(0o666)
        self._listener.listen()

    def serve(self) -> None:
        hooks, selector = PeriodicHooks(), selectors.PollSelector()
        selector.register(self._listener, selectors.EVENT_READ)
        while ROOT.exists():
            hooks.tick(self._tables["hook"])
            for key, _ in selector.select(0.2):
                if key.data is None:
                    peer = self._accept()
                    selector.register(peer, selectors.EVENT_READ, peer)
                elif not self._read(key.data):
                    selector.unregister(key.data)
                    del self._clients[key.data]
                    key.data.close()

    def _accept(self) -> socket.socket:
        peer = self._listener.accept()[0]
        uid = struct.unpack("iII", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1]
        self._clients[peer] = Client(str(uid), uid in (0, os.geteuid()))
        with suppress(KeyError):
            self._clients[peer].user = pwd.getpwuid(uid).pw_name
        return peer

    def _read(self, peer: socket.socket) -> bool:
        client = self._clients[peer]
        with suppress(OSError):
            client.unread += (chunk := peer.recv(1 << 20))
            if chunk.endswith(b"\n"):
                request, client.unread = client.unread, b""
                peer.sendall(json.dumps(self._answer(client, request)).encode() + b"\n")
            return bool(chunk)
        return False

    def _answer(self, client: Client, request: bytes) -> tuple[int | None, object]:
        try:
            method, arguments = json.loads(request)
            return 0, getattr(self, f"on_{method}")(client, *arguments)
        except OSError as error:
            return max(error.errno or 0, UNKNOWN_JOB), error.strerror
        except (LookupError, ValueError, TypeError, AttributeError) as error:
            return 15004, f"Invalid request ({error!r})"

    def _view(self, kind: str) -> dict[str, Attributes]:
        connected = {client.daemon for client in self._clients.values()}
        return views.of_objects(self._tables, self._jobs, kind, connected)

    def on_status(
        self, client: Client, kind: str, name: str, wanted: list[str], extend: str
    ) -> dict[str, Attributes]:
        if kind.endswith("hook") and not client.manager:
            refusal = f"{client.user}@{HOST} is unauthorized to access hooks data from server"
            raise OSError(15136, f"{refusal} {SERVER}")
        if kind == "job":
            found = views.of_jobs(self._tables, self._jobs, name, extend)
        else:
            name = "" if kind in ("server", "sched") else name
            found = {key: row for key, row in self._view(kind).items() if name in ("", key)}
        if name and not found and not (kind == "job" and name in self._tables["queue"]):
            raise objects.unknown(kind)
        if kind == "node" and not found:
            raise OSError(15064, "Server has no node list")
        return {
            key: {a: row[a] for a in row if not wanted or {a, a.partition(".")[0]} & set(wanted)}
            for key, row in found.items()
        }

    def on_manage(
        self, client: Client, command: str, kind: str, name: str, changes: list[Change]
    ) -> None:
        client.require_manager()
        objects.manage(self._tables, command, kind, name, changes)
        log("server_logs", f"0004;pbs_server.bin;Svr;{name};{command} {kind} by {client.user}")
        if self._tables.server.get("job_history_enable") != "True":
            self._jobs.purge_history()

    def on_submit(self, client: Client, job: Attributes) -> str:
        return self._jobs.submit(client.user, job)

    def on_exit_status(self, client: Client, name: str) -> list[int | None]:
        return [self._jobs.exits.pop(name)] if name in self._jobs.exits else []

    def on_suspend(self, client: Client, name: str, suspended: bool) -> None:
        client.require_manager()
        if "session_id" not in self._jobs.active.get(name, {}):
            raise OSError(15016, "Request invalid for state of job")
        self._jobs.update(name, "S" if suspended else "R")

    def on_reserve(self, client: Client, attributes: Attributes) -> str:
        name = objects.new_id(self._tables, "S%d" if "reserve_rrule" in attributes else "R%d")
        queue, owner = name.partition(".")[0], f"{client.user}@{HOST}"
        self._tables.put("queue", queue, {"queue_type": "Execution", "enabled": "True"})
        about = {"Reserve_Owner": owner, "reserve_state": "RESV_CONFIRMED", "queue": queue}
        self._tables.put("resv", name, attributes | about)
        return name

    def on_delete(self, client: Client, kind: str, name: str, extend: str) -> None:
        if kind == "job":
            if "nomail" in extend or "suppress_email" in extend:
                # It is never switched back, so nobody gets mail until the server restarts.
                self._no_mail = "nomail"
            up = any(other.daemon == "mom" for other in self._clients.values())
            extend += self._no_mail
            self._jobs.delete(name, client.user, extend, manager=client.manager, mom_is_up=up)
            return
        if not (reservation := self._tables["resv"].get(name)):
            raise objects.unknown(kind)
        if reservation["Reserve_Owner"] != f"{client.user}@{HOST}":
            client.require_manager()
        for job in views.of_jobs(self._tables, self._jobs, reservation["queue"], ""):
            self._jobs.delete(job, client.user, "force", manager=True, mom_is_up=True)
        self._tables.put("queue", reservation["queue"], None)
        self._tables.put("resv", name, None)

    def on_delete_list(self, client: Client, names: list[str], extend: str) -> list[object]:
        refusals: dict[int, tuple[str, int | None, str | None]] = {}
        for position, name in enumerate(names):
            try:
                self.on_delete(client, "job", name, extend)
            except OSError as error:
                refusals[position] = (name, error.errno, error.strerror)
        last = refusals.get(len(names) - 1)
        if last and last[1] == UNKNOWN_JOB and len(refusals) < len(names):
            os._exit(139)  # The real server's crash on a list that ends with a vanished job.
        return list(refusals.values())

    def on_cycle(self, client: Client) -> None:
        client.require_manager()
        client.daemon = "sched"
        if self._tables.server["scheduling"] == "True":
            nodes = self._view("node")
            self._jobs.cycle({name: row for name, row in nodes.items() if row["state"] == "free"})

    def on_exchange(self, client: Client, report: dict[str, Any]) -> dict[str, Attributes]:
        client.require_manager()
        client.daemon = "mom"
        return self._jobs.exchange(report)


def main(words: list[str]) -> None:
    def prepare() -> Callable[[], None]:
        datastore.start()
        return Server().serve

    daemons.start("pbs_server.bin", prepare)
