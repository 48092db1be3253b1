"""The schedd's record of its queue and its users, for what the schedd cannot be asked."""

import os
import re
import stat
from collections.abc import Iterable
from contextlib import suppress

from pbsreset.schedulers.htcondor.daemons import literal
from pbsreset.schedulers.htcondor.onhost.config import Config
from pbsreset.toolkit.onhost import files, paths

# 101 makes an ad, 102 removes it, and 103 sets an attribute. A job's key is CLUSTER.PROC, with -1
# for all, and a user's is 0.NUMBER.
_ENTRY = re.compile(rb"102 (\d+)\.-1\s|103 (\d+)\.-?\d+ QDate (\d+)\s")
_USERS_NUMBER = re.compile(rb"^101 0+\.(\d+) ", re.MULTILINE)
# The schedd keeps this number, and those below it, for itself.
_LAST_RESERVED_NUMBER = 1
# The log's own sequence number, which must be its first entry.
_HEADING = re.compile(rb"(107 .*\n)?")


def path(config: Config) -> str:
    return config["JOB_QUEUE_LOG"] or f"{config.spool}/job_queue.log"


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


def add_users(log: str, users: Iterable[str]) -> None:
    """Give each USER@DOMAIN a record, as a first submission does. The schedd must be stopped.

    In 23.9.6, `condor_qusers -add` reports success and adds nobody.
    """
    log = paths.resolve(log)
    with paths.reading(log) as file:
        content, status = file.read(), os.fstat(file.fileno())
    last = max([_LAST_RESERVED_NUMBER, *map(int, _USERS_NUMBER.findall(content))])
    records = "".join(
        f"101 0.{number} Owner (empty)\n"
        f"103 0.{number} User {literal(user)}\n"
        f"103 0.{number} Owner {literal(user.rpartition('@')[0])}\n"
        f"103 0.{number} Enabled 1\n"
        for number, user in enumerate(users, last + 1)
    )
    # Put them at the start: a killed schedd may have left half a transaction at the end.
    content = _HEADING.sub(lambda heading: heading[0] + os.fsencode(records), content, count=1)
    files.write(log, content, stat.S_IMODE(status.st_mode), (status.st_uid, status.st_gid))
