"""HTCondor's daemons, folders and configuration files on one host."""

import glob
import os
import re
import signal
from contextlib import suppress
from pathlib import Path
from typing import Dict, List, Optional, Sequence, Union

from pbsreset.schedulers.htcondor.onhost import jobs
from pbsreset.schedulers.htcondor.onhost.config import DUMP, Config, ask, sources
from pbsreset.toolkit.onhost import cgroups, file_records, files, paths, processes
from pbsreset.toolkit.onhost.census import Census, predates
from pbsreset.toolkit.onhost.file_records import Record
from pbsreset.toolkit.onhost.layout import Daemon, Home, Layout
from pbsreset.toolkit.onhost.processes import Process

_STATE = re.compile(
    r"job_queue\.log.*|Accountant(new)?\.log.*|spool_version.*|OfflineLog.*|\.schedd_.*"
    r"|\d{1,4}|cluster\d+\..*|checkpoint-cleanup"
)
_SCRATCH = re.compile(r"dir_\d+(_\d+)?(\..*)?")
_LOG_SETTING = re.compile(r"(?!JOB_QUEUE_LOG$).*(_LOG|HISTORY)")
# Take these logs wherever they are. Others count only in LOG and SPOOL: some default to /tmp.
_MAIN_LOGS = ("EVENT_LOG", "HISTORY", "JOB_EPOCH_HISTORY", "STARTD_HISTORY")
_MAIN_PROGRAMS = ("SHADOW", "STARTER", "PROCD", "SHARED_PORT")
_ROTATED = r"(\.(old|\d+|\d{8}T\d{6}|slot[\d_]*|testing|boinc|leaving-for-.*))*"

SHADOW, STARTER = "condor_shadow", "condor_starter"
MAIN_FILE = "condor_config"
_USUAL_FILE = "/etc/condor/condor_config"
_HELPERS = ("procd", "shared_port", "gridmanager")
_LONGEST_PROCESS_NAME = 15
# The options -foreground and -terminal, which may be cut short.
_IN_THE_FOREGROUND = re.compile("-[ft][a-z]*")


def _entries(folder: Union[str, Path]) -> List[Path]:
    return [Path(folder, name) for name in files.names(str(folder))]


def _objection_to_folders(config: Config, kept: List[str]) -> Optional[str]:
    """Why SPOOL and EXECUTE must not be emptied, if they are not clearly HTCondor's alone."""
    cause = _objection_to_spool(config) if config.has_queue else None
    if cause:
        return cause
    # Check EXECUTE too, since the daemons empty it when they start, whatever is in it.
    for entry in (entry for folder in config.execute for entry in _entries(folder)):
        known = entry.name == "lost+found" or str(entry) in config.execute
        if not (known or _SCRATCH.fullmatch(entry.name)):
            return f"{entry} is not HTCondor's, and would be lost; check EXECUTE, or move it"
    for folder in (str(config.spool), *config.execute):
        for point in files.mount_points_under(folder):
            return f"a file system is mounted at {point}; unmount it first"
        cause = cause or files.would_be_lost(kept, folder)
    return cause


def _objection_to_spool(config: Config) -> Optional[str]:
    spool = config.spool
    if not any((spool / name).is_file() for name in ("spool_version", "job_queue.log")):
        return f"{spool} is not a spool that HTCondor has used; check SPOOL"
    allowed = {*config.words("SYSTEM_VALID_SPOOL_FILES"), *config.words("VALID_SPOOL_FILES")}
    logs = log_files(config)
    foreign = [
        entry.name
        for entry in _entries(spool)
        if not (_STATE.fullmatch(entry.name) or str(entry) in logs or entry.name == "lost+found")
        and not (files.is_old_home(entry.name) or any(entry.match(one) for one in allowed))
    ]
    if foreign:
        return (
            f"{spool} holds files that are not HTCondor's ({', '.join(foreign[:5])}); "
            "check SPOOL, move them away, or list them in VALID_SPOOL_FILES"
        )
    return None


def persistent_settings(config: Config) -> List[str]:
    """The files that `condor_config_val -set` has made."""
    folder = config["PERSISTENT_CONFIG_DIR"]
    return sorted(files.matching(folder, [".config.*"])) if os.path.isabs(folder) else []


def log_files(config: Config) -> Dict[str, str]:
    """Logs, history files and persistent settings, each with its path in an archive."""
    main = {*_MAIN_LOGS, *(f"{name}_LOG" for name in (*config.daemons, *_MAIN_PROGRAMS))}
    patterns = {config.log: ["ScheddRestartReport" + _ROTATED]}
    for name, value in config.values.items():
        if _LOG_SETTING.fullmatch(name) and os.path.isabs(value):
            folder = Path(value).parent.resolve()
            if name in main or folder in (config.log, config.spool):
                patterns.setdefault(folder, []).append(re.escape(Path(value).name) + _ROTATED)
    if os.path.isabs(config["PERSISTENT_CONFIG_DIR"]):
        folder = Path(config["PERSISTENT_CONFIG_DIR"]).resolve()
        patterns.setdefault(folder, []).append(r"\.config\..*")
    found = {}
    for folder, names in patterns.items():
        place = {config.log: "log", config.spool: "spool"}.get(folder, f"elsewhere{folder}")
        for entry in _entries(folder):
            if re.fullmatch("|".join(names), entry.name) and entry.is_file():
                found[str(entry)] = f"{place}/{entry.name}"
    return found


def _clear_spool(config: Config) -> None:
    """Delete the queue, the spooled files, the users' priorities and the scratch directories."""
    kept = config.words("VALID_SPOOL_FILES")
    doomed = [
        entry
        for entry in (_entries(config.spool) if config.has_queue else [])
        if _STATE.fullmatch(entry.name) and not any(entry.match(pattern) for pattern in kept)
    ]
    for folder in config.execute:
        doomed += [entry for entry in _entries(folder) if _SCRATCH.fullmatch(entry.name)]
    names = ["JOB_QUEUE_LOG", "ACCOUNTANT_DATABASE_FILE"] if config.has_queue else []
    databases = [config[name] for name in names]
    for path in [*map(str, doomed), *filter(os.path.isfile, databases)]:
        files.remove(path)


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
        # Without privilege, expect no daemons, since ours cannot be told from another pool's.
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
        # Ask the master to start it. By itself, the master backs off further after each crash.
        address = files.text(config["MASTER_ADDRESS_FILE"]).partition("\n")[0]
        command = [config.program("condor_on"), "-addr", address, "-daemon", name.upper()]
        # Let orphans end their jobs in a fast shutdown, for which they still need the procd.
        return Daemon(
            command, "master", log, orphan_signal=0 if name == "procd" else signal.SIGQUIT
        )

    def options_again(self, name: str, options: Sequence[str]) -> List[str]:
        return [word for word in options if not _IN_THE_FOREGROUND.fullmatch(word)]

    def is_chosen_by(self, environment: Dict[str, str]) -> bool:
        named = (one.get("CONDOR_CONFIG", _USUAL_FILE) for one in (environment, self.environment))
        return len(set(map(os.path.realpath, named))) == 1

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
        # The procd's line ends after the number, and the other daemons' lines go on.
        log, banner = (
            self.config[f"{name.upper()}_LOG"],
            re.compile(rb"\* PID = %d\s" % process.pid),
        )
        for path in (log, f"{log}.old"):
            with suppress(OSError), paths.reading(path) as lines:
                if predates(process, path) and any(map(banner.search, lines)):
                    return True
        return False

    def other_logs(self) -> Dict[str, str]:
        return log_files(self.config)

    def users_of_folders(self) -> Dict[str, str]:
        """Root's daemons open their logs and the queue as the owner of those folders."""
        folders = [home.path for home in self.homes if os.path.isdir(home.path)]
        return {path: processes.user_name(os.stat(path).st_uid) for path in folders}

    def configuration_files(self) -> List[str]:
        """The main file, whatever its name, is 'condor_config'. Those beside it are relative."""
        self._sources = sources(self.environment)
        folders = [*self.config.words("LOCAL_CONFIG_DIR"), self.config["PERSISTENT_CONFIG_DIR"]]
        found = [os.path.join(folder, "") for folder in folders if os.path.isabs(folder)]
        found += self._sources[1:] + persistent_settings(self.config)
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
    return _objection_to_folders(layout.config, kept)


def clear(layout: CondorLayout) -> None:
    _clear_spool(layout.config)
    remove_slot_cgroups(layout)


def reconfigure(layout: CondorLayout) -> None:
    """Signal the master, since condor_reconfig finds other hosts only through the collector."""
    master = Census(layout).main("master")
    if master:
        processes.send(master, signal.SIGHUP)


def remove_slot_cgroups(layout: CondorLayout) -> None:
    """Remove those that killed starters have left. No job may be starting."""
    # A starter names one after its EXECUTE and its slot, and puts it beside or below its own.
    folders = layout.config.execute if layout.config["BASE_CGROUP"] else []
    names = [glob.escape(f"condor{folder.replace('/', '_')}_slot") + "*" for folder in folders]
    places = ["/*" * depth for depth in range(1, 5)]
    cgroups.remove_empty(cgroups.matching(f"{place}/{name}" for place in places for name in names))


def replace_configuration_files(layout: CondorLayout, wanted: Dict[str, Record]) -> List[str]:
    """The names of those that were written or removed."""
    earlier: Dict[str, Optional[Record]] = {}

    def put(name: str, record: Optional[Record]) -> None:
        path = layout.path_of(name)
        present = file_records.read({name: path}).get(name)
        if present != record:
            earlier.setdefault(name, present)
            file_records.write(path, record)

    try:
        # Sorted by name, a folder comes before its files.
        for name in sorted(wanted):
            put(name, wanted[name])
        added, tried = set(_removable(layout, wanted)), set(wanted)
        while added - tried:
            for name in added:
                put(name, None)
            added, tried = set(_removable(layout, wanted)), tried | added
    except OSError:
        # Roll back within this call: with a broken configuration, a later call could not find the
        # files.
        for name in sorted(earlier, reverse=True):
            file_records.write(layout.path_of(name), earlier[name])
        raise
    return sorted(earlier)


def _removable(layout: CondorLayout, wanted: Dict[str, Record]) -> List[str]:
    """Files that were added to the baseline's folders, or else one that it names as a local file.

    Leave a file that was merely included from elsewhere: it may be somebody's only copy.
    """
    layout.config = Config(ask(layout.environment, *DUMP))
    folders = {os.path.normpath(layout.path_of(name)) for name in wanted if name.endswith("/")}
    added = [name for name in layout.configuration_files() if name not in wanted]
    added = [name for name in added if not name.endswith("/")]
    in_folders = [name for name in added if os.path.dirname(layout.path_of(name)) in folders]
    if in_folders or "_CONDOR_LOCAL_CONFIG_FILE" in map(str.upper, layout.environment):
        return in_folders
    # Take only the first that is read: a later one may have been named by another added file.
    local = layout.config.words("LOCAL_CONFIG_FILE")
    return [name for name in added[:1] if layout.path_of(name) in local]
