"""Runs periodic hooks, each in a fork of the server that nothing stops but its alarm."""

import os
import signal
import sys
import time
from pathlib import Path
from types import ModuleType, SimpleNamespace

from pbsreset.standin.layout import EXEC, HOME, log
from pbsreset.standin.library import Attributes


class PeriodicHooks:
    def __init__(self) -> None:
        self._due: dict[str, float] = {}
        self._running: dict[int, str] = {}

    def tick(self, hooks: dict[str, Attributes]) -> None:
        for pid in list(self._running):
            if os.waitpid(pid, os.WNOHANG)[0]:
                del self._running[pid]
        self._due = {
            name: self._due.get(name, time.monotonic() + int(hook.get("freq", 120)))
            for name, hook in hooks.items()
            if hook["enabled"] == "true"
            and "periodic" in hook["event"].split(",")
            and name not in self._running.values()
        }
        for name, due in self._due.items():
            if due <= time.monotonic():
                if not (pid := os.fork()):
                    _run(name, int(hooks[name]["alarm"]))
                self._running[pid] = name
        for name in self._running.values():
            self._due.pop(name, None)


def _run(name: str, alarm: int) -> None:
    def logmsg(level: int, text: str) -> None:
        log("server_logs", f"0006;pbs_server.bin;Hook;{name};{text}")

    try:
        os.closerange(3, 1024)
        signal.signal(signal.SIGALRM, lambda *_: os._exit(1))
        signal.alarm(alarm)
        pbs = sys.modules["pbs"] = ModuleType("pbs")
        vars(pbs).update(
            event=lambda: SimpleNamespace(accept=sys.exit, reject=sys.exit, hook_name=name),
            logmsg=logmsg,
            LOG_DEBUG=0,
            pbs_conf={"PBS_EXEC": str(EXEC), "PBS_HOME": str(HOME)},
        )
        exec(Path(f"hooks/{name}.PY").read_bytes(), {})
    except Exception as error:
        logmsg(0, repr(error))
    finally:
        os._exit(0)
