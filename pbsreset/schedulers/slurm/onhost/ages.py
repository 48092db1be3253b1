"""What slurmctld's files tell of when its jobs and reservations were made."""

import os
import re
from contextlib import suppress
from datetime import datetime
from typing import Dict, List

from pbsreset.schedulers.slurm.onhost.layout import SlurmLayout
from pbsreset.toolkit.onhost import files, paths

_STAMP = re.compile(rb"\[(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)")
_CREATED = re.compile(rb"\S+ sched: Created reservation=(\S+) ")


def jobs_stored_before(layout: SlurmLayout, moment: float) -> List[str]:
    """A batch job's folder is written once, when the job is submitted."""
    found = []
    for folder in files.matching(layout.state, ["hash.[0-9]/job.[0-9]*"]) if layout.state else ():
        with suppress(OSError):
            if os.lstat(folder).st_mtime < moment:
                found.append(folder.rpartition(".")[2])
    return found


def reservations_created(log: str) -> Dict[str, float]:
    """When each name was last given to a new one. Slurm records that only in its log."""
    stamps, last = {}, b""
    with suppress(OSError, ValueError), paths.reading(log) as file:
        for line in file:
            if line.startswith(b"["):
                last = line
                created = b"Created reservation=" in line and _CREATED.match(line)
                if created:
                    stamps[os.fsdecode(created.group(1))] = line
        # Count back from the last line, since the daemon may have another time zone than we do.
        written = os.fstat(file.fileno()).st_mtime
        return {
            name: written - (_moment(last) - _moment(line)).total_seconds()
            for name, line in stamps.items()
        }
    return {}


def _moment(line: bytes) -> datetime:
    stamp = _STAMP.match(line)
    return datetime.strptime(stamp.group(1).decode() if stamp else "", "%Y-%m-%dT%H:%M:%S")
