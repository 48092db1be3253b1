"""HTCondor's daemons and folders on this host."""

from __future__ import annotations

import os
import re
import signal
from collections.abc import Sequence
from contextlib import suppress

from pbsreset.schedulers.htcondor import spool
from pbsreset.schedulers.htcondor.config import Config
from pbsreset.schedulers.htcondor.onhost import jobs
from pbsreset.toolkit.onhost import files, paths, pid_files, processes
from pbsreset.toolkit.onhost.layout import Daemon, Home, Layout
from pbsreset.toolkit.onhost.processes import Process

SHADOW, STARTER = "condor_shadow", "condor_starter"
_HELPERS = ("procd", "shared_port", "gridmanager")
_LONGEST_PROCESS_NAME = 15
# The options -foreground and -terminal, which may be cut short.
_IN_THE_FOREGROUND = re.compile("-[ft][a-z]*")


class CondorLayout(Layout):
    """A daemon is named as in DAEMON_LIST, in small letters."""

    job_variable = jobs.JOB_VARIABLE

    def __init__(self, config: Config, environment: dict[str, str]) -> None:
        self._config, self.environment, self.user = config, environment, config.acting_user
        self._names = {f"condor_{name}"[:_LONGEST_PROCESS_NAME]: name for name in _HELPERS}
        for name in config.daemons:
            self._names[os.path.basename(config[name])[:_LONGEST_PROCESS_NAME]] = name.lower()
        self.process_names = {*self._names, SHADOW, STARTER}
        self.homes = [Home(str(config.log), core_files=["core", "core.*"], archive_prefix="log/")]
        self.scratch = jobs.Scratch(config.execute, config.schedd)

    def expected(self, everyone: dict[int, Process]) -> list[str]:
        # Expect none without privilege, which it takes to tell them from another pool's.
        return [name.lower() for name in self._config.daemons if self._config.privileged]

    def daemon(self, name: str) -> Daemon:
        config, log = self._config, self._config[f"{name.upper()}_LOG"]
        if name in (SHADOW, STARTER):
            return Daemon(is_helper=True)
        if name == "master":
            # Remove the address files, which the master takes for a sign that a daemon is ready.
            addresses = filter(None, (config[f"{one}_ADDRESS_FILE"] for one in config.daemons))
            lock = config["MASTER_INSTANCE_LOCK"] or f"{config['LOCK'] or config.log}/InstanceLock"
            return Daemon([config["MASTER"]], log=log, pid_file=lock, stale_files=list(addresses))
        # Ask the master for it. Left alone, it would wait longer after each death.
        address = files.text(config["MASTER_ADDRESS_FILE"]).partition("\n")[0]
        command = [config.program("condor_on"), "-addr", address, "-daemon", name.upper()]
        # Let orphans end their jobs in a fast shutdown, for which they still need the procd.
        return Daemon(
            command, "master", log, orphan_signal=0 if name == "procd" else signal.SIGQUIT
        )

    def options_again(self, name: str, options: Sequence[str]) -> list[str]:
        return [word for word in options if not _IN_THE_FOREGROUND.fullmatch(word)]

    def is_chosen_by(self, environment: dict[str, str]) -> bool:
        return environment.get("CONDOR_CONFIG") == self.environment.get("CONDOR_CONFIG")

    def identify(self, process: Process) -> str | None:
        pid = process.pid
        if process.name not in (SHADOW, STARTER):
            # Each daemon works in LOG, which sets it apart from those of other pools.
            in_log = processes.link(pid, "cwd") == str(self._config.log) or self._is_logged(process)
            is_ours = in_log and processes.owner(pid) == self._config.owner
            return self._names.get(process.name) if is_ours else None
        parent = processes.read(process.parent)
        procd = processes.variable(processes.raw_environment(pid), "CONDOR_PROCD_ADDRESS_BASE")
        is_ours = procd == self._config["PROCD_ADDRESS"] or bool(jobs.job_of(process, self.scratch))
        is_ours = is_ours or self._is_logged(process)
        return process.name if is_ours or (parent and self.identify(parent)) else None

    def veiled_name(self, process: Process) -> str | None:
        """Root's daemons are all veiled, since they run as the service account."""
        has_run = os.path.exists(self._config["MASTER_LOG"])
        return self._names.get(process.name, process.name) if has_run else None

    def _is_logged(self, process: Process) -> bool:
        """Whether it is a veiled orphan, and its kind's log has its pid in an opening banner."""
        if os.geteuid() or process.name == "condor_master" or not processes.is_veiled(process.pid):
            return False
        parent = processes.read(process.parent)
        if parent and parent.name in self.process_names:
            return False
        name = self._names.get(process.name) or process.name.removeprefix("condor_")
        log, banner = self._config[f"{name.upper()}_LOG"], b"* PID = %d " % process.pid
        for path in (log, f"{log}.old"):
            with suppress(OSError), paths.reading(path) as lines:
                if pid_files.predates(process, path) and any(banner in line for line in lines):
                    return True
        return False

    def other_logs(self) -> dict[str, str]:
        return spool.log_files(self._config)
