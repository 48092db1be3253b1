"""Finds the processes that have lost their parent, and that a job may have left behind."""

import os
from typing import Dict, List, Sequence

from pbsreset.toolkit.onhost import processes
from pbsreset.toolkit.onhost.processes import Process, user_name


def among(everyone: Dict[int, Process], own_programs: Sequence[str]) -> List[Process]:
    """The orphans that a job may have left.

    `own_programs` has the prefixes of the names of the scheduler's daemons and commands.
    """
    own = {pid for pid, one in everyone.items() if one.name.startswith(tuple(own_programs))}
    # An orphan is adopted by init, or by the subreaper that adopted the scheduler's daemons.
    # Count only root's and our own as daemons: another user's command may lead a session too.
    daemons = [
        pid
        for pid in own
        if _is_detached(everyone[pid], everyone) and processes.owner(pid) in (0, os.geteuid())
    ]
    adopters = {1, *(everyone[pid].parent for pid in daemons)} - own
    # Each job has a session of its own. Session 0 is one from outside our pid namespace.
    no_jobs = {0, os.getsid(0), *(everyone[pid].session for pid in adopters & everyone.keys())}
    return [
        process
        for pid, process in everyone.items()
        if process.parent in adopters
        and pid not in own
        and process.session not in no_jobs
        # Skip a process whose session leader is alive: the leader is judged in its place.
        and _is_detached(process, everyone)
        and not processes.in_container(pid)
    ]


def _is_detached(process: Process, everyone: Dict[int, Process]) -> bool:
    """Whether it leads its session, or has outlived the leader, as after a daemon's second fork."""
    is_leaderless = process.session != 0 and process.session not in everyone
    return process.session == process.pid or is_leaderless


def starter(process: Process) -> str:
    """The user who started it, also through sudo."""
    owner = processes.owner(process.pid)
    environment = processes.raw_environment(process.pid) if owner == 0 else b""
    return processes.variable(environment, "SUDO_USER") or user_name(owner)
