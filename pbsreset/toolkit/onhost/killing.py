"""Kills the processes of marked jobs, however fast they fork."""

import os
import signal
from contextlib import suppress
from typing import Dict, Iterable, List, Set, Tuple

from pbsreset.toolkit.onhost import cgroups, processes
from pbsreset.toolkit.onhost.marks import Mark, Ties, own_lineage
from pbsreset.toolkit.onhost.processes import Process

# Stop looking for more to freeze after this many scans: a process that may not be signalled, such
# as a setuid one, can go on forking for ever.
_MOST_FREEZING_SCANS = 20


def kill_jobs(marks: List[Mark], seconds: float) -> int:
    """Return the number of processes killed, once a whole scan finds none."""
    ties, spared = Ties(marks), own_lineage()
    killed: Set[Tuple[int, int]] = set()
    left: Dict[int, Process] = {}
    its_cgroups = [path for mark in ties.marks for path in mark.cgroups]

    def none_left() -> bool:
        # Freeze all before killing any: a death would orphan children not yet seen.
        left.clear()
        for _ in range(_MOST_FREEZING_SCANS):
            known = len(left)
            for process in ties.scan():
                if process.pid not in spared and process.pid not in left:
                    left[process.pid] = process
                    # Count it now: a parent's death may take it along before its own signal.
                    if _freeze(process, ties):
                        killed.add((process.pid, process.started))
            if len(left) == known:
                break
        for process in left.values():
            processes.send(process, signal.SIGKILL)
        cgroups.thaw(its_cgroups if left else ())
        with suppress(TimeoutError):
            processes.wait_for(lambda: not any(map(processes.is_alive, left.values())), 1, names)
        return not left

    def names() -> str:
        return ", ".join(map(processes.describe, list(left.values())[:5])) + " to die"

    processes.wait_for(none_left, seconds, names)
    return len(killed)


def kill_trees(roots: Iterable[Process], seconds: float) -> None:
    """Kill these processes and all that descend from them."""
    identities = [(process.pid, process.started) for process in roots]
    if identities:
        kill_jobs([Mark("a daemon's helper", "", processes=identities)], seconds)


def jobs_ignoring(number: int, marks: List[Mark]) -> List[Mark]:
    """The jobs whose processes all ignore this signal, each with just those processes."""
    ties = Ties(marks)
    of_jobs: Dict[str, List[Process]] = {}
    for process in ties.scan():
        of_jobs.setdefault(ties.job_of(process) or "", []).append(process)
    return [
        Mark(job, "", processes=[(one.pid, one.started) for one in found])
        for job, found in of_jobs.items()
        if all(processes.ignores(one.pid, number) for one in found)
    ]


def _freeze(process: Process, ties: Ties) -> bool:
    """False if it has gone, or may not be signalled."""
    if processes.send(process, signal.SIGSTOP):
        return True
    # It has ended already, so suspend its process group: only that is quick enough to catch what
    # it forked. A group lies within one session, so every member of this one is the job's.
    if process.session in ties.sessions and process.session != os.getsid(0) and process.group > 1:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.group, signal.SIGSTOP)
    return False
