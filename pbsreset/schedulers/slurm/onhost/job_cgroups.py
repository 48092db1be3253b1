"""Finds the cgroups that slurmstepd makes for jobs, and leaves behind when it is killed."""

import glob
import os
import re
from typing import Collection, Dict, List

from pbsreset.schedulers.slurm.onhost.layout import SlurmLayout
from pbsreset.toolkit.onhost import cgroups, procfs

# Since 26.05 a job's cgroup is by default named by its SLUID, which does not tell its number.
_NAME = re.compile(r"job_(\d+)|s[0-9A-Z]{13}")


def by_job(layout: SlurmLayout) -> Dict[str, List[str]]:
    """The cgroups of each job, with those of unknown jobs under "".

    Empty if this Slurm uses no cgroups, since any that exist then belong to another Slurm.
    """
    conf = layout.conf
    plugins = [conf["ProctrackType"] or "cgroup", conf["TaskPlugin"], conf["JobAcctGatherType"]]
    if layout.user or not layout.nodes or not any("cgroup" in one for one in plugins):
        return {}
    # In a container, Slurm's slice lies in the container's cgroup.
    top = glob.escape(re.sub(r"/(init\.scope)?$", "", procfs.cgroup_paths(1).get("", "")))
    nodes = list(map(glob.escape, layout.nodes))
    scopes = ["slurmstepd", *(f"{node}_slurmstepd" for node in nodes)]
    patterns = [f"{top}/*.slice/{scope}.scope/*" for scope in scopes]
    # Version 1 has a tree of its own in each hierarchy.
    patterns += [f"/{name}/uid_*/job_*" for name in ("slurm", *(f"slurm_{one}" for one in nodes))]
    found: Dict[str, List[str]] = {}
    for path in sorted(cgroups.matching(patterns)):
        name = _NAME.fullmatch(os.path.basename(path))
        if name:
            found.setdefault(name.group(1) or "", []).append(path)
    return found


def remove(found: Dict[str, List[str]], alive: Collection[object] = ()) -> None:
    """Remove ended jobs' cgroups, or a job that reuses the id inherits counters and freezer state.

    The jobs that are `alive` keep theirs, which are empty for a moment as a step starts.
    """
    ended = [job for job in found if job not in alive and (job or not alive)]
    cgroups.remove_empty(path for job in ended for path in found[job])
