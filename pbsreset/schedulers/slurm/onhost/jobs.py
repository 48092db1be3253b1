"""Ties this host's processes to jobs, and to prologs and epilogs, without asking a daemon."""

import os
import re
import signal
from typing import Dict, Iterator, List, Optional, Sequence, Set, Tuple

from pbsreset.schedulers.slurm.onhost import job_cgroups
from pbsreset.schedulers.slurm.onhost.conf import expand
from pbsreset.schedulers.slurm.onhost.layout import CONTROLLER, SLURMD, SlurmLayout
from pbsreset.toolkit.onhost import cgroups, files, killing, orphans, processes, procfs
from pbsreset.toolkit.onhost.census import Census
from pbsreset.toolkit.onhost.marks import Mark
from pbsreset.toolkit.onhost.processes import Process, user_name

_TITLE = re.compile(r"slurmstepd: \[(\d+)\.")
# Anyone can export SLURM_JOB_ID, and another cluster uses the same numbers. So a process is known
# by all of these together: the first as slurmstepd sets them, the second as salloc does.
_OF_A_TASK = ("SLURM_TASK_PID", "SLURM_JOB_ID", "SLURM_CONF")
_OF_AN_ALLOCATION = ("SLURM_JOB_ID", "SLURM_CONF", "SLURM_SUBMIT_DIR", "SLURM_JOB_NODELIST")
OWN_PROGRAMS = ("slurm", "munged", "mariadbd")

Life = Tuple[str, int, str, int, int]
"""A finished job, its owner's uid, its list of nodes, and when it began and ended."""

# The socket and job of each slurmstepd at the last look, by its pid and start. With hundreds of
# them, going through their open files again would be most of a survey's time.
_known_stepds: Dict[Tuple[int, int], Tuple[str, str]] = {}


def marks(layout: SlurmLayout, with_stepds: bool, lives: Sequence[Life] = ()) -> List[Mark]:
    """`with_stepds` makes each slurmstepd one of its job's processes. Not everyone may kill it."""
    everyone = processes.table()
    sessions: Dict[int, List[Process]] = {}
    for process in everyone.values():
        sessions.setdefault(process.session, []).append(process)
    found, stepds = [], _stepds(layout, everyone)
    for stepd, job in stepds.items():
        tasks = [one for one in sessions[stepd.session] if one.name != stepd.name]
        # A task with a terminal of its own leaves the session, and is found by its variables.
        owners = sorted(filter(None, (processes.owner(one.pid) for one in tasks)))
        user = user_name(owners[0] if owners else processes.owner(stepd.pid))
        if with_stepds:
            # Claim the session as of a second after its start, to allow for rounding.
            since = [(stepd.session, processes.start_time(stepd) + 1)]
            inside = {path for one in tasks[:1] for path in procfs.cgroups(one.pid)}
            own = [path for path in inside if path.endswith(f"/job_{job}")]
            found.append(Mark(job, user, [], since, _identities([stepd]), own))
        else:
            found.append(Mark(job, user, [], [], _identities(tasks)))
    found += _by_cgroup(layout, set(stepds.values())) if with_stepds else ()
    found += _by_time(layout, everyone, lives)
    return found + list(_by_variables(layout, everyone, {one.pid for one in stepds}))


def kill_tasks(found: Sequence[Mark]) -> None:
    """Spare srun, which ends by itself. slurmstepd would try for seconds to reach a dead one."""
    # The oldest go first, or a script would go on to its next line.
    for process in sorted(_still_alive(found), key=lambda one: (one.started, one.pid)):
        if process.name != "srun":
            processes.send(process, signal.SIGKILL)


def send(found: Sequence[Mark], number: int) -> None:
    """Signal the processes that these marks list, and not their descendants."""
    for process in _still_alive(found):
        processes.send(process, number)


def _still_alive(found: Sequence[Mark]) -> Iterator[Process]:
    for pid, started in (one for row in found for one in Mark(*row).processes):
        process = processes.read(pid)
        if process and process.started == started:
            yield process


def _by_cgroup(layout: SlurmLayout, with_stepd: Set[str]) -> Iterator[Mark]:
    """The jobs whose slurmstepd has died, which leaves their processes in their cgroups."""
    lost = set(held(layout)) - with_stepd
    for job, paths in job_cgroups.by_job(layout).items() if lost else ():
        owners = [processes.owner(pid) for path in paths for pid in cgroups.members(path)]
        if job in lost and owners:
            yield Mark(job, user_name(max(filter(None, owners), default=0)), cgroups=paths)


def _identities(found: List[Process]) -> List[Tuple[int, int]]:
    return [(process.pid, process.started) for process in found]


def _stepds(layout: SlurmLayout, everyone: Dict[int, Process]) -> Dict[Process, str]:
    """Each slurmstepd that serves a socket in our spool, with its job."""
    candidates = [one for one in everyone.values() if one.name == "slurmstepd"]
    sockets, found = _listening(layout) if candidates else {}, {}
    jobs = _served(layout, sockets)
    earlier = dict(_known_stepds)
    _known_stepds.clear()
    for process in candidates:
        identity = process.pid, process.started
        socket, job = earlier.get(identity, ("", ""))
        if socket not in sockets:
            socket, job = _socket_and_job(layout, process, sockets)
        if socket:
            _known_stepds[identity] = socket, job
        # Identify an unreadable process by the job number in its title.
        if socket or (job in jobs and processes.is_unreadable(process.pid)):
            found[process] = job
    return found


def _socket_and_job(
    layout: SlurmLayout, stepd: Process, sockets: Dict[str, str]
) -> Tuple[str, str]:
    """Which of these sockets it has open, and the job in its title. Each is empty if unknown."""
    title = _TITLE.match(" ".join(processes.arguments(stepd.pid)))
    if not title or _user(stepd) not in ("root", layout.user) or processes.in_container(stepd.pid):
        return "", ""
    return next((one for one in processes.open_files(stepd.pid) if one in sockets), ""), title[1]


def _listening(layout: SlurmLayout) -> Dict[str, str]:
    """The path of each socket in our spools that is served, by the name it has among open files."""
    spools = set(map(os.path.normpath, layout.spools))
    named = {name: os.path.normpath(path) for name, path in procfs.unix_sockets().items()}
    return {name: path for name, path in named.items() if os.path.dirname(path) in spools}


def _served(layout: SlurmLayout, sockets: Dict[str, str]) -> Set[Optional[str]]:
    return {layout.job_of_file(os.path.basename(path)) for path in sockets.values()}


def _by_variables(
    layout: SlurmLayout, everyone: Dict[int, Process], stepds: Set[int]
) -> Iterator[Mark]:
    """Tasks and their orphans, even of jobs that have ended; srun; salloc and its command."""
    oldest: Dict[Tuple[str, str], Process] = {}
    # An orphan is adopted by init, or by the subreaper that adopted slurmd.
    parents = {1, *stepds, *(one.parent for one in everyone.values() if one.name == SLURMD)}
    others = [one for one in everyone.values() if one.pid not in stepds]
    for process in sorted(others, key=lambda one: (one.started, one.pid)):
        environment = processes.raw_environment(process.pid)
        job = processes.variable(environment, "SLURM_JOB_ID")
        is_client = process.name in ("srun", "salloc")
        if not (job or is_client) or processes.in_container(process.pid):
            continue
        if not layout.is_our_file(processes.variable(environment, "SLURM_CONF")):
            continue
        if is_client and not job and not _names_a_cluster(process, environment):
            yield Mark(
                f"of {process.name} {process.pid}", _user(process), [], [], _identities([process])
            )
        parent = everyone.get(process.parent)
        in_salloc = parent and parent.name == "salloc" and not _names_a_cluster(parent, environment)
        names = _OF_AN_ALLOCATION if in_salloc else _OF_A_TASK
        values = [processes.variable(environment, name) for name in names]
        if job and None not in values:
            secret = "\0".join(f"{name}={value}" for name, value in zip(names, values))
            is_first = oldest.setdefault((job, secret), process) == process
            if is_first and (in_salloc or process.parent in parents):
                yield Mark(job, _user(process), [secret])


def _by_time(
    layout: SlurmLayout, everyone: Dict[int, Process], lives: Sequence[Life]
) -> Iterator[Mark]:
    """For each orphan, a mark for a job of its user that was running when it started.

    It lets the survey report the orphan as a suspect, and is no evidence for killing it.
    """
    for process in orphans.among(everyone, OWN_PROGRAMS) if lives else ():
        user, born = orphans.starter(process), processes.start_time(process)
        for job, uid, nodes, began, ended in lives:
            is_possible = began <= born <= ended and user_name(uid) == user
            if is_possible and set(layout.nodes).intersection(expand(nodes)):
                yield Mark(job, user, lives=[(began, ended)])
                break


def _user(process: Process) -> str:
    return user_name(processes.owner(process.pid))


def _names_a_cluster(client: Process, environment: bytes) -> bool:
    """Whether it may have been sent to another cluster than that of its slurm.conf."""
    by_option = any(
        word.startswith(("-M", "--cluster")) for word in processes.arguments(client.pid)
    )
    names = ("SLURM_CLUSTERS", "SALLOC_CLUSTERS")
    return by_option or any(processes.variable(environment, name) is not None for name in names)


def ignoring_sigterm(layout: SlurmLayout) -> List[Mark]:
    """The jobs whose processes here all ignore SIGTERM, so that waiting out KillWait is in vain.

    Ask before the signal is sent: a script often ignores further ones while it cleans up.
    """
    return killing.jobs_ignoring(signal.SIGTERM, marks(layout, False))


def kill_lingering(layout: SlurmLayout, ending: List[str], seconds: float) -> int:
    """Kill and count the orphans of those of these jobs that have no task left.

    Slurm never signals them, but slurmstepd waits for them to close the step's output, and after
    a minute has the node drained.
    """
    everyone = processes.table()
    parents = {process.parent for process in everyone.values()}
    busy = {job for stepd, job in _stepds(layout, everyone).items() if stepd.pid in parents}
    done = set(ending) - busy
    return killing.kill_jobs([mark for mark in marks(layout, False) if mark.job in done], seconds)


def held(layout: SlurmLayout) -> List[str]:
    """The jobs that have a slurmstepd's socket here, served or not."""
    names = [name for spool in layout.spools for name in files.names(spool)]
    sockets = [name for name in names if name.rpartition("_")[0] in layout.nodes]
    return sorted(set(filter(None, map(layout.job_of_file, sockets))))


def discard_dead(layout: SlurmLayout) -> None:
    """Remove what each killed slurmstepd would have removed. slurmd leaves it for ten minutes."""
    # List the cgroups first: a step that starts meanwhile has its socket before its cgroup.
    its_cgroups, known = job_cgroups.by_job(layout), set(held(layout))
    served = _served(layout, _listening(layout))
    job_cgroups.remove(its_cgroups, served)
    dead = known - served
    for spool in layout.spools:
        names = [name for name in files.names(spool) if layout.job_of_file(name) in dead]
        files.remove(*(f"{spool}/{name}" for name in names))


def any_script_runs(layout: SlurmLayout, jobs: List[str]) -> bool:
    """Whether there is one that may belong to one of these jobs."""
    return any(
        _variable(process, "SLURM_JOB_ID") in jobs or processes.is_unreadable(process.pid)
        for process in [*_slurmd_scripts(layout), *_slurmctld_scripts(layout)]
    )


def kill_scripts(layout: SlurmLayout, seconds: float) -> None:
    """slurmd must be dead, or it would have the node drained for them. slurmctld ends its own."""
    killing.kill_trees(_slurmd_scripts(layout), seconds)


def _slurmd_scripts(layout: SlurmLayout) -> List[Process]:
    return [
        process
        for process in processes.scan()
        if _variable(process, "SLURM_SCRIPT_CONTEXT") in ("prolog_slurmd", "epilog_slurmd")
        and layout.is_our_file(_variable(process, "SLURM_CONF"))
        and user_name(processes.owner(process.pid)) == (layout.user or "root")
        and not processes.in_container(process.pid)
    ]


def _slurmctld_scripts(layout: SlurmLayout) -> List[Process]:
    """They are given no SLURM_CONF, so they are known as children of its helper, slurmscriptd."""
    helpers = {one.pid for one in Census(layout).children(CONTROLLER) if one.name == "slurmscriptd"}
    return [
        process
        for process in processes.scan()
        if process.parent in helpers
        and (
            _variable(process, "SLURM_SCRIPT_CONTEXT") in ("prolog_slurmctld", "epilog_slurmctld")
            or processes.is_unreadable(process.pid)
        )
    ]


def _variable(process: Process, name: str) -> Optional[str]:
    return processes.variable(processes.raw_environment(process.pid), name)
