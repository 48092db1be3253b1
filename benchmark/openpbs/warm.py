"""The near end of worker.py."""

import json
import os
import signal
import subprocess
from contextlib import suppress

from benchmark.openpbs import worker
from benchmark.results import Notes
from benchmark.timing import Failed


class WarmProcess:
    def __init__(self, python: str) -> None:
        self.python = python
        self._process: subprocess.Popen[str] | None = None

    def prepare(self, name: str) -> None:
        """Import and construct what the call needs."""
        self._ask(name, {}, True)

    def call(self, name: str, **options: object) -> Notes:
        return self._ask(name, options, False)

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with suppress(BrokenPipeError), process:
                pass

    def _ask(self, *request: object) -> Notes:
        self._process = self._process or subprocess.Popen(
            [self.python, worker.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            cwd="/tmp",
            start_new_session=True,
        )
        assert self._process.stdin and self._process.stdout
        try:
            print(json.dumps(request), file=self._process.stdin, flush=True)
            if not (line := self._process.stdout.readline()):
                raise Failed("the warm process died")
        except BaseException:
            self.close()
            raise
        reply: Notes = json.loads(line)
        if "error" in reply:
            raise Failed(reply["error"])
        return reply
