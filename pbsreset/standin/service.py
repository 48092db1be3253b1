"""pbs_habitat, which furnishes an empty home, and the init script."""

import os
import signal
import sys
from contextlib import suppress

from pbsreset.standin import daemons, datastore, mom, objects, server
from pbsreset.standin.layout import BUILT_IN_RESOURCES, HOME, HOST, VERSION
from pbsreset.standin.library import Library
from pbsreset.toolkit.onhost import processes

_FOLDERS = {
    0o755: "aux comm_logs mom_logs sched_logs server_logs server_priv/accounting",
    0o751: "mom_priv mom_priv/jobs",
    0o750: "sched_priv server_priv server_priv/hooks server_priv/hooks/tmp mom_priv/hooks",
    0o700: "checkpoint datastore datastore/log",
    0o1777: "spool undelivered",
}
_FILES = {
    "pbs_environment": "PATH=/bin:/usr/bin\n",
    "mom_priv/config": f"$clienthost {HOST}\n",
    "sched_priv/sched_config": 'by_queue: True\tALL\nresources: "ncpus, mem, host"\n',
    "sched_priv/dedicated_time": "",
    "sched_priv/holidays": "",
    "sched_priv/resource_group": "",
    "datastore/journal": "",
    "datastore/postgresql.auto.conf": "",
}
_OBJECTS = [
    ("server", "", {"query_other_jobs": "True", "resources_default.ncpus": "1"}),
    ("sched", "default", {"scheduling": "True"}),
    ("queue", "workq", {"queue_type": "Execution", "enabled": "True", "started": "True"}),
    ("node", HOST, {}),
    ("hook", "pbs_cgroups", {"enabled": "false", "event": "execjob_begin,execjob_end"}),
    ("pbshook", "PBS_power", {"enabled": "false", "event": "periodic", "freq": "300"}),
]
_WAIT_SECONDS = 30


def habitat(words: list[str]) -> None:
    if (HOME / "pbs_version").exists():
        return
    for mode, folders in _FOLDERS.items():
        for folder in folders.split():
            (HOME / folder).mkdir(parents=True, exist_ok=True)
            (HOME / folder).chmod(mode)
    for name, text in _FILES.items():
        (HOME / name).write_text(text)
    (HOME / "server_priv/db_user").write_text(processes.user_name(os.geteuid()))
    tables = datastore.Tables()
    for name, kind in BUILT_IN_RESOURCES.items():
        objects.manage(tables, "create", "resource", name, [("type", "=", kind)])
    for kind, name, values in _OBJECTS:
        objects.manage(tables, "create", kind, name, [(key, "=", values[key]) for key in values])
    objects.manage(tables, "set", "server", "", [("default_queue", "=", "workq")])
    (HOME / "pbs_version").write_text(VERSION + "\n")


def _start() -> None:
    habitat([])
    starters = {"pbs_server.bin": server.main, "pbs_mom": mom.main, "pbs_sched": daemons.sched}
    for name, start in {**starters, "pbs_comm": daemons.comm}.items():
        if not daemons.pid_of(name):
            start([])
    library = Library()
    library.connect()

    def connected() -> bool:
        with suppress(OSError):
            about = [*library.statuses("sched", "", [], ""), *library.statuses("node", "", [], "")]
            here = [row for _, row in about if HOST in (row.get("Mom"), row.get("sched_host"))]
            return not any("down" in row.get("state", "") for row in here)
        return True

    processes.wait_for(connected, _WAIT_SECONDS, lambda: "the daemons to connect")


def _stop() -> None:
    running = [processes.read(pid) for pid in map(daemons.pid_of, daemons.FILES) if pid]
    found = [process for process in running if process]
    for process in found:
        processes.send(process, signal.SIGKILL)
    processes.wait_for(lambda: not any(map(processes.is_alive, found)), _WAIT_SECONDS, str)


def _status() -> None:
    """It exits 0 whatever it finds."""
    for name in list(daemons.FILES)[:-1]:
        pid, word = daemons.pid_of(name), "" if name == "pbs_comm" else "pid "
        print(name.removesuffix(".bin"), f"is {word}{pid}" if pid else "is not running")


def init(words: list[str]) -> None:
    verbs = {"start": [_start], "stop": [_stop], "restart": [_stop, _start], "status": [_status]}
    for action in verbs.get(" ".join(words)) or sys.exit(f"usage: pbs_init.d {'|'.join(verbs)}"):
        action()
