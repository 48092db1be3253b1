"""Finds what the daemons run outside a job's session: prologues, epilogues, hooks and copies."""

import os
import re
import signal
import time
from contextlib import suppress
from typing import Dict, List, Optional

from pbsreset.schedulers.openpbs.onhost import jobs
from pbsreset.schedulers.openpbs.onhost.layout import PbsLayout
from pbsreset.toolkit.onhost import files, killing, processes
from pbsreset.toolkit.onhost.census import Census
from pbsreset.toolkit.onhost.marks import Mark
from pbsreset.toolkit.onhost.processes import user_name

_JOB_IN_HOOK_INPUT = re.compile(r"^pbs\.event\(\)\.job\.id=(\S+)$", re.MULTILINE)
_STARTING_HOOK = re.compile("/hook_execjob_(begin|prologue)_")
# A periodic hook that has run for less than this is about to end by itself, as a rule. It is also
# how long a new fork of the server gets to show whether it is a hook.
_SHORT_RUN_SECONDS = 1.0


def marks(layout: PbsLayout, with_hook_runs: bool) -> List[Mark]:
    """For this host's jobs and their scripts, and if asked for periodic hooks in mid-run."""
    census = Census(layout)
    moms = layout.moms(census.everyone.values())
    of_jobs = jobs.marks(layout.conf, list(moms.values()), census.everyone)
    owners = {mark.job: mark.user for mark in of_jobs}
    of_scripts = [one for name in moms for one in _serving_jobs(name, moms[name], census, owners)]
    return [*of_jobs, *of_scripts, *(hook_runs(census) if with_hook_runs else [])]


def _serving_jobs(name: str, home: str, census: Census, owners: Dict[str, str]) -> List[Mark]:
    moms = {pid for pid, process in census.everyone.items() if process.name == "pbs_mom"}
    private, found = f"{home}/mom_priv/", []
    for pid, process in census.everyone.items():
        if process.parent in moms or (process.parent == 1 and processes.owner(pid) == 0):
            job = _job_served(processes.arguments(pid), private)
            if job and not processes.in_container(pid):
                found.append(Mark(job, owners.get(job, ""), processes=[(pid, process.started)]))
    # A MoM's child that runs as a user is staging that user's files.
    mom = census.main(name)
    for fork in (census.everyone[pid] for pid in moms):
        owner = processes.owner(fork.pid)
        if mom and fork.parent == mom.pid and owner not in (None, processes.owner(mom.pid)):
            job = f"(file copy {fork.pid})"
            found.append(Mark(job, user_name(owner), processes=[(fork.pid, fork.started)]))
    return found


def _job_served(words: List[str], private: str) -> Optional[str]:
    # Look at the first three words, since an interpreter and its option may precede the script.
    for word, following in zip(words[:3], words[1:]):
        is_script = word.endswith(("/prologue", "/epilogue")) and re.match(r"\d", following)
        if is_script and os.path.realpath(os.path.dirname(word)) + "/" == private:
            return following
    if "--hook" in words and "-i" in words[:-1]:
        given = os.path.realpath(words[words.index("-i") + 1])
        if given.startswith(private + "hooks/tmp/hook_execjob_"):
            job = _JOB_IN_HOOK_INPUT.search(files.text(given) if os.access(given, os.R_OK) else "")
            return job.group(1) if job else None
    return None


def runs_starting_hook(layout: PbsLayout) -> bool:
    """Whether a hook runs for a job's start. Only those have a fail_action that a kill sets off."""
    hooks = (process for process in processes.scan() if process.name == "pbs_python")
    return any(_STARTING_HOOK.search(" ".join(processes.arguments(one.pid))) for one in hooks)


def await_moms_forks(layout: PbsLayout, seconds: float) -> None:
    """Wait, for at most this long, until each present fork has ended or become a job's shell."""
    census = Census(layout)
    children = census.children(*layout.moms(census.everyone.values()))

    def is_a_fork(child: processes.Process) -> bool:
        now = processes.read(child.pid)
        return now is not None and (now.name, now.started) == ("pbs_mom", child.started)

    with suppress(TimeoutError):
        processes.wait_for(lambda: not any(map(is_a_fork, children)), seconds, lambda: "the forks")


def _server_forks(census: Census) -> List[processes.Process]:
    server = census.main("pbs_server")
    return [fork for fork in census.members("pbs_server") if server and fork.parent == server.pid]


def _catches_alarm(pid: int) -> bool:
    return processes.catches(pid, signal.SIGALRM)


def _is_hook_run(fork: processes.Process) -> bool:
    """Other forks send a mail or move a job. Only a hook sets an alarm and works in hooks/tmp."""
    has_own_alarm = _catches_alarm(fork.pid) and not _catches_alarm(fork.parent)
    return has_own_alarm or (processes.link(fork.pid, "cwd") or "").endswith("/hooks/tmp")


def _is_new(fork: processes.Process) -> bool:
    return time.time() - processes.start_time(fork) <= _SHORT_RUN_SECONDS


def hook_runs(census: Census) -> List[Mark]:
    """Periodic hooks in mid-run, which go on even after the hook is disabled or deleted."""
    return [
        Mark("(periodic hook)", "", processes=[(fork.pid, fork.started)])
        for fork in _server_forks(census)
        if not _is_new(fork) and _is_hook_run(fork)
    ]


def kill_hook_runs(layout: PbsLayout, hooks: List[str], seconds: float) -> None:
    """Kill the MoM's runs of these hooks, and all of the server's, which do not name their hook."""
    census = Census(layout)
    forks = _server_forks(census)

    def all_known() -> bool:
        return all(
            _is_hook_run(one) or not (_is_new(one) and processes.is_alive(one)) for one in forks
        )

    processes.wait_for(all_known, seconds, lambda: "the server's forks")
    prefixes = [f"/hook_exechost_periodic_{hook}_" for hook in hooks]
    on_mom = [
        child
        for child in census.children(*layout.moms(census.everyone.values()))
        if child.name == "pbs_python"
        and processes.owner(child.pid) == 0
        and any(prefix in word for word in processes.arguments(child.pid) for prefix in prefixes)
    ]
    killing.kill_trees([*filter(_is_hook_run, forks), *on_mom], seconds)
