"""What this host's daemons would read if they were started now."""

import mmap
import os
import re
from contextlib import suppress
from datetime import datetime
from typing import List

from pbsreset.schedulers.openpbs.onhost.layout import PbsLayout
from pbsreset.toolkit.onhost import files, paths, processes
from pbsreset.toolkit.onhost.census import Census

# Beside a daemon's lock file. The folder config.d itself changes when a file is taken out.
_READ_AT_SIGHUP = {
    "pbs_mom": ["config", "config.d", "config.d/*"],
    "pbs_sched": ["sched_config", "resource_group", "holidays", "dedicated_time"],
}
_OF_THE_DATASTORE = ["datastore/postgresql.conf", "datastore/pg_hba.conf"]
# A process's start is known only to a clock tick.
_SLACK_SECONDS = 0.02
_LOGGED_AT_SIGHUP = (b";read_config;max_check_poll", b";restart;restart on signal")
_LOGGED_TIME = re.compile(rb"(\d\d/\d\d/\d{4} \d\d:\d\d:\d\d)(\.\d+)?;")
_ZONE_STEP_SECONDS = 900
_VNODE = re.compile(r"^\s*([^\s:#$]+)\s*:", re.MULTILINE)


def note_reading(layout: PbsLayout, names: List[str]) -> None:
    """Touch their lock files after a SIGHUP, since a log may omit it or have only whole seconds."""
    for name in names:
        with suppress(FileNotFoundError):
            path = layout.daemon(name).pid_file
            status = os.lstat(path)
            # Advance only the inode's time. The content's time tells whether the clock was set.
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=False)


def changed_files(layout: PbsLayout, prefix: str) -> List[str]:
    """Those that a running daemon, whose name begins so, is not known to have read."""
    census, found = Census(layout), []
    for name in census.names():
        daemon, main = layout.daemon(name), census.main(name)
        if not main or daemon.is_helper or not name.startswith(prefix):
            continue
        started = processes.start_time(main) + _SLACK_SECONDS
        at_start = [layout.conf.path, f"{layout.home}/pbs_environment"]
        if name == "datastore":
            at_start = files.matching(layout.home, _OF_THE_DATASTORE)
        patterns = _READ_AT_SIGHUP.get(name.partition(" ")[0], [])
        at_sighup = files.matching(os.path.dirname(daemon.pid_file), patterns)
        signalled = max(started, _changed_at(daemon.pid_file))
        found += [path for path in at_start if _changed_at(path) > started]
        edited = [path for path in at_sighup if _changed_at(path) > signalled]
        logged = _logged_sighup(daemon.log) if edited and daemon.log else 0.0
        found += [path for path in edited if _changed_at(path) > logged]
    return sorted(set(found))


def _changed_at(path: str) -> float:
    """Go by the inode, since a new mode, or an old file moved into place, can stop a daemon too."""
    with suppress(FileNotFoundError):
        return max(os.stat(path).st_ctime, os.lstat(path).st_ctime)
    return 0.0


def _logged_sighup(folder: str) -> float:
    """When the newest log says that the daemon read its files. 0 if it does not say."""
    with suppress(OSError, ValueError):
        path = max(files.matching(folder, ["[0-9]" * 8]))
        with paths.reading(path, trust_folder=True) as file:
            written = os.fstat(file.fileno()).st_mtime
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as log:
                read = _time_of_line(log, max(map(log.rfind, _LOGGED_AT_SIGHUP)))
                # Take the daemon's time zone from its last line, since the caller's may differ.
                offset = written - _time_of_line(log, len(log) - 1)
        zone = round(offset / _ZONE_STEP_SECONDS) * _ZONE_STEP_SECONDS
        return read + zone if abs(offset - zone) < 2 else 0.0
    return 0.0


def _time_of_line(log: mmap.mmap, place: int) -> float:
    """Of the line around that place, as if it were UTC."""
    found = place > 0 and _LOGGED_TIME.match(log[log.rfind(b"\n", 0, place) + 1 : place])
    if not found:
        raise ValueError(place)
    when = datetime.strptime(found.group(1).decode() + " +0000", "%m/%d/%Y %H:%M:%S %z")
    return when.timestamp() + float(found.group(2) or 0)


def defined_vnodes(layout: PbsLayout) -> List[str]:
    homes = layout.moms(processes.scan()).values()
    found = [path for home in homes for path in files.matching(home, ["mom_priv/config.d/*"])]
    return sorted({name for path in found for name in _VNODE.findall(files.text(path))})
