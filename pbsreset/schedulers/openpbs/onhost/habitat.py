"""A new installation on this host: the files that it has, and building its PBS_HOME."""

import os
import re
import shutil
import time
from typing import Dict, Optional

from pbsreset.schedulers.openpbs.onhost import conf
from pbsreset.schedulers.openpbs.onhost.layout import PbsLayout
from pbsreset.toolkit.onhost import daemon_control, file_records, files, home, killing, processes
from pbsreset.toolkit.onhost.census import Census
from pbsreset.toolkit.onhost.file_records import Record
from pbsreset.toolkit.onhost.marks import Mark

_MOM_PARTS = "aux checkpoint mom_logs mom_priv pbs_environment spool undelivered"
_BUILDING = "PBSRESET_BUILDING"

_TEMPLATES = {
    "sched_config": "pbs_sched_config",
    "resource_group": "pbs_resource_group",
    "holidays": "pbs_holidays",
    "dedicated_time": "pbs_dedicated",
}


def interrupt(layout: PbsLayout, seconds: float) -> None:
    """Kill a habitat that an interrupted wipe has left running."""
    killing.kill_jobs([Mark("habitat", "", [f"{_BUILDING}={layout.home}"])], seconds)


def rebuild(layout: PbsLayout, datastore_user: Optional[str], seconds: float) -> None:
    home.clear(layout)
    environment = {**layout.environment, _BUILDING: layout.home}
    # Add the system's folders: the caller's PATH may lack the programs that habitat runs.
    environment["PATH"] = os.pathsep.join([*os.get_exec_path(environment), os.defpath.lstrip(":")])
    if datastore_user:
        environment["PBS_DATA_SERVICE_USER"] = datastore_user
    habitat = {"habitat": [f"{layout.conf.exec_dir}/libexec/pbs_habitat"]}
    began = time.monotonic()
    _make_folders(layout, environment, seconds)
    try:
        daemon_control.launch(habitat, environment, seconds)
    except OSError:
        # Run it again if it removed the datastore: on a busy host it uses PostgreSQL too soon.
        seconds -= time.monotonic() - began
        if seconds <= 0 or os.path.exists(f"{layout.home}/datastore"):
            raise
        daemon_control.stop(layout, None, seconds)
        daemon_control.launch(habitat, environment, seconds)
    # Wait for the end of the server that habitat started in order to make the default queue.
    processes.wait_for(
        lambda: not Census(layout).members("pbs_server"), seconds, lambda: "habitat's server"
    )
    furnish_mom_home(layout, seconds)
    if layout.conf.starts("MOM"):
        with open(f"{layout.mom_home}/mom_priv/config", "a") as config:
            config.write(system_uid_line())


def _make_folders(layout: PbsLayout, environment: Dict[str, str], seconds: float) -> None:
    """Run pbs_postinstall to create the home's folders.

    pbs_habitat does that only in an empty home, and this one may hold the old home.
    """
    programs = layout.conf.exec_dir
    script = f"{programs}/libexec/pbs_postinstall"
    if files.names(layout.home) and os.path.exists(script):
        part = "server" if os.path.exists(f"{programs}/sbin/pbs_server") else "execution"
        words = [script, part, conf.version(layout.conf), programs, layout.home, "", "sameconf"]
        command = ["/bin/sh", "-c", 'umask 022; exec "$@"', "sh", *words]
        daemon_control.launch({"pbs_postinstall": command}, environment, seconds)


def furnish_mom_home(layout: PbsLayout, seconds: float) -> None:
    """Copy the MoM's folders to PBS_MOM_HOME, of which habitat knows nothing."""
    if layout.mom_home != layout.home:
        parts = [f"{layout.home}/{part}" for part in _MOM_PARTS.split()]
        copy = [shutil.which("cp") or "/bin/cp", "-a", "--", *parts, layout.mom_home]
        daemon_control.launch({"cp": copy}, layout.environment, seconds)


def system_uid_line() -> str:
    """The line that the init script adds to the MoM's config at a first start."""
    if not os.path.exists("/etc/login.defs"):
        return ""
    uids = dict(re.findall(r"^(\w+)\s+(\d+)", files.text("/etc/login.defs"), re.MULTILINE))
    highest = uids.get("SYSTEM_UID_MAX", int(uids.get("UID_MIN", 1000)) - 1)
    return f"$restrict_user_maxsysid {highest}\n"


def scheduler_files(layout: PbsLayout) -> Dict[str, str]:
    """The content of each file in a new scheduler's folder."""
    folder = f"{layout.conf.exec_dir}/etc"
    found = file_records.read({name: f"{folder}/{file}" for name, file in _TEMPLATES.items()})
    return {name: found.get(name, {}).get("content", "") for name in _TEMPLATES}


def installed_records(layout: PbsLayout) -> Dict[str, Record]:
    """By name, as `config_files.read` gives them. pbs.conf is left to the caller."""
    status = os.stat(layout.home)
    owner = f"{status.st_uid}:{status.st_gid}"
    contents = {f"sched_priv/{name}": text for name, text in scheduler_files(layout).items()}
    contents["pbs_environment"] = "PATH=/bin:/usr/bin\n"
    for folder in layout.homes[1:]:
        contents[f"{folder.path}/pbs_environment"] = contents["pbs_environment"]
    contents["mom_priv/config"] = system_uid_line() if layout.conf.starts("MOM") else ""
    if not layout.conf.starts("SERVER"):
        contents = {name: contents[name] for name in contents if not name.startswith("sched_priv")}
    found = {name: {"mode": "0644", "owner": owner, "content": contents[name]} for name in contents}
    if layout.conf.starts("SERVER"):
        found["sched_priv/"] = {"mode": "0750", "owner": owner}
    return found


def installed_vnode(layout: PbsLayout) -> Dict[str, str]:
    """What this host's MoM reports of it. Empty if it runs none."""
    if not layout.conf.starts("MOM"):
        return {}
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 1024
    return {
        "Port": layout.conf.values.get("PBS_MOM_SERVICE_PORT", "15002"),
        "resources_available.arch": "linux",
        "resources_available.mem": f"{memory}kb",
        "resources_available.ncpus": str(os.cpu_count()),
    }
