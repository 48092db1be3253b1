"""Finds the prologues, epilogues, hooks and copies that the MoM runs outside a job's session."""

import os
import re
from contextlib import suppress
from typing import Dict, List, Optional

from pbsreset.onhost import processes
from pbsreset.onhost.marks import Mark, user_name
from pbsreset.schedulers.openpbs.onhost.census import Census
from pbsreset.schedulers.openpbs.onhost.conf import Conf

_JOB_IN_HOOK_INPUT = re.compile(rb"^pbs\.event\(\)\.job\.id=(\S+)$", re.MULTILINE)


def marks(settings: Conf, census: Census, owners: Dict[str, str]) -> List[Mark]:
    moms = {pid for pid, process in census.everyone.items() if process.name == "pbs_mom"}
    private, found = f"{settings.mom_home}/mom_priv/", []
    for pid, process in census.everyone.items():
        if process.parent in moms or (process.parent == 1 and processes.owner(pid) == 0):
            job = _job_served(processes.arguments(pid), private)
            if job and not processes.in_container(pid):
                found.append(Mark(job, owners.get(job, ""), processes=[(pid, process.started)]))
    # To copy a job's files, the MoM forks and becomes the job's owner.
    mom = census.main("pbs_mom")
    for fork in (census.everyone[pid] for pid in moms):
        owner = processes.owner(fork.pid)
        if mom and fork.parent == mom.pid and owner not in (None, processes.owner(mom.pid)):
            job = f"(file copy {fork.pid})"
            found.append(Mark(job, user_name(owner), processes=[(fork.pid, fork.started)]))
    return found


def _job_served(words: List[str], private: str) -> Optional[str]:
    # A script's interpreter and its option may come first.
    for word, following in zip(words[:3], words[1:]):
        is_script = word.endswith(("/prologue", "/epilogue")) and re.match(r"\d", following)
        if is_script and os.path.realpath(os.path.dirname(word)) + "/" == private:
            return following
    if "--hook" in words and "-i" in words[:-1]:
        given = os.path.realpath(words[words.index("-i") + 1])
        if given.startswith(private + "hooks/tmp/hook_execjob_"):
            with suppress(OSError), open(given, "rb") as file:
                job = _JOB_IN_HOOK_INPUT.search(file.read())
                return os.fsdecode(job.group(1)) if job else None
    return None
