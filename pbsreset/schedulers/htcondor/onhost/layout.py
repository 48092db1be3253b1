"""HTCondor's daemons and folders on one host."""

import os
import re
import signal
from contextlib import suppress
from typing import Dict, List, Optional, Sequence

from pbsreset.schedulers.htcondor.onhost import jobs, spool
from pbsreset.schedulers.htcondor.onhost.config import DUMP, Config, ask, sources
from pbsreset.toolkit.onhost import files, paths, processes
from pbsreset.toolkit.onhost.census import predates
from pbsreset.toolkit.onhost.layout import Daemon, Home, Layout
from pbsreset.toolkit.onhost.processes import Process

SHADOW, STARTER = "condor_shadow", "condor_starter"
MAIN_FILE = "condor_config"
_HELPERS = ("procd", "shared_port", "gridmanager")
_LONGEST_PROCESS_NAME = 15
# The options -foreground and -terminal, which may be cut short.
_IN_THE_FOREGROUND = re.compile("-[ft][a-z]*")


class CondorLayout(Layout):
    """A daemon is named as in DAEMON_LIST, in small letters."""

    job_variable = jobs.JOB_VARIABLE

    def __init__(self, config: Optional[Config], environment: Dict[str, str], schedd: str) -> None:
        """Another host gets no `config`. It reads its own, from the same path if it has that."""
        if config is None:
            if not os.path.exists(environment.get("CONDOR_CONFIG", "/")):
                del environment["CONDOR_CONFIG"]
            config = Config(ask(environment, *DUMP))
        self.config, self.environment, self.user = config, environment, config.acting_user
        self._names = {f"condor_{name}"[:_LONGEST_PROCESS_NAME]: name for name in _HELPERS}
        for name in config.daemons:
            self._names[os.path.basename(config[name])[:_LONGEST_PROCESS_NAME]] = name.lower()
        self.process_names = {*self._names, SHADOW, STARTER}
        self.homes = [Home(str(config.log), core_files=["core*"], archive_prefix="log/")]
        self.homes += [Home(str(config.spool), set_aside=True)] if config.has_queue else []
        self.scratch = jobs.Scratch(config.execute, schedd)
        self._sources: List[str] = []

    def expected(self, everyone: Dict[int, Process]) -> List[str]:
        # Expect none without privilege, which it takes to tell them from another pool's.
        return [name.lower() for name in self.config.daemons if self.config.privileged]

    def daemon(self, name: str) -> Daemon:
        config, log = self.config, self.config[f"{name.upper()}_LOG"]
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

    def options_again(self, name: str, options: Sequence[str]) -> List[str]:
        return [word for word in options if not _IN_THE_FOREGROUND.fullmatch(word)]

    def is_chosen_by(self, environment: Dict[str, str]) -> bool:
        return environment.get("CONDOR_CONFIG") == self.environment.get("CONDOR_CONFIG")

    def identify(self, process: Process) -> Optional[str]:
        pid = process.pid
        if process.name not in (SHADOW, STARTER):
            # Each daemon works in LOG, which sets it apart from those of other pools.
            in_log = processes.link(pid, "cwd") == str(self.config.log) or self._is_logged(process)
            is_ours = in_log and processes.owner(pid) == self.config.owner
            return self._names.get(process.name) if is_ours else None
        parent = processes.read(process.parent)
        procd = processes.variable(processes.raw_environment(pid), "CONDOR_PROCD_ADDRESS_BASE")
        is_ours = procd == self.config["PROCD_ADDRESS"] or bool(jobs.job_of(process, self.scratch))
        is_ours = is_ours or self._is_logged(process)
        return process.name if is_ours or (parent and self.identify(parent)) else None

    def unreadable_name(self, process: Process) -> Optional[str]:
        """Root's daemons are all unreadable, since they run as the service account."""
        has_run = os.path.exists(self.config["MASTER_LOG"])
        return self._names.get(process.name, process.name) if has_run else None

    def _is_logged(self, process: Process) -> bool:
        """Whether it is an unreadable orphan whose pid is in a start-up banner of its log."""
        if (
            os.geteuid()
            or process.name == "condor_master"
            or not processes.is_unreadable(process.pid)
        ):
            return False
        parent = processes.read(process.parent)
        if parent and parent.name in self.process_names:
            return False
        name = self._names.get(process.name) or process.name[len("condor_") :]
        log, banner = self.config[f"{name.upper()}_LOG"], b"* PID = %d " % process.pid
        for path in (log, f"{log}.old"):
            with suppress(OSError), paths.reading(path) as lines:
                if predates(process, path) and any(banner in line for line in lines):
                    return True
        return False

    def other_logs(self) -> Dict[str, str]:
        return spool.log_files(self.config)

    def configuration_files(self) -> List[str]:
        """The main file, whatever its name, is 'condor_config'. Those beside it are relative."""
        self._sources = sources(self.environment)
        folders = [*self.config.words("LOCAL_CONFIG_DIR"), self.config["PERSISTENT_CONFIG_DIR"]]
        found = [os.path.join(folder, "") for folder in folders if os.path.isabs(folder)]
        found += self._sources[1:] + spool.persistent_settings(self.config)
        top = os.path.join(os.path.dirname(self._sources[0]), "")
        names = [(one[len(top) :] or "./") if one.startswith(top) else one for one in found]
        return [MAIN_FILE, *names]

    def path_of(self, name: str) -> str:
        self._sources = self._sources or sources(self.environment)
        main = self._sources[0]
        return main if name == MAIN_FILE else os.path.join(os.path.dirname(main), name)


def objection(layout: CondorLayout, kept: List[str], is_head: bool) -> Optional[str]:
    if layout.config.has_queue and not is_head:
        return "it has a queue of its own"
    return spool.objection(layout.config, kept)


def clear(layout: CondorLayout) -> None:
    spool.clear(layout.config)
