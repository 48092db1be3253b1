"""What a new installation has on this host, going by PBS_EXEC and the machine."""

import os
import re
from typing import Dict

from pbsreset.schedulers.openpbs.onhost.layout import PbsLayout
from pbsreset.toolkit.onhost import file_records, files
from pbsreset.toolkit.onhost.file_records import Record

_TEMPLATES = {
    "sched_config": "pbs_sched_config",
    "resource_group": "pbs_resource_group",
    "holidays": "pbs_holidays",
    "dedicated_time": "pbs_dedicated",
}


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


def records(layout: PbsLayout) -> Dict[str, Record]:
    """By name, as `config_files.read` gives them. pbs.conf is left to the caller."""
    status = os.stat(layout.home)
    owner = f"{status.st_uid}:{status.st_gid}"
    contents = {f"sched_priv/{name}": text for name, text in scheduler_files(layout).items()}
    contents["pbs_environment"] = "PATH=/bin:/usr/bin\n"
    for home in layout.homes[1:]:
        contents[f"{home.path}/pbs_environment"] = contents["pbs_environment"]
    contents["mom_priv/config"] = system_uid_line() if layout.conf.starts("MOM") else ""
    if not layout.conf.starts("SERVER"):
        contents = {name: contents[name] for name in contents if not name.startswith("sched_priv")}
    found = {name: {"mode": "0644", "owner": owner, "content": contents[name]} for name in contents}
    if layout.conf.starts("SERVER"):
        found["sched_priv/"] = {"mode": "0750", "owner": owner}
    return found


def vnode(layout: PbsLayout) -> Dict[str, str]:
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
