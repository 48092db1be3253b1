"""A private HTCondor pool on loopback, for the benchmark and the tests. Uses no product code."""

from __future__ import annotations

import os
import pwd
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from benchmark.timing import Failed, wait_until

# The folders lie as they do in the packages, where LOCAL_DIR is /var.
FOLDERS = {
    "LOG": "log/condor",
    "SPOOL": "spool/condor",
    "EXECUTE": "lib/condor/execute",
    "LOCK": "lock/condor",
    "RUN": "run/condor",
}
_SETTINGS = """
LOCAL_CONFIG_FILE =
LOCAL_CONFIG_DIR =
USER_CONFIG_FILE =
DAEMON_LIST = MASTER COLLECTOR NEGOTIATOR SCHEDD STARTD
CONDOR_HOST = 127.0.0.1
COLLECTOR_HOST = 127.0.0.1:0
NETWORK_INTERFACE = 127.0.0.1
BIND_ALL_INTERFACES = false
USE_SHARED_PORT = false
PROCD_ADDRESS = $(RUN)/procd_pipe
SEC_DEFAULT_AUTHENTICATION = REQUIRED
SEC_DEFAULT_AUTHENTICATION_METHODS = FS
ALLOW_READ = *
ALLOW_WRITE = *
ALLOW_DAEMON = *
ALLOW_NEGOTIATOR = *
ALLOW_ADMINISTRATOR = *

# Leave the machine as it is.
ENABLE_KERNEL_TUNING = false
BASE_CGROUP =
MOUNT_UNDER_SCRATCH =
MAIL = /bin/true
RUNBENCHMARKS = false
MEMORY = 1000000
DAGMAN_USE_STRICT = 0

# Start jobs and DAGs promptly. Nothing here changes how they are removed.
NEGOTIATOR_INTERVAL = 1
NEGOTIATOR_MIN_INTERVAL = 1
NEGOTIATOR_CYCLE_DELAY = 1
SCHEDD_MIN_INTERVAL = 0
UPDATE_INTERVAL = 2
DAGMAN_USER_LOG_SCAN_INTERVAL = 1
"""


class PrivatePool:
    """Runs the condor_master that is on PATH, as root or as a personal pool."""

    def __init__(self, slots: int, settings: str = "", user: str | None = None) -> None:
        master = shutil.which("condor_master")
        if master is None:
            raise Failed("there is no condor_master on PATH")
        self.root = Path(tempfile.mkdtemp(prefix="pool-"))
        self.root.chmod(0o755)
        self.config = self.root / "condor_config"
        self.environment = {"CONDOR_CONFIG": str(self.config)}
        self.folders = {name: self.root / "var" / place for name, place in FOLDERS.items()}
        self._master, self.user = master, user
        release = Path(master).resolve().parent.parent
        libexec = [release / "libexec/condor", release / "libexec"]
        account = pwd.getpwnam(user) if user else pwd.getpwuid(os.geteuid())
        lines = [f"{name} = {folder}" for name, folder in self.folders.items()]
        if account.pw_uid == 0:
            account = pwd.getpwnam("daemon")
            lines.append(f"CONDOR_IDS = {account.pw_uid}.{account.pw_gid}")
        lines += [f"RELEASE_DIR = {release}", f"LOCAL_DIR = {self.root}/var", f"NUM_CPUS = {slots}"]
        lines += [f"LIBEXEC = {next(filter(Path.exists, libexec))}", _SETTINGS, settings]
        self.config.write_text("\n".join(lines) + "\n")
        for folder in self.folders.values():
            folder.mkdir(parents=True)
        for folder in self.root.rglob("*"):
            if folder.is_dir():
                os.chown(folder, account.pw_uid, account.pw_gid)

    def run(self, *words: str, user: str | None = None, cwd: Path | None = None) -> str:
        account = pwd.getpwnam(user or self.user or pwd.getpwuid(os.geteuid()).pw_name)
        other = account.pw_uid != os.geteuid()
        return subprocess.run(
            words,
            env={**os.environ, **self.environment, "HOME": account.pw_dir},
            cwd=cwd or "/",
            user=account.pw_uid if other else None,
            group=account.pw_gid if other else None,
            extra_groups=[] if other else None,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=True,
            timeout=300,
        ).stdout

    def processes(self) -> list[psutil.Process]:
        """The daemons and the jobs' processes, by the pool's folder in their environment."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                variables = process.environ()
                is_daemon = process.name().startswith("condor_")
                place = variables.get("CONDOR_CONFIG" if is_daemon else "_CONDOR_JOB_AD", "")
                if place.startswith(f"{self.root}/"):
                    found.append(process)
        return found

    def start(self) -> None:
        """Start with an empty spool, and wait until a job could be matched."""
        self.stop()
        for name in ("SPOOL", "EXECUTE"):
            for entry in self.folders[name].iterdir():
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        for address in self.folders["LOG"].glob(".*_address*"):
            address.unlink()
        self.run(self._master)
        wait_until(self._not_ready, 60)

    def stop(self) -> None:
        def still_alive() -> str | None:
            for process in (left := self.processes()):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            return f"{left} live on" if left else None

        wait_until(still_alive, 60)

    def close(self) -> None:
        self.stop()
        shutil.rmtree(self.root)

    def _not_ready(self) -> str | None:
        try:
            kinds = set(self.run("condor_status", "-any", "-af", "MyType").split())
        except subprocess.CalledProcessError as error:
            return str(error.stderr)
        missing = {"Scheduler", "Negotiator", "Machine"} - kinds
        return f"the collector lacks {missing}" if missing else None
