"""The near end of worker.py: requests with a deadline, and a new worker when one is lost."""

import marshal
import os
import pwd
import select
import subprocess
import sys
from contextlib import suppress
from typing import Any

from pbsreset.plugin import Refused, SchedulerError, Session
from pbsreset.schedulers.openpbs import worker
from pbsreset.schedulers.openpbs.onhost import conf, daemons

# After this long without a reply, it is worth looking whether one can come at all.
_QUIET_SECONDS = 0.5


class Rejected(SchedulerError):
    """The server answered, and said no."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class Connection:
    def __init__(self, session: Session, user: pwd.struct_passwd | None = None) -> None:
        self._deadline = session.deadline
        self._identity = [str(user.pw_uid), str(user.pw_gid)] if user else []
        self._process: subprocess.Popen[bytes] | None = None

    def open(self) -> subprocess.Popen[bytes]:
        """Start connecting, without waiting for it."""
        if self._process is None:
            settings = conf.load()
            self._process = subprocess.Popen(
                [sys.executable, "-ISB", worker.__file__, settings.exec_dir, *self._identity],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env=settings.client_environment(),
                start_new_session=True,
            )
        return self._process

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            with suppress(BrokenPipeError), process:
                pass

    def request(self, purpose: str, method: str, *arguments: Any) -> Any:
        try:
            code, result = self._exchange(marshal.dumps((method, arguments)), purpose)
        except BaseException:
            # A reply may still come, and would be taken for the next request's.
            self.close()
            raise
        if code is None:
            return result
        if code == worker.UNUSABLE_LIBRARY:
            # Taken for a silent server, this would let a wipe begin that cannot be verified.
            self.close()
            raise Refused(
                f"cannot use PBS's client library ({result}); OpenPBS 22 or later is needed"
            )
        if worker.is_lost(code):
            self.close()
            raise SchedulerError(f"no answer from the server when trying to {purpose}: {result}")
        raise Rejected(code, f"the server would not {purpose}: {result} (error {code})")

    def _exchange(self, request: bytes, purpose: str) -> Any:
        process = self.open()
        assert process.stdin and process.stdout
        incoming, outgoing = process.stdout.fileno(), process.stdin.fileno()
        os.set_blocking(outgoing, False)
        ready = select.poll()
        ready.register(incoming, select.POLLIN)
        ready.register(outgoing, select.POLLOUT)
        reply = bytearray()
        while len(reply) < 8 + int.from_bytes(reply[:8]):
            events = dict(ready.poll(min(self._deadline.remaining(), _QUIET_SECONDS) * 1000))
            if not events:
                if not self._deadline.remaining():
                    raise self._deadline.expired(f"the server to {purpose}")
                if daemons.server_is_frozen():
                    return 0, "it or its datastore is frozen"
            elif incoming in events:
                if not (chunk := os.read(incoming, 1 << 20)):
                    return 0, "PBS's client library crashed"
                reply += chunk
            else:
                try:
                    request = request[os.write(outgoing, request) :]
                except BrokenPipeError:
                    request = b""
                if not request:
                    ready.unregister(outgoing)
        return marshal.loads(reply[8:])
