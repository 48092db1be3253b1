"""Reports the files that a removed DAG leaves, and that would change its next run."""

import glob
import os
import re
from contextlib import suppress

from pbsreset.plugin import ResetFailed
from pbsreset.schedulers.htcondor.pool import Pool
from pbsreset.toolkit.onhost import processes

DAGMAN = "condor_dagman"
IS_DAGMAN = 'JobUniverse =?= 7 && regexp("(^|/)condor_dagman$", Cmd) =?= true'
FACT = "htcondor-dags"
_WORD = re.compile(r"(?:'(?:[^']|'')*'|[^\s'])+")
_QUOTED = re.compile(r"'((?:[^']|'')*)'")


def split_arguments(text: str) -> list[str]:
    """A job's Arguments: single quotes keep blanks, and within them '' is one quote."""
    return [
        _QUOTED.sub(lambda quoted: quoted[1].replace("''", "'"), word)
        for word in _WORD.findall(text)
    ]


def files_of(folder: str, arguments: list[str]) -> dict[str, str]:
    """From DAGMan's command line: the start of its rescue files' names, and its lock file."""
    options = [(option.lower(), value) for option, value in zip(arguments, arguments[1:])]
    dags = [value for option, value in options if option == "-dag"]
    if not dags:
        return {}
    stem = dags[0] + ("_multi" if len(dags) > 1 else "")
    lock = dict(options).get("-lockfile", f"{dags[0]}.lock")
    return {os.path.join(folder, stem): os.path.join(folder, lock)}


def leftovers(dags: dict[str, str]) -> list[str]:
    found = []
    for stem, lock in sorted(dags.items()):
        if rescues := sorted(glob.glob(f"{glob.escape(stem)}.rescue[0-9][0-9][0-9]")):
            found.append(
                f"rescue file {rescues[-1]} makes the next run of its DAG skip finished nodes; "
                "to start afresh, submit it with -force"
            )
        if os.path.lexists(lock):
            found.append(
                f"lock file {lock} makes the next run of its DAG try to recover this one; "
                "to start afresh, delete it"
            )
    return found


def record(pool: Pool) -> bool:
    """Journal the DAGs before they go, nested ones included. Say if there are any."""
    found: dict[str, str] = {}
    for dagman in pool.serving_jobs(DAGMAN):
        if folder := processes.link(dagman.pid, "cwd"):
            found |= files_of(folder, processes.arguments(dagman.pid))
    with suppress(ResetFailed):
        pool.require("schedd")
        for ad in pool.jobs(IS_DAGMAN, "Iwd", "Arguments"):
            found |= files_of(str(ad.get("Iwd")), split_arguments(str(ad.get("Arguments"))))
    earlier = pool.context.fact(FACT) or {}
    if found.keys() - earlier.keys():
        pool.context.keep_fact(FACT, earlier | found)
    return bool(found)
