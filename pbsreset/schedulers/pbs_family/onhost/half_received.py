"""Finds and removes what a MoM had received of a job when it died.

A MoM makes a job's script and task folder before its job file. If it dies in between, no later MoM
knows of them, so they stay for ever. Nothing says whose job it was, so only a reset of all jobs
counts and removes them.
"""

import os
from contextlib import suppress
from typing import Dict, List

from pbsreset.toolkit.onhost import files
from pbsreset.toolkit.onhost.census import lock_holder, pid_in


def jobs(mom_home: str) -> List[str]:
    """The name, without its suffix, of each half-received job's files."""
    return list(_files_by_job(mom_home))


def discard(mom_home: str) -> None:
    files.remove(*(path for paths in _files_by_job(mom_home).values() for path in paths))


def _files_by_job(mom_home: str) -> Dict[str, List[str]]:
    folder, names = f"{mom_home}/mom_priv/jobs", set()
    with suppress(PermissionError):
        names = set(files.names(folder))
    found: Dict[str, List[str]] = {}
    for job, suffix in map(os.path.splitext, names):
        if suffix in (".SC", ".TK") and f"{job}.JB" not in names:
            found.setdefault(job, []).append(f"{folder}/{job}{suffix}")
    return {job: paths for job, paths in found.items() if _are_abandoned(paths, mom_home)}


def _are_abandoned(paths: List[str], mom_home: str) -> bool:
    """Whether no MoM runs, or they are older than it, so that it is not receiving this job."""
    lock = f"{mom_home}/mom_priv/mom.lock"
    # A MoM takes no job until it has locked this file and written its pid there.
    holder = lock_holder(lock)
    if holder is None or holder != pid_in(lock):
        return True
    with suppress(FileNotFoundError):
        return all(os.lstat(path).st_mtime <= os.path.getmtime(lock) for path in paths)
    return False
