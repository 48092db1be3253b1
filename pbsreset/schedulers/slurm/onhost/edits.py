"""Finds the files that have changed since slurmctld read them, without asking it."""

import os
import re
import time
from contextlib import suppress
from datetime import datetime
from typing import List, Optional

from pbsreset.schedulers.slurm.onhost.conf import Conf
from pbsreset.schedulers.slurm.onhost.layout import SlurmLayout
from pbsreset.toolkit.onhost import logs, paths

# A deleted file has no change time, so check only for those without which a plugin cannot start.
_NEEDED = [
    ("TopologyPlugin", "tree", ["topology.conf", "topology.yaml"]),
    ("TopologyPlugin", "block", ["topology.conf", "topology.yaml"]),
    ("JobSubmitPlugins", "lua", ["job_submit.lua"]),
    ("BurstBufferType", "lua", ["burst_buffer.lua"]),
]
_LOGGED = re.compile(
    r"^\[(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3})\] (read_slurm_conf: backup)?", re.M
)
_LOG_BYTES = 1 << 20


def unread(layout: SlurmLayout) -> List[str]:
    """The changed files, but for slurm.conf and its includes, which HASH_VAL covers."""
    conf = layout.conf
    started = _started_at(layout.state) if layout.state else 0
    if not started:
        return []
    times = {path: _changed_at(path) for path in conf.all_files() if path not in conf.parts}
    # Ignore change times in the future, since they would still look new after a restart.
    newer = [path for path in times if started < times[path] <= time.time()]
    reconfigured = _reconfigured_at(conf["SlurmctldLogFile"]) if newer else 0
    found = [path for path in newer if times[path] > reconfigured]
    for key, plugin, names in _NEEDED:
        if plugin in conf[key] and not any(os.path.exists(layout.path_of(one)) for one in names):
            found.append(layout.path_of(names[0]))
    return found


def in_force_since(conf: Conf) -> Optional[float]:
    """When slurmctld started with slurm.conf and its includes as they are now, if it did."""
    started = _started_at(conf["StateSaveLocation"])
    return started if all(0 < _changed_at(path) <= started for path in conf.parts) else None


def _started_at(state: str) -> float:
    # slurmctld writes this file as it starts, and since 23.11 whenever it is reconfigured.
    return _changed_at(f"{state}/last_config_lite")


def _changed_at(path: str) -> float:
    """0 if it cannot be seen. Unlike the mtime, this is new when an old file is moved in."""
    with suppress(OSError):
        return max(os.stat(path).st_ctime, os.lstat(path).st_ctime)
    return 0


def _reconfigured_at(log: str) -> float:
    """Before 23.11, only the log tells. 0 if it does not."""
    with suppress(OSError, ValueError), paths.reading(log) as file:
        status = os.fstat(file.fileno())
        file.seek(max(0, status.st_size - _LOG_BYTES))
        lines = _LOGGED.findall(file.read(min(status.st_size, _LOG_BYTES)).decode("latin-1"))
        readings = [stamp for stamp, is_reading in lines if is_reading]
        zone = logs.time_zone(_as_utc(lines[-1][0]), status.st_mtime) if readings else None
        if zone is not None:
            return _as_utc(readings[-1]) + zone
    return 0


def _as_utc(stamp: str) -> float:
    return datetime.strptime(stamp + "+0000", "%Y-%m-%dT%H:%M:%S.%f%z").timestamp()
