"""Reads and writes this host's configuration files.

A file's name is 'pbs.conf', a path inside the home, or an absolute path. Its record has the keys
content, mode and owner, and link if it is a symbolic link.
"""

import os
import stat
from contextlib import suppress
from typing import Dict, List, Optional

from pbsreset.onhost import files
from pbsreset.schedulers.openpbs.onhost import conf

Record = Dict[str, str]

_SCHEDULER_FILES = ("sched_config", "resource_group", "holidays", "dedicated_time")
_MOM_FILES = ("mom_priv/config", "mom_priv/prologue", "mom_priv/epilogue")


def path_of(settings: conf.Conf, name: str) -> str:
    if name == "pbs.conf":
        return settings.path
    return os.path.join(settings.mom_home if name.startswith("mom_") else settings.home, name)


def read(scheduler_folders: List[str]) -> Dict[str, Record]:
    settings = conf.load()
    names = ["pbs.conf", "pbs_environment", *_MOM_FILES]
    with suppress(FileNotFoundError):
        found = os.listdir(path_of(settings, "mom_priv/config.d"))
        names += [f"mom_priv/config.d/{name}" for name in found]
    names += [f"{folder}/{name}" for folder in scheduler_folders for name in _SCHEDULER_FILES]
    records = {name: _record(path_of(settings, name)) for name in names}
    return {name: record for name, record in records.items() if record}


def _record(path: str) -> Optional[Record]:
    if not os.path.isfile(path):
        return None
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        return {
            "content": file.read().decode("utf-8", "surrogateescape"),
            "mode": f"{stat.S_IMODE(status.st_mode):04o}",
            "owner": f"{status.st_uid}:{status.st_gid}",
        }


def write(records: Dict[str, Optional[Record]]) -> None:
    settings = conf.load()
    for name, record in records.items():
        path = path_of(settings, name)
        if record is None:
            files.remove(path)
            continue
        os.makedirs(os.path.dirname(path), mode=0o750, exist_ok=True)
        with open(path, "wb") as file:
            file.write(record["content"].encode("utf-8", "surrogateescape"))
        os.chmod(path, int(record["mode"], 8))
