"""Reads when jobs ran from the MoM's log, and from the server's accounting log.

Both are stamped in the daemon's time zone, which need not be ours, and the MoM's can be off.
"""

import calendar
import os
import re
import time
from contextlib import suppress
from typing import BinaryIO, Dict, Iterator, List, NamedTuple, Pattern, Tuple

from pbsreset.toolkit.onhost import files, logs, paths

_DAYS_OF_LOGS = 3
_STAMP = re.compile(rb"^(\d\d)/(\d\d)/(\d{4}) (\d\d):(\d\d):(\d\d)", re.M)
# The kinds of record that concern a run: started, ended, rerun, deleted and aborted.
_ACCOUNTED = re.compile(
    rb"(?P<when>[\d/]{10} [\d:]{8})[.\d]*;(?P<kind>[SERDA]);(?P<job>[^;]+);"
    rb"(user=(?P<user>\S+) .*? start=(?P<start>\d+) .*?exec_host=(.*? end=(?P<end>\d+))?)?"
)
# Enough of a log's end to hold the start of its last line.
_TAIL_BYTES = 16384


class Life(NamedTuple):
    """One run of a job, in seconds since the epoch. A log's whole seconds are rounded outwards."""

    job: str
    user: str
    """Empty if unknown."""
    began: float
    ended: float


def in_accounting(home: str, moments: List[float]) -> List[Life]:
    """Empty if the logs begin after all of these moments."""
    runs: Dict[Tuple[str, int], Life] = {}
    unfinished: Dict[str, Tuple[str, int]] = {}
    for log, zone in _logs(f"{home}/server_priv/accounting", moments):
        for line in filter(None, map(_ACCOUNTED.match, log)):
            job = os.fsdecode(line["job"])
            if line["start"]:
                run, user = (job, int(line["start"])), os.fsdecode(line["user"])
                runs[run] = Life(job, user, run[1], int(line["end"] or line["start"]) + 1)
                unfinished[job] = run
            if line["kind"] != b"S" and job in unfinished:
                run = unfinished.pop(job)
                if not line["end"]:
                    # A job that is deleted by force gets no record of its end.
                    runs[run] = runs[run]._replace(ended=_as_utc(line["when"]) + zone + 1)
    return list(runs.values())


def in_mom_log(home: str, event: Pattern[bytes], moments: List[float]) -> List[Life]:
    """`event` matches the lines of a job's life. Its groups: when, job, and begins."""
    runs: Dict[str, List[Life]] = {}
    for log, zone in _logs(f"{home}/mom_logs", moments):
        for line in filter(None, map(event.match, log)):
            job, second = os.fsdecode(line["job"]), _as_utc(line["when"]) + zone
            if line["begins"]:
                runs.setdefault(job, []).append(Life(job, "", second, second + 1))
            elif job in runs:
                runs[job][-1] = runs[job][-1]._replace(ended=second + 1)
    return [life for lives in runs.values() for life in lives]


def _logs(folder: str, moments: List[float]) -> Iterator[Tuple[BinaryIO, float]]:
    """The last days' logs, each with the seconds to add to its stamps. None if all are too new."""
    has_begun = False
    for path in sorted(files.matching(folder, ["[0-9]" * 8]))[-_DAYS_OF_LOGS:]:
        with suppress(OSError), paths.reading(path) as log:
            first, zone = _STAMP.match(log.readline()), _zone(log)
            if first and not has_begun and _as_utc(first[0]) + zone > max(moments) + 1:
                return
            has_begun = True
            log.seek(0)
            yield log, zone


def _zone(log: BinaryIO) -> float:
    """The log's time zone, or ours if the log does not reveal it."""
    status = os.fstat(log.fileno())
    log.seek(max(0, status.st_size - _TAIL_BYTES))
    stamps = [found[0] for found in _STAMP.finditer(log.read(min(status.st_size, _TAIL_BYTES)))]
    zone = logs.time_zone(_as_utc(stamps[-1]), status.st_mtime) if stamps else 0
    return -time.localtime(status.st_mtime).tm_gmtoff if zone is None else zone


def _as_utc(stamp: bytes) -> int:
    """0 for a damaged one."""
    with suppress(ValueError):
        month, day, year, *clock = map(int, re.findall(rb"\d+", stamp))
        return calendar.timegm((year, month, day, *clock))
    return 0
