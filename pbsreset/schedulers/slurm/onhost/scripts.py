"""Finds the processes of the site's Prolog and Epilog, and of those that slurmctld runs."""

from typing import List, Optional

from pbsreset.schedulers.slurm.onhost.layout import CONTROLLER, SlurmLayout
from pbsreset.toolkit.onhost import killing, processes
from pbsreset.toolkit.onhost.census import Census
from pbsreset.toolkit.onhost.processes import Process, user_name


def any_runs(layout: SlurmLayout, jobs: List[str]) -> bool:
    """Whether there is one that may belong to one of these jobs."""
    return any(
        _variable(process, "SLURM_JOB_ID") in jobs or processes.is_unreadable(process.pid)
        for process in [*_of_slurmd(layout), *_of_slurmctld(layout)]
    )


def kill(layout: SlurmLayout, seconds: float) -> None:
    """slurmd must be dead, or it would have the node drained for them. slurmctld ends its own."""
    killing.kill_trees(_of_slurmd(layout), seconds)


def _of_slurmd(layout: SlurmLayout) -> List[Process]:
    return [
        process
        for process in processes.scan()
        if _variable(process, "SLURM_SCRIPT_CONTEXT") in ("prolog_slurmd", "epilog_slurmd")
        and layout.is_our_file(_variable(process, "SLURM_CONF"))
        and user_name(processes.owner(process.pid)) == (layout.user or "root")
        and not processes.in_container(process.pid)
    ]


def _of_slurmctld(layout: SlurmLayout) -> List[Process]:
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
