"""Returns this host's Torque configuration to how it was installed."""

import os
from typing import Dict

from pbsreset.schedulers.torque.onhost.layout import (
    MOM_CONFIG,
    SCHEDULER_LOCK,
    TorqueLayout,
    is_torques,
)
from pbsreset.toolkit.onhost import files, home

# What Torque 6.1.3 installs, less the comments and the options that are off.
_SCHEDULER_FILES = {
    "sched_priv/sched_config": (
        "by_queue: true all\nhelp_starving_jobs: true all\nsort_queues: true all\n"
        "sort_by: shortest_job_first all\nlog_filter: 256\ndedicated_prefix: ded\n"
        "max_starve: 24:00:00\nhalf_life: 24:00:00\nunknown_shares: 10\nsync_time: 1:00:00\n"
    ),
    **{f"sched_priv/{name}": "" for name in ("dedicated_time", "holidays", "resource_group")},
}


def scheduler_files(layout: TorqueLayout) -> Dict[str, str]:
    """The text of each. Empty on a host without pbs_sched."""
    has_folder = os.path.isdir(f"{layout.home}/sched_priv")
    return _SCHEDULER_FILES if has_folder and is_torques(f"{layout.sbin}/pbs_sched") else {}


def reinstall(layout: TorqueLayout) -> int:
    """Remove all jobs and configuration, and return the number of processors. No daemon may run."""
    cause = home.objection(layout, [])
    if cause:
        raise OSError(f"will not empty {layout.home}: {cause}")
    wiring = "".join(f"$pbsserver {server}\n" for server in layout.mom_options("pbsserver"))
    home.clear(layout)
    texts = {MOM_CONFIG: wiring} if wiring else {}
    if scheduler_files(layout):
        texts.update({**_SCHEDULER_FILES, SCHEDULER_LOCK: ""})
    files.remove(*(f"{layout.home}/{name}" for name in {"torque.cfg", MOM_CONFIG} - set(texts)))
    for name, text in texts.items():
        files.write(f"{layout.home}/{name}", os.fsencode(text), 0o644)
    return os.cpu_count() or 1
