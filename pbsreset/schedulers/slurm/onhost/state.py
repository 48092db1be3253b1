"""Removes what Slurm's stopped daemons have saved.

Only names that Slurm gives are touched, since the folders may be shared: StateSaveLocation is
/var/spool unless it is set. Accounting records that wait for slurmdbd, and keys, stay.
"""

import os
import pwd
import struct
import tempfile
from typing import Iterable, List

from pbsreset.schedulers.slurm.onhost.layout import SlurmLayout
from pbsreset.toolkit.onhost import files, launching, paths

SETTINGS = ["clustername", "node_state", "part_state", "front_end_state", "last_config_lite"]
"""Without these, slurmctld takes its nodes and partitions from slurm.conf."""
_THE_REST = [
    "job_state",
    "resv_state",
    "trigger_state",
    "assoc_mgr_state",
    "assoc_usage",
    "qos_usage",
    "last_tres",
    "fed_mgr_state",
    "priority_last_decay_ran",
    "heartbeat",
]
_JOB_FOLDERS = "hash.[0-9]"
_TRASH = ".pbsreset-trash-"
# Up to this many jobs' folders are deleted at once. More take seconds, and go in the background.
_FEW = 50
_SHELL_SECONDS = 30.0
# job_state begins with a label and its length, the protocol, the time, the next job's number, and
# since 21.08 the time of the last backfill. One record for each job follows.
_HEAD = struct.Struct(">I17sHQI")
_LABEL, _BACKFILL_BYTES, _PROTOCOL_OF_21_08 = b"PROTOCOL_VERSION\0", 8, 37 << 8


def can_forget_jobs(layout: SlurmLayout) -> bool:
    """Whether job_state has the form that is known. A new slurmctld has not written one yet."""
    head = _head(layout)
    return not head or (len(head) >= _HEAD.size and _HEAD.unpack_from(head)[1] == _LABEL)


def _head(layout: SlurmLayout) -> bytes:
    path = f"{layout.state}/job_state"
    if not os.path.exists(path):
        return b""
    with paths.reading(path) as file:
        return file.read(_HEAD.size + _BACKFILL_BYTES)


def forget_jobs(layout: SlurmLayout, next_job: int) -> None:
    """Keep the next job's number: slurmd turns down a new job that has a recent one's."""
    if not layout.state:
        return
    head, path = _head(layout), f"{layout.state}/job_state"
    if head:
        *first, protocol, saved_at, saved_next = _HEAD.unpack_from(head)
        rest = head[_HEAD.size :] if protocol >= _PROTOCOL_OF_21_08 else b""
        head = _HEAD.pack(*first, protocol, saved_at, max(saved_next, next_job)) + rest
        status = os.stat(path)
        files.remove(f"{path}.old", f"{path}.new")
        files.write(path, head, 0o600, (status.st_uid, status.st_gid))
    _discard_job_folders(layout.state)


def forget(layout: SlurmLayout, names: Iterable[str]) -> None:
    if layout.state:
        ends = ("", ".old", ".new")
        files.remove(*(f"{layout.state}/{name}{end}" for name in names for end in ends))


def clear_spools(layout: SlurmLayout) -> None:
    for spool in layout.spools:
        files.remove(
            *(f"{spool}/{name}" for name in files.names(spool) if layout.job_of_file(name))
        )


def clear(layout: SlurmLayout) -> None:
    """Leave the state of a Slurm that has never run."""
    owners = {**dict.fromkeys(layout.spools, "SlurmdUser"), layout.state or "": "SlurmUser"}
    for folder, key in owners.items():
        if folder and not os.path.exists(folder):
            account = pwd.getpwnam(layout.conf[key])
            os.makedirs(folder, 0o755)
            os.chown(folder, account.pw_uid, account.pw_gid)
    forget(layout, SETTINGS + _THE_REST)
    if layout.state:
        _discard_job_folders(layout.state)
    clear_spools(layout)
    files.remove(
        *(path for spool in layout.spools for path in files.matching(spool, ["cred_state*"]))
    )


def _discard_job_folders(state: str) -> None:
    folders: List[str] = files.matching(state, [_JOB_FOLDERS])
    if sum(len(files.names(folder)) for folder in folders) <= _FEW:
        files.remove(*folders)
        return
    trash = tempfile.mkdtemp(prefix=_TRASH, dir=state)
    for folder in folders:
        os.rename(folder, os.path.join(trash, os.path.basename(folder)))
    # Earlier ones go too, in case their removal was cut off.
    remove = ["nice", "rm", "-rf", "--one-file-system", *files.matching(state, [f"{_TRASH}*"])]
    in_background = ["/bin/sh", "-c", '"$@" &', "sh", *remove]
    launching.launch({"rm": in_background}, {"PATH": os.defpath}, _SHELL_SECONDS)
