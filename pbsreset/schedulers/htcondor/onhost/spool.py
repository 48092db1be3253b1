"""What a wipe archives and deletes.

HTCondor's folders can lie anywhere, and the packages set LOCAL_DIR to /var. So no folder is ever
emptied: only files with the names that HTCondor gives its own are touched.
"""

import os
import re
from pathlib import Path
from typing import Dict, List, Optional, Union

from pbsreset.schedulers.htcondor.onhost.config import Config
from pbsreset.toolkit.onhost import files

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


def _entries(folder: Union[str, Path]) -> List[Path]:
    return [Path(folder, name) for name in files.names(str(folder))]


def objection(config: Config, kept: List[str]) -> Optional[str]:
    """Unless SPOOL and EXECUTE are recognisably HTCondor's, and HTCondor's alone."""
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


def clear(config: Config) -> None:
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
