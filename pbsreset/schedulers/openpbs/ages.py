"""Finds the jobs and reservations that were made before some moment."""

from __future__ import annotations

import re
import time
from contextlib import suppress

from pbsreset.schedulers.openpbs.cluster import PbsCluster
from pbsreset.toolkit.onhost import files, paths

# The time, the kind of record, and a job or reservation. Subjobs are left to their array.
_RECORD = re.compile(rb"(\d\d/\d\d/\d{4} \d\d:\d\d:\d\d);(\w);([A-Z]?\d+(?:\[\])?\.[^;]*);")
_MADE, _GONE = b"QU", b"ADEFKTk"
# A busy site's accounting fills gigabytes, so only this many of the daily files are read.
_MOST_DAYS_READ = 14


def on_the_server(cluster: PbsCluster, moment: float) -> list[str]:
    request, server = cluster.context.request, cluster.server

    def covers(name: str, owner: str) -> bool:
        return request.user in (None, owner.partition("@")[0]) and not request.spares(name)

    reservations = {
        name: about
        for name, about in server.status("reservation", "", ["Reserve_Owner", "ctime"]).items()
        if request.only != "jobs" and covers(name, about.get("Reserve_Owner", ""))
    }
    queues = {name.partition(".")[0] for name in reservations}
    jobs = server.request("list old jobs", "older_jobs", int(moment), server.with_history())
    return [
        f"job {name}"
        for name, job in jobs.items()
        if covers(name, job.get("euser") or job.get("Job_Owner", ""))
        and (request.only != "reservations" or job.get("queue") in queues)
    ] + [
        f"reservation {name}"
        for name, about in reservations.items()
        if float(about.get("ctime", moment)) < moment
    ]


def in_the_accounting(home: str, moment: float) -> list[str]:
    """The jobs and reservations from before `moment` that the accounting log shows no end of.

    It is for a server that is down, whose datastore cannot be read.
    """
    made: dict[bytes, bytes] = {}
    for path in sorted(files.matching(home, ["server_priv/accounting/[0-9]*"]))[-_MOST_DAYS_READ:]:
        with suppress(OSError), paths.reading(path) as file:
            for stamp, kind, name in (one.groups() for one in map(_RECORD.match, file) if one):
                if kind in _MADE:
                    made.setdefault(name, stamp)
                elif kind in _GONE:
                    made.pop(name, None)
    return [
        f"{'job' if name[:1].isdigit() else 'reservation'} {name.decode(errors='replace')}"
        for name, stamp in made.items()
        if time.mktime(time.strptime(stamp.decode(), "%m/%d/%Y %H:%M:%S")) < moment
    ]
