"""What slurmctld's files tell of when jobs and reservations were made, and nodes were used."""

import os
import re
from contextlib import suppress
from datetime import datetime
from typing import Dict, Iterable, List, NamedTuple, Set

from pbsreset.schedulers.slurm.onhost.conf import expand
from pbsreset.schedulers.slurm.onhost.layout import SlurmLayout
from pbsreset.toolkit.onhost import files, paths

_STAMP = re.compile(rb"\[(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)")
_CREATED = re.compile(rb"\S+ sched: Created reservation=(\S+) ")
_USED = re.compile(
    rb"^\[.* (?:JobId=\S+ (?:NodeList=|in \S+ on )(?!\(null\))(\S+)|Node (\S+) now responding)"
)
_MOST_LOG_BYTES = 4 << 20
# job_state holds each time in eight bytes, the highest first. The rest differs by release.
_SAVED_TIME = re.compile(rb"\0{4}(?=([\x50-\xff]...))", re.S)
_JOB_FOLDERS = ["hash.[0-9]/job.[0-9]*"]


class Traces(NamedTuple):
    """What shows that a slurmctld which no longer runs had a job. None of them covers every job."""

    jobs: List[str]
    """Those with files: batch jobs, and jobs that run."""
    times: List[int]
    """Every time in job_state, and so each saved job's time of submission."""
    saved_at: List[int]
    """When job_state was written, if there is one. A later job was lost with slurmctld."""

    def strangers(self, submitted: Dict[str, int]) -> List[str]:
        """Those of these jobs, each with its time of submission, that have left no trace."""
        jobs, times = set(self.jobs), set(self.times)
        return [
            job
            for job, moment in submitted.items()
            if not (job in jobs or moment in times or any(moment >= one for one in self.saved_at))
        ]


def traces(layout: SlurmLayout, on_hosts: Iterable[str]) -> Traces:
    folders = files.matching(layout.state, _JOB_FOLDERS) if layout.state else []
    found = Traces([*on_hosts, *(folder.rpartition(".")[2] for folder in folders)], [], [])
    with suppress(FileNotFoundError), paths.reading(f"{layout.state}/job_state") as file:
        found.times.extend(
            int.from_bytes(one, "big") for one in {*_SAVED_TIME.findall(file.read())}
        )
        found.saved_at.append(int(os.fstat(file.fileno()).st_mtime))
    return found


def jobs_stored_before(layout: SlurmLayout, moment: float) -> List[str]:
    """A batch job's folder is written once, when the job is submitted."""
    found = []
    for folder in files.matching(layout.state, _JOB_FOLDERS) if layout.state else ():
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


def nodes_used_since(log: str, moment: float) -> Set[str]:
    """Those that the end of slurmctld's log shows to have got a job, or to have come up."""
    found: Set[str] = set()
    with suppress(OSError, ValueError), paths.reading(log) as file:
        status = os.fstat(file.fileno())
        file.seek(max(0, status.st_size - _MOST_LOG_BYTES))
        lines = [line for line in file if _STAMP.match(line)]
        for used in filter(None, map(_USED.match, lines)):
            age = (_moment(lines[-1]) - _moment(used.string)).total_seconds()
            # The stamps are cut to whole seconds.
            if status.st_mtime - age + 1 >= moment:
                found.update(expand(os.fsdecode(used.group(1) or used.group(2))))
    return found


def _moment(line: bytes) -> datetime:
    stamp = _STAMP.match(line)
    return datetime.strptime(stamp.group(1).decode() if stamp else "", "%Y-%m-%dT%H:%M:%S")
