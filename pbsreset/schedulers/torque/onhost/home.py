"""Recognises this host's Torque home, and returns it to how it was installed.

Torque has no program that makes a home. So its folders stay, with the files that say where the
server is, and a wipe that was interrupted leaves a home that is still recognised.
"""

import os
import re
from contextlib import suppress
from typing import Dict, Optional

from pbsreset.onhost import files, logs
from pbsreset.schedulers.torque.onhost import daemons, jobs

_LOG_FOLDERS = [
    *daemons.LOGS.values(),
    "job_logs",
    "server_priv/accounting",
    "sched_priv/accounting",
]
_PRIVATE_FOLDERS = ["server_priv", "mom_priv", "sched_priv"]
_JOB_FOLDERS = ["aux", "checkpoint", "spool", "undelivered"]
_RECORD_FOLDERS = ["mom_priv/jobs", "server_priv/jobs", "server_priv/arrays", "server_priv/queues"]
# Daemons can be told to log anywhere.
_LIKE_A_LOG = re.compile(r"log(?!ue)|account|sched_out|/\d{8}")
_MOM_CONFIG = "mom_priv/config"
_KEPT = [
    "server_name",
    "pbs_environment",
    _MOM_CONFIG,
    "mom_priv/mom.layout",
    daemons.SCHEDULER_LOCK,
]
_CONFIGURATION = [
    "server_name",
    "pbs_environment",
    "torque.cfg",
    "server_priv/serverdb",
    "server_priv/nodes",
    "server_priv/mom_hierarchy",
    "sched_priv/sched_config",
    "sched_priv/dedicated_time",
    "sched_priv/holidays",
    "sched_priv/resource_group",
    _MOM_CONFIG,
]
# What Torque 6.1.3 installs, less the comments and the options that are off.
_SCHEDULER_FILES = {
    "sched_config": (
        "by_queue: true all\nhelp_starving_jobs: true all\nsort_queues: true all\n"
        "sort_by: shortest_job_first all\nlog_filter: 256\ndedicated_prefix: ded\n"
        "max_starve: 24:00:00\nhalf_life: 24:00:00\nunknown_shares: 10\nsync_time: 1:00:00\n"
    ),
    "dedicated_time": "",
    "holidays": "",
    "resource_group": "",
}


def objection(home: str) -> Optional[str]:
    """Why the home must not be wiped, if there is a reason."""
    names = set(os.listdir(home)) if os.path.isdir(home) else set()
    if not (names >= {"server_name", "pbs_environment", "spool"} and names & set(_PRIVATE_FOLDERS)):
        return (
            f"{home} is not recognisably Torque's: it needs server_name, pbs_environment, spool, "
            "and server_priv or mom_priv"
        )
    if "pbs_version" in names or "datastore" in names:
        return f"{home} holds files of OpenPBS or PBS Professional"
    for folder in _PRIVATE_FOLDERS + _JOB_FOLDERS + _RECORD_FOLDERS:
        if os.path.islink(f"{home}/{folder}"):
            return f"{home}/{folder} is a link, and what it leads to may not be Torque's alone"
        for point in files.mount_points_under(f"{home}/{folder}"):
            return f"a file system is mounted at {point}, inside {home}; unmount it first"
    return None


def log_files(home: str) -> Dict[str, str]:
    found = logs.files_under(home, _LOG_FOLDERS)
    for path, name in logs.files_under(home, _PRIVATE_FOLDERS).items():
        if _LIKE_A_LOG.search(name) and not name.startswith(tuple(_RECORD_FOLDERS)):
            found[path] = name
    return {**found, **{path: os.path.relpath(path, home) for path in daemons.core_files(home)}}


def describe(home: str) -> str:
    scripts = []
    with suppress(OSError):
        names = sorted(os.listdir(f"{home}/mom_priv"))
        scripts = [
            f"mom_priv/{name}" for name in names if name.startswith(("prologue", "epilogue"))
        ]
    texts = {name: _read(f"{home}/{name}") for name in _CONFIGURATION + scripts}
    return "".join(f"### {name}\n{text}\n" for name, text in texts.items() if text)


def clear(home: str, sbin: str) -> int:
    """Remove all jobs and configuration, and return the number of processors. No daemon may run."""
    cause = objection(home) or ("it still holds logs" if log_files(home) else None)
    if cause:
        raise OSError(f"will not empty {home}: {cause}")
    config = _read(f"{home}/{_MOM_CONFIG}")
    # Job numbers start again, and a new job must not find an old one's files in its $TMPDIR.
    for folder in re.findall(r"^[ \t]*\$tmpdir[ \t]+(/\S+)", config, re.M | re.I):
        for mark in jobs.recorded(home).values():
            files.remove(f"{folder}/{mark.job}")
    for folder in _JOB_FOLDERS:
        files.empty(f"{home}/{folder}")
    for folder in _PRIVATE_FOLDERS:
        _remove_files(home, folder)
    files.remove(f"{home}/torque.cfg")
    wiring = re.findall(r"^[ \t]*(\$pbsserver[ \t]+\S+)", config, re.M | re.I)
    if wiring:
        write(f"{home}/{_MOM_CONFIG}", "".join(line + "\n" for line in wiring))
    else:
        files.remove(f"{home}/{_MOM_CONFIG}")
    if os.path.isdir(f"{home}/sched_priv") and daemons.is_torques(f"{sbin}/pbs_sched"):
        for name, text in _SCHEDULER_FILES.items():
            write(f"{home}/sched_priv/{name}", text)
        write(f"{home}/{daemons.SCHEDULER_LOCK}", "")
    return os.cpu_count() or 1


def write(path: str, text: str) -> None:
    """Whole or not at all. The daemons refuse files that others may write to."""
    with open(path + ".new", "w", errors="surrogateescape") as file:
        os.fchmod(file.fileno(), 0o644)
        file.write(text)
    os.replace(path + ".new", path)


def _remove_files(home: str, folder: str) -> None:
    kept = [f"{home}/{name}" for name in _KEPT]
    for parent, _, names in os.walk(f"{home}/{folder}"):
        for name in names:
            if f"{parent}/{name}" not in kept:
                os.unlink(f"{parent}/{name}")


def _read(path: str) -> str:
    with suppress(OSError), open(path, errors="surrogateescape") as file:
        return file.read()
    return ""
