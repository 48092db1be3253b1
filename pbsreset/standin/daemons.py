"""What the daemons have in common, and the two that do next to nothing."""

from __future__ import annotations

import fcntl
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from pbsreset.standin.layout import HOME, ROOT, TICK_SECONDS, VERSION, log
from pbsreset.standin.library import Library

FILES = {
    "pbs_server.bin": ("server_priv/server.lock", "server_logs"),
    "pbs_mom": ("mom_priv/mom.lock", "mom_logs"),
    "pbs_sched": ("sched_priv/sched.lock", "sched_logs"),
    "pbs_comm": ("server_priv/comm.lock", "comm_logs"),
    "postgres": ("datastore/postmaster.pid", "datastore/log"),
}


def pid_of(name: str) -> int | None:
    """None unless the daemon holds its lock."""
    with suppress(FileNotFoundError, ValueError), open(HOME / FILES[name][0]) as lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:
            return int(lock.read())
    return None


def start(name: str, prepare: Callable[[], Callable[[], None]]) -> None:
    """Return once `prepare` has, in a detached process that then runs what it returned."""
    listening, telling = os.pipe()
    if child := os.fork():
        os.close(telling)
        os.waitpid(child, 0)
        with open(listening) as pipe:
            if (said := pipe.read()) != "ready":
                sys.exit(f"{name}: {said or 'ended while starting'}")
        return
    try:
        if not os.fork():
            try:
                _detach(name, keep=telling)
                work = prepare()
                os.write(telling, b"ready")
            except (Exception, SystemExit) as error:
                os.write(telling, str(error).encode())
                raise
            os.close(telling)
            work()
    except Exception as error:
        log(FILES[name][1], f"0001;{name};Svr;{name};{error!r}")
    finally:
        os._exit(0)


def _detach(name: str, keep: int) -> None:
    lock_file, logs = FILES[name]
    os.setsid()
    os.chdir((HOME / lock_file).parent)
    Path("/proc/self/comm").write_text(name)
    null = os.open(os.devnull, os.O_RDWR)
    for stream in range(3):
        os.dup2(null, stream)
    os.closerange(3, keep)
    os.closerange(keep + 1, 256)
    signal.signal(signal.SIGHUP, lambda *_: log(logs, f"0002;{name};Svr;{name};caught SIGHUP"))
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGQUIT, lambda *_: os._exit(0))
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    lock = os.open(HOME / lock_file, os.O_WRONLY | os.O_CREAT, 0o644)
    try:
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        sys.exit("another one is running")
    os.ftruncate(lock, 0)
    os.write(lock, b"%d\n" % os.getpid())
    log(logs, f"0002;{name};Svr;{name};pbs_version={VERSION} (stand-in), pid = {os.getpid()}")


def ticks(seconds: float) -> Iterator[None]:
    """A daemon ends by itself once the stand-in's directory has gone."""
    while ROOT.exists():
        yield
        time.sleep(seconds)


def idle() -> None:
    for _ in ticks(1):
        pass


def keep_calling(call: Callable[[Library], object]) -> None:
    """Call the server at each tick, and again at once for as long as the result is true."""
    server = None
    for _ in ticks(TICK_SECONDS):
        try:
            if server is None:
                server = Library()
                server.connect()
            while call(server):
                pass
        except OSError:
            server = None


def comm(words: list[str]) -> None:
    start("pbs_comm", lambda: idle)


def sched(words: list[str]) -> None:
    if words:
        sys.exit("pbs_sched: the stand-in has only the default scheduler")
    start("pbs_sched", lambda: lambda: keep_calling(lambda server: server.request("cycle")))
