"""Recognises, empties and rebuilds this host's PBS_HOME."""

import glob
import os
import re
import time
from typing import Dict, List, Optional

from pbsreset.onhost import daemons as launcher
from pbsreset.onhost import files, killing, logs, processes
from pbsreset.onhost.marks import Mark
from pbsreset.schedulers.openpbs.onhost import conf, daemons, jobs
from pbsreset.schedulers.openpbs.onhost.census import Census, enabled

LOG_FOLDERS = ["*_logs*", "server_priv/accounting", "datastore/log", "datastore/pg_log"]
# A further scheduler's folders can have any name.
_DAY = "[0-9]" * 8 + "*"
LOG_FILES = ["*/" + _DAY, "*/accounting/" + _DAY, "*/sched_out*", "*/core*", "*_logs*.t*"]
_PRIVATE_FOLDERS = {"server_priv", "mom_priv", "sched_priv"}
_MOM_PARTS = [
    "aux",
    "checkpoint",
    "mom_logs",
    "mom_priv",
    "pbs_environment",
    "spool",
    "undelivered",
]
_BUILDING = "PBSRESET_BUILDING"


def objection(kept: List[str]) -> Optional[str]:
    """Why the home must not be replaced, if there is a reason."""
    settings = conf.load()
    if settings.values.get("PBS_DATA_SERVICE_HOST"):
        return "the datastore is on another host (PBS_DATA_SERVICE_HOST)"
    programs = [f"sbin/{daemon}" for daemon in enabled(settings) if daemon != "datastore"]
    for program in ["libexec/pbs_habitat", *programs]:
        if not os.access(f"{settings.exec_dir}/{program}", os.X_OK):
            return f"{settings.exec_dir}/{program} cannot be run; check PBS_EXEC"
    for home in settings.homes:
        if os.path.exists(home) and not os.path.isdir(home):
            return f"{home} is not a folder"
        names = set(os.listdir(home) if os.path.isdir(home) else []) - {"lost+found"}
        if names and not (names & _PRIVATE_FOLDERS and names & {"pbs_environment", "pbs_version"}):
            return (
                f"{home} is not recognisably a PBS_HOME: it needs server_priv or mom_priv, "
                f"and pbs_environment or pbs_version; check {settings.path}"
            )
        loss = files.would_be_lost([settings.exec_dir, settings.path, *kept], home)
        if loss:
            return loss
        for point in files.mount_points_under(home):
            return f"a file system is mounted at {point}, inside {home}; unmount it first"
    return None


def log_files() -> Dict[str, str]:
    settings, found = conf.load(), {}
    for home in settings.homes:
        # A folder behind a link may be shared with other programs, so only LOG_FILES count there.
        folders = [path for path in _matching(home, LOG_FOLDERS) if not os.path.islink(path)]
        paths = [
            *logs.files_under(home, folders),
            *filter(os.path.isfile, _matching(home, LOG_FILES)),
        ]
        prefix = "" if home == settings.home else "mom_home/"
        found.update({path: prefix + os.path.relpath(path, home) for path in paths})
    return found


def _matching(home: str, patterns: List[str]) -> List[str]:
    return [path for pattern in patterns for path in glob.glob(f"{glob.escape(home)}/{pattern}")]


def stop_everything(seconds: float) -> None:
    # An interrupted wipe may have left habitat running.
    killing.kill_jobs([Mark("habitat", "", [f"{_BUILDING}={conf.load().home}"])], seconds)
    daemons.stop(None, seconds)


def clear() -> None:
    settings = conf.load()
    if log_files():
        raise OSError(f"will not empty {settings.home}: it still holds logs")
    jobs.discard_all()
    for home in settings.homes:
        files.empty(home)
        os.makedirs(home, mode=0o755, exist_ok=True)


def rebuild(datastore_user: Optional[str], seconds: float) -> None:
    clear()
    settings = conf.load()
    environment = {**daemons.environment(settings), _BUILDING: settings.home}
    if datastore_user:
        environment["PBS_DATA_SERVICE_USER"] = datastore_user
    habitat = {"habitat": [f"{settings.exec_dir}/libexec/pbs_habitat"]}
    began = time.monotonic()
    try:
        launcher.launch(habitat, environment, seconds)
    except OSError:
        # On a busy host it may use PostgreSQL too soon. It then removes the datastore and gives up.
        seconds -= time.monotonic() - began
        if seconds <= 0 or os.path.exists(f"{settings.home}/datastore"):
            raise
        daemons.stop(None, seconds)
        launcher.launch(habitat, environment, seconds)
    # Habitat starts a server to make the default queue, and does not wait for it to end.
    processes.wait_for(
        lambda: not Census(settings).members("pbs_server"), seconds, lambda: "habitat's server"
    )
    furnish_mom_home(seconds)
    if settings.starts("MOM"):
        with open(f"{settings.mom_home}/mom_priv/config", "a") as config:
            config.write(_system_users_line())


def furnish_mom_home(seconds: float) -> None:
    """Habitat knows nothing of PBS_MOM_HOME."""
    settings = conf.load()
    if settings.mom_home != settings.home:
        parts = [f"{settings.home}/{part}" for part in _MOM_PARTS]
        copy = ["cp", "-a", "--", *parts, settings.mom_home]
        launcher.launch({"cp": copy}, settings.client_environment(), seconds)


def _system_users_line() -> str:
    """The init script adds this to the MoM's config at the first start."""
    if not os.path.exists("/etc/login.defs"):
        return ""
    with open("/etc/login.defs", errors="replace") as file:
        limits = dict(re.findall(r"^(SYSTEM_UID_MAX|UID_MIN)\s+(\d+)", file.read(), re.MULTILINE))
    return "$restrict_user_maxsysid %s\n" % limits.get(
        "SYSTEM_UID_MAX", int(limits.get("UID_MIN", 1000)) - 1
    )
