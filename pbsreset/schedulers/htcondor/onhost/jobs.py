"""Finds the jobs' processes on one host, with the daemons alive or dead."""

import os
import re
from typing import Dict, List, NamedTuple, Optional, Set, Tuple

from pbsreset.toolkit.onhost import paths, processes, procfs
from pbsreset.toolkit.onhost.marks import Mark
from pbsreset.toolkit.onhost.processes import Process, user_name

JOB_VARIABLE = "_CONDOR_JOB_AD"
# A daemon gives each child _CONDOR_ANCESTOR_<own pid>=<child's pid>:<time>:<random number>.
_ANCESTOR = re.compile(rb"\0(_CONDOR_ANCESTOR_(\d+)=(\d+):(\d+):\d+)(?=\0)")
_ATTRIBUTE = re.compile(rb'^(GlobalJobId|Owner) = "(.*)"$', re.MULTILINE)
_MOST_AD_BYTES = 1 << 20
# A slot's folder is dir_PID. From HTCondor 25 on, the job and its ad are in folders inside that.
_IN_SLOT = re.compile(r"(.*/dir_(\d+)[^/]*)(/[^/]+)?")
_AD_FILES = ("htcondor/.job.ad", ".job.ad", "scratch/.job.ad")


class Job(NamedTuple):
    id: str
    user: str


class Scratch:
    """Tells from a scratch directory which job it is for, if that job is our schedd's."""

    def __init__(self, execute: List[str], schedd: str) -> None:
        """Another host's `execute` folders are unknown: there, only the job's ad counts."""
        self._execute = {os.path.realpath(folder) for folder in execute}
        self._schedd = schedd
        self._known: Dict[str, Optional[Job]] = {}

    def job(self, folder: str) -> Optional[Job]:
        if folder not in self._known:
            slot = _IN_SLOT.fullmatch(folder)
            self._known[folder] = self._read(slot[1]) if slot else None
        return self._known[folder]

    def of_starter(self, starter: Process) -> Optional[str]:
        """Its slot's folder, which is named after its pid."""
        slot = _IN_SLOT.fullmatch(processes.link(starter.pid, "cwd") or "")
        if slot:
            return slot[1] if int(slot[2]) == starter.pid else None
        places = (f"{folder}/dir_{starter.pid}" for folder in self._execute)
        return next(filter(os.path.isdir, places), None)

    def _read(self, folder: str) -> Optional[Job]:
        parent, name = os.path.split(folder)
        if self._execute and os.path.realpath(parent) not in self._execute:
            return None
        ad = next(filter(None, (_read_ad(f"{folder}/{one}") for one in _AD_FILES)), {})
        schedd, _, rest = ad.get("GlobalJobId", "").partition("#")
        if not rest:
            return Job(name, "") if self._execute else None
        if schedd.lower() != self._schedd:
            return None
        return Job(rest.partition("#")[0], ad.get("Owner", ""))


def _read_ad(path: str) -> Dict[str, str]:
    try:
        # The job can replace this file with anything.
        with paths.reading(path) as file:
            text = file.read(_MOST_AD_BYTES)
    except OSError:
        return {}
    return {name.decode(): os.fsdecode(value) for name, value in _ATTRIBUTE.findall(text)}


def nearest_ancestor(environment: bytes) -> Optional[str]:
    """The last link of the chain from the master, which no process outside this job has."""
    links = _ANCESTOR.findall(environment)
    parents = {parent for _, parent, _, _ in links}
    ends = [(int(when), entry) for entry, _, child, when in links if child not in parents]
    return max(ends)[1].decode() if ends else None


def job_of(process: Process, scratch: Scratch) -> Optional[Job]:
    """For a starter or a DAGMan."""
    if process.name == "condor_dagman":
        ad_file = processes.variable(processes.raw_environment(process.pid), JOB_VARIABLE)
        return scratch.job(os.path.dirname(ad_file or ""))
    folder = process.name == "condor_starter" and scratch.of_starter(process)
    return scratch.job(folder) if folder else None


def _own_cgroups(child: Process) -> List[str]:
    """Those that a starter has made for its job. HTCondor names them after the slot."""
    named = [path for path in procfs.cgroups(child.pid) if re.search(r"slot\d[^/]*$", path)]
    return [path for path in named if path not in procfs.cgroups(child.parent)]


def marks(execute: List[str], schedd: str) -> List[Mark]:
    everyone, scratch = processes.table(), Scratch(execute, schedd)
    job_of_starter = {
        pid: job_of(one, scratch) for pid, one in everyone.items() if one.name == "condor_starter"
    }
    of_daemons: Set[str] = set()
    secrets: Dict[Job, Set[str]] = {}
    children: Dict[Job, List[Tuple[int, int]]] = {}
    slots: Dict[str, Job] = {}
    for pid, process in everyone.items():
        environment = processes.raw_environment(pid)
        ad_file = processes.variable(environment, JOB_VARIABLE)
        secret = nearest_ancestor(environment)
        job = job_of_starter.get(process.parent)
        if not job and ad_file and process.parent in job_of_starter:
            # On another host, the starter's folder is unknown if its process is unreadable.
            job = scratch.job(os.path.dirname(ad_file))
        if job:
            children.setdefault(job, []).append((pid, process.started))
            slots.update(dict.fromkeys(_own_cgroups(process), job))
        if not secret:
            continue
        job = scratch.job(os.path.dirname(ad_file)) if ad_file else None
        if job and not processes.in_container(pid):
            owner = job.user or user_name(processes.owner(pid))
            secrets.setdefault(Job(job.id, owner), set()).add(secret)
        elif not ad_file and process.name in ("condor_schedd", "condor_startd", "condor_starter"):
            of_daemons.update(link[0].decode() for link in _ANCESTOR.findall(environment))
    # Name a cgroup's processes, and not the cgroup, which the slot's next job will have too.
    for pid, process in everyone.items() if slots else ():
        for path in procfs.cgroups(pid) & slots.keys():
            children[slots[path]].append((pid, process.started))
    # Leave out the daemons' links, or a job that dropped its own would claim a daemon's family.
    ours = {job: sorted(found - of_daemons) for job, found in secrets.items()}
    found = sorted({*secrets, *children})
    return [Mark(job.id, job.user, ours.get(job, []), (), children.get(job, [])) for job in found]
