"""The installation that is given up to the benchmark: its files, daemons and processes."""

from __future__ import annotations

import os
import pwd
import signal
import socket
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from benchmark.shell import run
from benchmark.timing import Failed, wait_until

PID_FILES = {
    "pbs_comm": "server_priv/comm.lock",
    "pbs_mom": "mom_priv/mom.lock",
    "pbs_sched": "sched_priv/sched.lock",
    "pbs_server.bin": "server_priv/server.lock",
    "pbs_ds_monitor": "datastore/pbs_dblock",
    "postgres": "datastore/postmaster.pid",
}
TIMEOUT_SECONDS = 600.0

_SHOW_CONF = """. "$0" && printf '%s\\n' "$PBS_SERVER" "$PBS_HOME" "$PBS_EXEC" \\
    "$PBS_SECONDARY$PBS_MOM_HOME$PBS_DATA_SERVICE_HOST" """


class Unfit(Exception):
    """The benchmark must not, or cannot, run here. Nothing was changed."""


@dataclass(frozen=True)
class Host:
    server: str
    home: Path
    exec_dir: Path
    conf: Path
    user: pwd.struct_passwd

    def pid(self, daemon: str) -> int | None:
        with suppress(OSError, ValueError):
            first_line = (self.home / PID_FILES[daemon]).read_text().partition("\n")[0]
            pid = int(first_line.rpartition(":")[2])
            name, state = Path(f"/proc/{pid}/stat").read_text().split()[1:3]
            if name == f"({daemon})" and state != "Z":
                return pid
        return None

    def job_processes(self) -> Iterator[int]:
        for pid in _pids():
            with suppress(OSError):
                if os.stat(f"/proc/{pid}").st_uid == self.user.pw_uid:
                    environment = b"\0" + Path(f"/proc/{pid}/environ").read_bytes()
                    if b"\0PBS_JOBCOOKIE=" in environment:
                        yield pid

    def qmgr(self, *directives: str) -> None:
        for directive in directives:
            run("qmgr", "-c", directive, timeout=TIMEOUT_SECONDS)

    def start(self) -> None:
        """All four at once, which is quicker than the init script.

        On an isolated host with short pauses, the server and the MoM get those again.
        """
        script = """library=$(cat /run/pbsreset-isolated 2>/dev/null)/short-pauses.so
        for name in comm mom sched server; do (
            [[ -f $library && $name == @(mom|server) ]] && export LD_PRELOAD=$library
            . "$0/lib/init.d/limits.pbs_$name"; exec "$0/sbin/pbs_$name"
        ) & done; wait"""
        run("bash", "-c", script, self.exec_dir, timeout=TIMEOUT_SECONDS)

    def shut_down(self) -> None:
        """Leave a home that needs no recovery."""
        run("qterm", "-t", "quick", timeout=TIMEOUT_SECONDS)
        self._await_end("pbs_server.bin", "postgres")
        self.kill()

    def kill(self) -> None:
        daemons = {name: pid for name in PID_FILES if (pid := self.pid(name))}
        sessions = {pid for name, pid in daemons.items() if name != "postgres"}
        for pid in _pids():
            with suppress(ProcessLookupError):
                if pid in sessions or os.getsid(pid) in sessions:
                    os.kill(pid, signal.SIGKILL)
        if "postgres" in daemons:
            with suppress(ProcessLookupError):
                os.kill(daemons["postgres"], signal.SIGQUIT)
        wait_until(self._kill_jobs, TIMEOUT_SECONDS)
        wait_until(
            lambda: next((f"{name} lives" for name, pid in daemons.items() if _lives(pid)), None),
            TIMEOUT_SECONDS,
        )

    def _kill_jobs(self) -> str | None:
        found = list(self.job_processes())
        for pid in found:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return "job processes live" if found else None

    def _await_end(self, *daemons: str) -> None:
        wait_until(
            lambda: next((f"{name} lives" for name in daemons if self.pid(name)), None),
            TIMEOUT_SECONDS,
        )


def _pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def _lives(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def claimed(named_server: str, user_name: str) -> Host:
    """The installation here, if it is the one named and stands alone. Puts PBS on PATH."""
    if os.geteuid() != 0:
        raise Unfit("this needs root")
    conf = Path(os.environ.get("PBS_CONF_FILE", "/etc/pbs.conf")).resolve()
    if overriding := sorted(set(os.environ) & {"PBS_SERVER", "PBS_HOME", "PBS_DEFAULT"}):
        raise Unfit(f"unset {' and '.join(overriding)}: the benchmark goes by {conf} alone")
    try:
        server, home, exec_dir, elaborate = run("sh", "-c", _SHOW_CONF, conf).splitlines()
    except (Failed, ValueError) as error:
        raise Unfit(f"cannot read {conf}; is OpenPBS installed here?") from error
    if named_server != server:
        raise Unfit(f"--destroy names {named_server}, but the server here is {server}")
    if elaborate or server.partition(".")[0] != socket.gethostname().partition(".")[0]:
        raise Unfit("this needs all daemons on this host, with one PBS_HOME and no failover")
    host = Host(server, Path(home).resolve(), Path(exec_dir), conf, _ordinary_user(user_name))
    _check_home(host, Path(home).is_absolute())
    os.environ["PATH"] = f"{exec_dir}/bin:{exec_dir}/sbin:{os.environ['PATH']}"
    with suppress(Failed, subprocess.SubprocessError):
        if run("pbsnodes", "-a", timeout=30).count("\n     Mom = ") > 1:
            raise Unfit("this server has other execution hosts")
    return host


def _ordinary_user(name: str) -> pwd.struct_passwd:
    with suppress(KeyError):
        if (user := pwd.getpwnam(name)).pw_uid != 0 and Path(user.pw_dir).is_dir():
            return user
    raise Unfit(f"--user must name an ordinary user with a home folder, which {name} is not")


def _check_home(host: Host, absolute: bool) -> None:
    recognised = (host.home / "server_priv").is_dir() and (host.home / "pbs_environment").exists()
    if not absolute or (host.home.exists() and not recognised):
        advice = f"check {host.conf}, or delete the folder if it is a half-made one"
        raise Unfit(f"{host.home} is not recognisably a PBS_HOME; {advice}")
    if os.path.ismount(host.home) or host.exec_dir.resolve().is_relative_to(host.home):
        raise Unfit(f"{host.home} cannot be deleted: it is a mount point, or holds PBS_EXEC")
