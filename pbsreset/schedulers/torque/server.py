"""The near end of worker.py: questions and orders for the server, each with a deadline."""

import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from pbsreset.plugin import SchedulerError, Session, Site
from pbsreset.schedulers.torque.installation import Installation
from pbsreset.schedulers.torque.onhost import daemons

Objects = dict[str, dict[str, str]]

_TOO_BUSY = 15134


class Server:
    def __init__(self, session: Session, site: Site, installation: Installation) -> None:
        self._deadline = session.deadline
        self._installation = installation
        self._needed = ["trqauthd", *(["pbs_server"] if site.server_is_here else [])]
        self._worker: subprocess.Popen[bytes] | None = None

    def status(self, kind: str, wanted: list[str], name: str = "", extend: str = "") -> Objects:
        """Kinds: server, node and job."""
        found: Objects = self._request(
            f"report {kind} status", "status", kind, name, wanted, extend
        )
        return found

    def attributes(self, *names: str) -> dict[str, str]:
        return next(iter(self.status("server", list(names)).values()), {})

    def assign(self, name: str, value: str | None) -> None:
        """Set one of the server's attributes, or for None unset it."""
        self._request(f"set {name}", "assign", name, value)

    def create_queue(self, name: str, values: dict[str, str]) -> None:
        self._request(f"create queue {name}", "create_queue", name, values)

    def delete(self, jobs: list[str]) -> None:
        self._request("delete jobs", "delete", jobs, "")

    def purge(self, jobs: list[str]) -> None:
        """The server forgets the jobs, and tells no MoM."""
        self._request("purge jobs", "delete", jobs, "delpurge=1")

    def clear_from_mom(self, host: str, jobs: list[str]) -> None:
        """The MoM forgets the jobs, and does not tell the server."""
        self._request("clear jobs from a MoM", "clear_from_mom", host, jobs)

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.kill()
            with suppress(BrokenPipeError), worker:
                pass

    def _request(self, purpose: str, method: str, *arguments: Any) -> Any:
        try:
            for _ in self._deadline.poll(f"the server to have time to {purpose}"):
                reply = self._exchange(json.dumps([method, arguments]), purpose)
                if reply.get("code") != _TOO_BUSY:
                    break
            if "error" in reply:
                raise SchedulerError(f"the server did not {purpose}: {reply['error']}")
        except BaseException:
            # The connection may be broken, or a late reply be taken for the next request's.
            self.close()
            raise
        return reply["result"]

    def _exchange(self, request: str, purpose: str) -> Any:
        worker = self._worker = self._worker or self._start_worker()
        assert worker.stdin and worker.stdout
        alarm = threading.Timer(self._deadline.remaining(), worker.kill)
        alarm.start()
        try:
            with suppress(BrokenPipeError):
                worker.stdin.write(request.encode() + b"\n")
                worker.stdin.flush()
            reply = worker.stdout.readline()
        finally:
            alarm.cancel()
        if reply.endswith(b"\n"):
            return json.loads(reply)
        if not self._deadline.remaining():
            raise self._deadline.expired(f"the server to {purpose}")
        return {"error": "Torque's client library crashed"}

    def _start_worker(self) -> subprocess.Popen[bytes]:
        found = self._installation
        # The library would wait for minutes on a frozen daemon.
        for daemon, trouble in daemons.troubles(found.home, found.sbin, self._needed).items():
            raise SchedulerError(f"cannot ask the server: {daemon} is {trouble}")
        program = Path(__file__).with_name("worker.py")
        return subprocess.Popen(
            [sys.executable, "-ISB", program, found.library, ",".join(found.servers)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env=os.environ | found.environment,
            start_new_session=True,
        )
