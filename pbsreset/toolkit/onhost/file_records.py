"""A configuration file as a record of text, and back.

A record has `mode` and `owner`, a file's also `content`, and a symbolic link's also `link`.
A folder's path ends with a slash. What another user has made to lead elsewhere is not read:
its record says so under `unread`, and has no content.
"""

import os
import stat
import time
from contextlib import suppress
from pathlib import Path
from typing import Dict, List, Mapping, Optional

from pbsreset.toolkit.onhost import files, paths, processes
from pbsreset.toolkit.onhost.census import Census
from pbsreset.toolkit.onhost.layout import Layout

Record = Dict[str, str]

START_SLACK_SECONDS = 0.02
"""A process's start is known only to a clock tick."""


def read_all(layout: Layout, also: List[str]) -> Dict[str, Record]:
    """This host's configuration files, and those of these names."""
    return read({name: layout.path_of(name) for name in [*layout.configuration_files(), *also]})


def write_all(layout: Layout, records: Dict[str, Optional[Record]]) -> None:
    # Sorted by name, a folder comes before its files.
    for name, record in sorted(records.items()):
        write(layout.path_of(name), record)


def changed_at(path: str) -> float:
    """0 if there is no such file.

    Go by the inode's time, which also shows a new mode, or an old file that was moved into place.
    A file with a second name is the exception: its inode changed when it was given that name.
    """
    with suppress(FileNotFoundError):
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode) and status.st_nlink > 1:
            return status.st_mtime
        return max(status.st_ctime, os.lstat(path).st_ctime)
    return 0.0


def changed_since(layout: Layout, names: List[str], moment: float) -> List[str]:
    """Leaves out times in the future, since those would still look new after a restart."""
    return [name for name in names if moment < changed_at(layout.path_of(name)) <= time.time()]


def newer_than_readers(layout: Layout, readers: Dict[str, List[str]], moment: float) -> List[str]:
    """The files that have changed since then, and since the start of a daemon that reads them."""
    changed = changed_since(layout, list(readers), moment)
    if not changed:
        return []
    census = Census(layout)
    return [
        name
        for name in changed
        if any(
            processes.start_time(main) + START_SLACK_SECONDS < changed_at(layout.path_of(name))
            for main in filter(None, map(census.main, readers[name]))
        )
    ]


def in_closed_folders(layout: Layout, names: List[str]) -> List[str]:
    """Those of these files that other users cannot reach, whatever the file's own mode.

    An ordinary user's folders do not count: a private scheduler may well lie in a closed home.
    """
    if os.geteuid() != 0:
        return []
    return [name for name in names if not _is_reachable(layout.path_of(name))]


def _is_reachable(path: str) -> bool:
    folders = Path(os.path.realpath(path)).parents
    try:
        return all(folder.stat().st_mode & stat.S_IXOTH for folder in folders)
    except OSError:
        # The folder has gone, so nothing shows that it was open.
        return False


def read(paths: Mapping[str, str]) -> Dict[str, Record]:
    """The record for each name whose path exists."""
    records = {name: _record(path) for name, path in paths.items()}
    return {name: record for name, record in records.items() if record}


def _record(path: str) -> Optional[Record]:
    if not (os.path.isdir if path.endswith("/") else os.path.isfile)(path):
        return None
    try:
        if path.endswith("/"):
            with paths.held(path) as folder:
                return _ownership(os.stat(folder))
        with paths.reading(path) as file:
            record = _ownership(os.fstat(file.fileno()))
            record["content"] = file.read().decode("utf-8", "surrogateescape")
    except paths.Untrusted:
        record = _ownership(os.lstat(path.rstrip("/")))
        record.update(content="", unread="another user's link")
    return {**record, "link": os.readlink(path)} if os.path.islink(path) else record


def _ownership(status: os.stat_result) -> Record:
    return {
        "mode": f"{stat.S_IMODE(status.st_mode):04o}",
        "owner": f"{status.st_uid}:{status.st_gid}",
    }


def write(path: str, record: Optional[Record]) -> None:
    """None removes. What was not read cannot be written, and is left as it is."""
    if record is None:
        files.remove(path.rstrip("/"))
        return
    user, group = map(int, record["owner"].split(":"))
    if "unread" in record:
        return
    if path.endswith("/"):
        if os.path.islink(path[:-1]) and not paths.is_trusted(path):
            files.remove(path[:-1])
        with paths.made(path, 0o700) as folder:
            os.chown(folder, user, group)
            os.chmod(folder, int(record["mode"], 8))
        return
    if "link" in record:
        files.remove(path)
        with paths.held(os.path.dirname(path)) as folder:
            os.symlink(record["link"], f"{folder}/{os.path.basename(path)}")
        path = paths.resolve(path)
    with paths.made(os.path.dirname(path), 0o750):
        content = record["content"].encode("utf-8", "surrogateescape")
        files.write(path, content, int(record["mode"], 8), (user, group))
