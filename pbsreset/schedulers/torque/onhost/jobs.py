"""What this host's MoM knows of its jobs, read from files so that it works with the MoM dead."""

import os
import re
from contextlib import suppress
from typing import Dict, List, Optional

from pbsreset.schedulers.pbs_family.onhost import strays
from pbsreset.toolkit.onhost import files, processes
from pbsreset.toolkit.onhost.marks import Mark

# Match lines, and do not parse the XML, which a user's text can make ill-formed. That text never
# holds a bare "<", so it cannot imitate these lines, and a user's resources are indented further.
_FIELD = re.compile(rb"^  <(jobid|start_time)>([^<\n]+)</", re.M)
_ATTRIBUTE = re.compile(rb'^    <(Job_Owner|cookie|session_id) flags="\d+">([^<\n]+)</', re.M)
_LOG_EVENT = re.compile(
    rb"(?P<when>\d\d/\d\d/\d{4} \d\d:\d\d:\d\d)[.\d]*;\w+;[^;]+;Job;"
    rb"(?P<begins>TMomFinalizeJob3;job )?"
    rb"(?P<job>\d[^; ]*)(?: started, pid|;job was terminated|;obit sent|;removed job script)"
)


def marks(home: str) -> List[Mark]:
    return strays.added_to(list(recorded(home).values()), home, _LOG_EVENT, processes.table())


def held(home: str, user: Optional[str]) -> List[str]:
    """The names of the job files that the MoM still has."""
    if user is None:
        return _job_files(home)
    return [name for name, mark in recorded(home).items() if mark.user == user]


def recorded(home: str) -> Dict[str, Mark]:
    found = {}
    for name in _job_files(home):
        with suppress(PermissionError):
            mark = parse_job_file(os.fsencode(files.text(f"{home}/mom_priv/jobs/{name}")))
            found.update({name: mark} if mark else {})
    return found


def parse_job_file(content: bytes) -> Optional[Mark]:
    pairs = _FIELD.findall(content) + _ATTRIBUTE.findall(content)
    values = {name.decode(): os.fsdecode(value) for name, value in pairs}
    if "jobid" not in values:
        return None
    session, began = values.get("session_id", ""), values.get("start_time", "")
    return Mark(
        values["jobid"],
        values.get("Job_Owner", "").partition("@")[0],
        ["PBS_JOBCOOKIE=" + values["cookie"]] if "cookie" in values else [],
        # Add a second, since the time is rounded down.
        [(int(session), int(began) + 1)] if session.isdecimal() and began.isdecimal() else [],
    )


def discard_output(home: str, jobs: List[str]) -> None:
    """Remove the output that a MoM left in its spool when it was told to drop these jobs."""
    for stem in map(_file_stem, jobs):
        for stream in ("OU", "ER"):
            files.remove(f"{home}/spool/{stem}.{stream}")


def _file_stem(job: str) -> str:
    return re.sub(r"\[(\d+)\]", r"-\1", job)


def _job_files(home: str) -> List[str]:
    try:
        return [name for name in files.names(f"{home}/mom_priv/jobs") if name.endswith(".JB")]
    except PermissionError:
        # Take the names from the node files: a user may read job files, but not list them.
        return [_file_stem(job) + ".JB" for job in os.listdir(f"{home}/aux")]
