"""Makes a stand-in in a temporary directory, and takes it away again."""

from __future__ import annotations

import os
import pwd
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from pbsreset.errors import SchedulerError
from pbsreset.standin import keeper, tags
from pbsreset.standin.layout import VERSION
from pbsreset.transport import signals

_JOB_COMMANDS = ("qsub", "qselect", "qstat", "qdel", "qsig", "pbs_rsub", "pbs_rstat", "pbs_rdel")
_PROGRAMS = {
    **{f"bin/{name}": f"job_commands {name}" for name in _JOB_COMMANDS},
    "bin/qmgr": "admin_commands qmgr",
    "bin/pbsnodes": "admin_commands pbsnodes",
    "bin/printjob.bin": "mom printjob",
    "sbin/pbs_server": "server main",
    "sbin/pbs_mom": "mom main",
    "sbin/pbs_sched": "daemons sched",
    "sbin/pbs_comm": "daemons comm",
    "libexec/pbs_habitat": "service habitat",
    "libexec/worker_python": "library worker",
    "libexec/pbs_init.d": "service init",
    "pgsql/postgres": "datastore postgres",
    "pgsql/pg_resetwal": "datastore pg_resetwal",
}
_TABLES = ("job", "job_scr", "resv", "queue", "node")
_ENTER = (
    "import sys; sys.path.insert(0, sys.argv[1]); from pbsreset.standin.{} import {} as run; "
    "sys.exit(run(*sys.argv[2:]))"
)
# An address reserved for documentation. Nothing contacts it; it only has to be no loopback.
_LEAF_NAME = "192.0.2.1"
_COMMAND_SECONDS = 60


class StandIn:
    """Runs within `with`. If its owner dies first, or after `lifetime` seconds, it ends itself."""

    def __init__(self, parent: str | os.PathLike[str] | None = None, lifetime: float = 900) -> None:
        folder = Path(parent or tempfile.gettempdir()).resolve()
        self.root = folder / f"{tags.PREFIX}{os.urandom(6).hex()}"
        self.server = self.root.name.removeprefix("pbsreset-")
        """Unique, so that no job has the id of a job of another installation on this machine."""
        self.conf = self.root / "pbs.conf"
        self.home = self.root / "home"
        self.exec_dir = self.root / "exec"
        self.bin = self.exec_dir / "bin"
        folders = [f"{self.exec_dir}/{name}" for name in ("bin", "sbin", "libexec")]
        path = ":".join([*folders, "/usr/bin", "/bin"])
        self.environment = {
            "PBS_CONF_FILE": str(self.conf),
            "PBSRESET_WORKER_PYTHON": f"{self.exec_dir}/libexec/worker_python",
            "PATH": path,
        }
        self._lifetime = lifetime
        self._keeper: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> StandIn:
        try:
            self._install()
            keep = [_ENTER.format("keeper", "keep"), f"{self.exec_dir}/lib", str(self.root)]
            self._keeper = subprocess.Popen(
                [sys.executable, "-ISc", *keep, str(self._lifetime)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env=self.environment,
                start_new_session=True,
            )
            self.run("pbs_init.d", "start")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with signals.postponed():
            keeper.destroy(self.root)
            if self._keeper:
                self._keeper.kill()
                self._keeper.communicate()

    def run(
        self, *command: str | Path, stdin: str = "", user: str | None = None, check: bool = True
    ) -> subprocess.CompletedProcess[str]:
        """Run a command with the stand-in's programs on PATH. Only root can name another user."""
        account = pwd.getpwnam(user) if user else None
        other = account if account and account.pw_uid != os.geteuid() else None
        result = subprocess.run(
            command,
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            errors="surrogateescape",
            cwd="/",
            env=self.environment,
            timeout=_COMMAND_SECONDS,
            user=other.pw_uid if other else None,
            group=other.pw_gid if other else None,
            extra_groups=[] if other else None,
        )
        if check and result.returncode:
            said = result.stderr.strip()
            raise SchedulerError(f"{command[0]} exited with {result.returncode}: {said}")
        return result

    def job_processes(self) -> list[int]:
        """The pids of all that jobs have started, found without the product's code or evidence."""
        return tags.wearers(self.root, tags.JOB)

    def mails(self) -> list[str]:
        """The subject of each mail. None leaves the stand-in's directory."""
        return (self.root / "mail").read_text().splitlines()

    def _install(self) -> None:
        self.root.mkdir(0o700)
        settings = {
            "SERVER": self.server,
            "SERVER_HOST_NAME": socket.gethostname(),
            "LEAF_NAME": _LEAF_NAME,
            **{f"START_{daemon}": 1 for daemon in ("SERVER", "SCHED", "COMM", "MOM")},
            "EXEC": self.exec_dir,
            "HOME": self.home,
            "TMPDIR": self.root / "tmp",
        }
        lines = [f"PBS_{key}={shlex.quote(str(value))}\n" for key, value in settings.items()]
        files = {
            "pbs.conf": "".join(lines),
            "mail": "",
            "exec/lib/libpbs.so.0": "",
            "exec/libexec/pbs_db_schema.sql": "".join(
                f"CREATE TABLE pbs.{one};\n" for one in _TABLES
            ),
            "exec/lib/pbsreset/__init__.py": "",
            "exec/sbin/sendmail": f"#!/bin/sh\ncat >> {shlex.quote(f'{self.root}/mail')}\n",
            **{f"exec/{path}": self._script(entry) for path, entry in _PROGRAMS.items()},
        }
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(text)
        (self.root / "tmp").mkdir()
        # Copy the code, since other users may not be able to read the installed package.
        for package in ("standin", "toolkit/onhost"):
            source = Path(__file__).parents[1] / package
            half_written = shutil.ignore_patterns("*.pyc.*")
            shutil.copytree(source, self.exec_dir / "lib/pbsreset" / package, ignore=half_written)
        for path in self.root.rglob("*"):
            path.chmod(0o755 if path.is_dir() or path.parent.parent == self.exec_dir else 0o644)
        if os.geteuid() == 0:
            self.root.chmod(0o711)

    def _script(self, entry: str) -> str:
        arguments = shlex.join(["-ISc", _ENTER.format("programs", "main"), f"{self.exec_dir}/lib"])
        return (
            f"#!/bin/sh\nPBS_VERSION={VERSION}\npython={shlex.quote(sys.executable)}\n"
            "# Root's Python may be out of another user's reach.\n"
            '[ -x "$python" ] || python=python3\n'
            f'exec "$python" {arguments} {entry} "$@"\n'
        )
