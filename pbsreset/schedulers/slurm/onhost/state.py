"""Removes what Slurm's stopped daemons have saved.

Only names that Slurm gives are touched, since the folders may be shared: StateSaveLocation is
/var/spool unless it is set. Keys stay, and so do records that wait for a site's slurmdbd.
"""

import os
import pwd
import re
import struct
import tempfile
from contextlib import suppress
from typing import Dict, Iterable, List

from pbsreset.schedulers.slurm.onhost import job_cgroups
from pbsreset.schedulers.slurm.onhost.layout import SlurmLayout
from pbsreset.toolkit.onhost import daemon_control, files, paths

_SETTINGS = ["clustername", "part_state", "front_end_state", "last_config_lite"]
ACCOUNTING = ["dbd.messages", "assoc_usage", "qos_usage"]
"""The records that wait for slurmdbd, and the usage that slurmctld has summed up."""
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
_REQUIRED = [
    *(f"{kind}_state" for kind in ("job", "node", "resv", "trigger", "fed_mgr")),
    "assoc_usage",
]
_RESUMED = ".pbsreset-resumed"
_JOB_FOLDERS = "hash.[0-9]"
_TRASH = ".pbsreset-trash-"
# Up to this many jobs' folders are deleted at once. More take seconds, and go in the background.
_FEW = 50
_SHELL_SECONDS = 30.0
# job_state begins with a label and its length, the protocol, the time, the next job's number, and
# since 21.08 the time of the last backfill. One record for each job follows.
_HEAD = struct.Struct(">I17sHQI")
_LABEL, _BACKFILL_BYTES, _PROTOCOL_OF_21_08 = b"PROTOCOL_VERSION\0", 8, 37 << 8
# Each release has the next protocol, and also reads the state of the two before it.
_RELEASES = ["21.08", "22.05", "23.02", "23.11", "24.05", "24.11", "25.05", "25.11", "26.05"]


def can_forget_jobs(layout: SlurmLayout) -> bool:
    """Whether job_state has the form that is known. A new slurmctld has not written one yet."""
    head = _job_state(layout, _HEAD.size)
    return not head or (len(head) == _HEAD.size and _HEAD.unpack(head)[1] == _LABEL)


def forget_jobs(layout: SlurmLayout, next_job: int) -> None:
    """Keep the next job's number: slurmd turns down a new job that has a recent one's."""
    head = _job_state(layout, _HEAD.size + _BACKFILL_BYTES)
    if head:
        has_backfill = _HEAD.unpack_from(head)[2] >= _PROTOCOL_OF_21_08
        files.remove(f"{layout.state}/job_state.old", f"{layout.state}/job_state.new")
        _write_job_state(layout, head if has_backfill else head[: _HEAD.size], next_job)
    if layout.state:
        _discard_job_folders(layout.state)


def skip_lost_numbers(layout: SlurmLayout, on_hosts: List[str]) -> bool:
    """A slurmctld that died has not saved its newest jobs, and would use their numbers again.

    Returns whether there were any.
    """
    folders = files.matching(layout.state or "", [f"{_JOB_FOLDERS}/job.[0-9]*"])
    known = [*on_hosts, *(folder.rpartition(".")[2] for folder in folders)]
    highest = max(map(int, filter(str.isdecimal, known)), default=0)
    content = _job_state(layout, -1) if highest and can_forget_jobs(layout) else b""
    if content and _HEAD.unpack_from(content)[-1] <= highest:
        _write_job_state(layout, content, highest + 1)
        return True
    return False


def next_job(layout: SlurmLayout) -> int:
    """As slurmctld has saved it. 0 if that is not known."""
    head = _job_state(layout, _HEAD.size) if can_forget_jobs(layout) else b""
    return int(_HEAD.unpack(head)[-1]) if head else 0


def number_jobs_from(layout: SlurmLayout, number: int, release: str) -> None:
    """Give a slurmctld that has no state a job_state with no job, and this next number."""
    later = sum(one <= release for one in _RELEASES) - 1
    head = _HEAD.pack(len(_LABEL), _LABEL, _PROTOCOL_OF_21_08 + (later << 8), 0, number)
    account = pwd.getpwnam(layout.conf["SlurmUser"])
    content = head + bytes(_BACKFILL_BYTES if later >= 0 else 0)
    files.write(f"{layout.state}/job_state", content, 0o600, (account.pw_uid, account.pw_gid))


def note_partition_states(layout: SlurmLayout, states: Dict[str, str]) -> None:
    """Write down the partition states that a reset is about to restore.

    slurmctld takes up to five seconds to save them, and may die before that.
    """
    if layout.state and states:
        lines = "".join(f"{state} {name}\n" for name, state in states.items())
        # Go on if the disk is full: the note matters only if slurmctld then dies at once.
        with suppress(OSError):
            files.write(f"{layout.state}/{_RESUMED}", os.fsencode(lines), 0o644)


def unsaved_partition_states(layout: SlurmLayout) -> Dict[str, str]:
    """Those that a slurmctld which has died never saved. It would come back paused."""
    note = f"{layout.state}/{_RESUMED}"
    with suppress(OSError):
        if os.path.getmtime(note) > os.path.getmtime(f"{layout.state}/part_state"):
            return {name: state for state, name in re.findall(r"(\w+) (.+)", files.text(note))}
    return {}


def _job_state(layout: SlurmLayout, most_bytes: int) -> bytes:
    with suppress(FileNotFoundError), paths.reading(f"{layout.state}/job_state") as file:
        return file.read(most_bytes)
    return b""


def _write_job_state(layout: SlurmLayout, content: bytes, next_job: int) -> None:
    path = f"{layout.state}/job_state"
    *others, saved_next = _HEAD.unpack_from(content)
    head, status = _HEAD.pack(*others, max(saved_next, next_job)), os.stat(path)
    files.write(path, head + content[_HEAD.size :], 0o600, (status.st_uid, status.st_gid))


def forget(layout: SlurmLayout, names: Iterable[str]) -> None:
    if layout.state:
        ends = ("", ".old", ".new")
        files.remove(*(f"{layout.state}/{name}{end}" for name in names for end in ends))


def allow_missing_files(layout: SlurmLayout) -> None:
    """Since 25.05, with slurmdbd, a missing state file is fatal for as long as clustername exists.

    A reset removes some, and a slurmctld that was killed early has not written all.
    """
    if not all(os.path.exists(f"{layout.state}/{name}") for name in _REQUIRED):
        forget(layout, ["clustername"])


def forget_settings(layout: SlurmLayout, keeps_nodes: bool) -> None:
    """slurmctld then takes its partitions from slurm.conf, and perhaps its nodes."""
    forget(layout, [*_SETTINGS, _RESUMED] + ([] if keeps_nodes else ["node_state"]))


def clear_spools(layout: SlurmLayout) -> None:
    job_cgroups.remove(job_cgroups.by_job(layout))
    for spool in layout.spools:
        found = [f"{spool}/{name}" for name in files.names(spool) if layout.job_of_file(name)]
        _discard(spool, found, sum(map(os.path.isdir, found)))


def clear(layout: SlurmLayout, keeps_nodes: bool = False) -> None:
    """Leave the state of a Slurm that has never run."""
    owners = {**dict.fromkeys(layout.spools, "SlurmdUser"), layout.state or "": "SlurmUser"}
    for folder, key in owners.items():
        if folder and not os.path.exists(folder):
            account = pwd.getpwnam(layout.conf[key])
            os.makedirs(folder, 0o755)
            os.chown(folder, account.pw_uid, account.pw_gid)
    forget_settings(layout, keeps_nodes)
    forget(layout, _THE_REST + (ACCOUNTING if layout.database else []))
    if layout.state:
        _discard_job_folders(layout.state)
    clear_spools(layout)
    files.remove(
        *(path for spool in layout.spools for path in files.matching(spool, ["cred_state*"]))
    )


def _discard_job_folders(state: str) -> None:
    folders = files.matching(state, [_JOB_FOLDERS])
    _discard(state, folders, sum(len(files.names(folder)) for folder in folders))


def _discard(parent: str, entries: List[str], jobs: int) -> None:
    """Remove these entries of a folder, which hold the files of that many jobs."""
    if jobs <= _FEW:
        files.remove(*entries)
        return
    trash = tempfile.mkdtemp(prefix=_TRASH, dir=parent)
    for entry in entries:
        with suppress(FileNotFoundError):
            os.rename(entry, os.path.join(trash, os.path.basename(entry)))
    # Also delete earlier runs' trash folders, in case their removal was interrupted.
    remove = ["nice", "rm", "-rf", "--one-file-system", *files.matching(parent, [f"{_TRASH}*"])]
    in_background = ["/bin/sh", "-c", '"$@" &', "sh", *remove]
    daemon_control.launch({"rm": in_background}, {"PATH": os.defpath}, _SHELL_SECONDS)
