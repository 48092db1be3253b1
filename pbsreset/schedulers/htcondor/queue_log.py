"""Reads the schedd's record of its queue, for when the schedd does not answer."""

import re
from contextlib import suppress

from pbsreset.toolkit.onhost import paths

# 102 removes an ad, and 103 sets an attribute. An ad's key is CLUSTER.PROC, with -1 for all.
_ENTRY = re.compile(rb"102 (\d+)\.-1\s|103 (\d+)\.-?\d+ QDate (\d+)\s")


def submission_times(log: str) -> dict[int, int]:
    """Of each cluster of jobs that is still in the queue."""
    times: dict[int, int] = {}
    with suppress(OSError), paths.reading(log) as file:
        for removed, cluster, queued in (one.groups() for one in map(_ENTRY.match, file) if one):
            if removed:
                times.pop(int(removed), None)
            elif int(cluster):  # Cluster 0 holds the queue's own header and its users.
                times.setdefault(int(cluster), int(queued))
    return times
