"""A configuration file as a record of text, and back.

A record has `mode` and `owner`, a file's also `content`, and a symbolic link's also `link`.
A folder's path ends with a slash.
"""

import os
import stat
from typing import Dict, List, Mapping, Optional

from pbsreset.toolkit.onhost import files
from pbsreset.toolkit.onhost.layout import Layout

Record = Dict[str, str]


def read_all(layout: Layout, also: List[str]) -> Dict[str, Record]:
    """This host's configuration files, and those of these names."""
    return read({name: layout.path_of(name) for name in [*layout.configuration_files(), *also]})


def write_all(layout: Layout, records: Dict[str, Optional[Record]]) -> None:
    # Sorted by name, a folder comes before its files.
    for name, record in sorted(records.items()):
        write(layout.path_of(name), record)


def read(paths: Mapping[str, str]) -> Dict[str, Record]:
    """The record for each name whose path exists."""
    records = {name: _record(path) for name, path in paths.items()}
    return {name: record for name, record in records.items() if record}


def _record(path: str) -> Optional[Record]:
    if not (os.path.isdir if path.endswith("/") else os.path.isfile)(path):
        return None
    status = os.stat(path)
    record = {
        "mode": f"{stat.S_IMODE(status.st_mode):04o}",
        "owner": f"{status.st_uid}:{status.st_gid}",
    }
    if path.endswith("/"):
        return record
    if os.path.islink(path):
        record["link"] = os.readlink(path)
    with open(path, "rb") as file:
        return {**record, "content": file.read().decode("utf-8", "surrogateescape")}


def write(path: str, record: Optional[Record]) -> None:
    """None removes."""
    if record is None:
        files.remove(path.rstrip("/"))
        return
    user, group = map(int, record["owner"].split(":"))
    if path.endswith("/"):
        os.makedirs(path, exist_ok=True)
        os.chown(path, user, group)
        os.chmod(path, int(record["mode"], 8))
        return
    if "link" in record:
        files.remove(path)
        os.symlink(record["link"], path)
        path = os.path.realpath(path)
    os.makedirs(os.path.dirname(path), mode=0o750, exist_ok=True)
    content = record["content"].encode("utf-8", "surrogateescape")
    files.write(path, content, int(record["mode"], 8), (user, group))
