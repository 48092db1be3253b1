"""Finds what a private scheduler's jobs have started, where only its tag still shows that."""

import os
from typing import Dict, List, Sequence, Tuple

from pbsreset.toolkit.onhost import private_tags, processes
from pbsreset.toolkit.onhost.census import Census
from pbsreset.toolkit.onhost.layout import Layout
from pbsreset.toolkit.onhost.marks import Mark, Ties
from pbsreset.toolkit.onhost.processes import Process


def find(layout: Layout, known: Sequence[Mark]) -> List[Mark]:
    """For each user, a mark of the tagged orphans that are no daemon and no `known` job's."""
    home = layout.homes[0].path if layout.homes else ""
    if private_tags.tag_of(home) is None:
        return []
    census = Census(layout)
    tagged = {pid for pid in census.everyone if private_tags.is_tagged_for(home, pid)}
    daemons = set(census.members(*census.names()))
    own_names = {*layout.process_names, *layout.job_supervisors}

    def is_the_schedulers(process: Process) -> bool:
        # Go by the name too, since a daemon that is just starting may not be identified yet.
        is_named = process.name in own_names and processes.owner(process.pid) in (0, os.geteuid())
        return is_named or process in daemons

    # Mark only the top of each tagged process tree: the rest are tied through their parents.
    tops = [census.everyone[pid] for pid in tagged if census.everyone[pid].parent not in tagged]
    orphans = [process for process in tops if not is_the_schedulers(process)]
    tied_pids = {process.pid for process in Ties(known).scan()} if orphans else set()
    by_user: Dict[str, List[Tuple[int, int]]] = {}
    for process in orphans:
        if process.pid not in tied_pids and processes.is_alive(process):
            user = processes.user_name(processes.owner(process.pid))
            by_user.setdefault(user, []).append((process.pid, process.started))
    return [Mark(f"unknown ({user}'s)", user, processes=found) for user, found in by_user.items()]
