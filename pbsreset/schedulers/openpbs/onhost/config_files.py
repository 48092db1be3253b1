"""Reads and writes this host's configuration files, and tracks which the daemons have read."""

import mmap
import os
import re
import struct
import time
import zlib
from contextlib import suppress
from datetime import datetime
from typing import Dict, List, Optional

from pbsreset.schedulers.openpbs.onhost.layout import PbsLayout
from pbsreset.toolkit.onhost import daemon_control, file_records, files, logs, paths, processes
from pbsreset.toolkit.onhost.census import Census
from pbsreset.toolkit.onhost.file_records import START_SLACK_SECONDS, Record, changed_at

MOM_CONFIG, DEFINITIONS = "mom_priv/config", "mom_priv/config.d/"
FORGET_VNODES = "$vnodedef_additive 0\n"
"""A MoM that has read this drops its vnodes at the next SIGHUP."""
_FIXED = ["pbs.conf", "pbs_environment", MOM_CONFIG, "mom_priv/prologue", "mom_priv/epilogue"]
_OF_A_SCHEDULER = ["", "sched_config", "resource_group", "holidays", "dedicated_time", "usage"]
_MADE_BY_A_SCHEDULER = ["sched_priv/sched.lock", "sched_priv/sched_out"]

# The usage file: a tag, a version and the time of the last decay, then names with their usage.
_USAGE_HEAD, _USAGE_ENTRY, _USAGE_TAG = struct.Struct("9sdl"), struct.Struct("50sd"), b"PBS_MAG!\0"

# Beside a daemon's lock file. The folder config.d itself changes when a file is taken out.
_READ_AT_SIGHUP = {
    "pbs_mom": ["config", "config.d", "config.d/*"],
    "pbs_sched": ["sched_config", "resource_group", "holidays", "dedicated_time"],
}
_OF_THE_DATASTORE = ["datastore/postgresql.conf", "datastore/pg_hba.conf"]
_LOGGED_AT_SIGHUP = (b";read_config;max_check_poll", b";restart;restart on signal")
_LOGGED_TIME = re.compile(rb"(\d\d/\d\d/\d{4} \d\d:\d\d:\d\d)(\.\d+)?;")
_VNODE = re.compile(r"^\s*([^\s:#$]+)\s*:", re.MULTILINE)


def recorded_names(scheduler_folders: List[str]) -> List[str]:
    """Those that do not depend on what a host has."""
    return _FIXED + [f"{folder}/{name}" for folder in scheduler_folders for name in _OF_A_SCHEDULER]


def read(layout: PbsLayout, scheduler_folders: List[str]) -> Dict[str, Record]:
    """The schedulers' folders in the home are found without being named."""
    names = [DEFINITIONS + name for name in files.names(layout.path_of(DEFINITIONS))]
    names += [f"{home.path}/pbs_environment" for home in layout.homes[1:]]
    others = map(os.path.basename, files.matching(layout.home, ["sched_priv_*"]))
    names += recorded_names(sorted({"sched_priv", *others, *scheduler_folders}))
    records = file_records.read({name: layout.path_of(name) for name in names})
    # Keep only the entries of a usage file, since the scheduler makes and rewrites it by itself.
    for name in list(filter(is_usage, records)):
        entries = usage_text(records.pop(name)["content"].encode("utf-8", "surrogateescape"))
        records.update({name: {"content": entries}} if entries else {})
    return records


def is_usage(name: str) -> bool:
    return name.endswith("/usage") and not name.startswith(DEFINITIONS)


def usage_text(content: bytes) -> str:
    """A line 'NAME USAGE' for each entity that has any. Other content means none, as to PBS."""
    body = content[_USAGE_HEAD.size :] if content.startswith(_USAGE_TAG) else b""
    entries = _USAGE_ENTRY.iter_unpack(body[: len(body) - len(body) % _USAGE_ENTRY.size])
    usages = {os.fsdecode(name.partition(b"\0")[0]): usage for name, usage in entries}
    return "".join(f"{name} {usage!r}\n" for name, usage in sorted(usages.items()) if usage != 1)


def usage_bytes(text: str) -> bytes:
    """Leaves out the time of the last decay, so that the scheduler does not decay at once."""
    entries = [line.rsplit(" ", 1) for line in text.split("\n") if line]
    packed = [_USAGE_ENTRY.pack(os.fsencode(name), float(usage)) for name, usage in entries]
    return b"".join([_USAGE_HEAD.pack(_USAGE_TAG, 2, 0), *packed])


def write(layout: PbsLayout, records: Dict[str, Optional[Record]]) -> None:
    """None removes. Sorted by name, a folder comes before its files."""
    for name, record in sorted(records.items()):
        path = layout.path_of(name)
        if record and is_usage(name):
            folder = os.stat(os.path.dirname(path))
            files.write(path, usage_bytes(record["content"]), 0o644, (folder.st_uid, folder.st_gid))
            continue
        if (
            not record
            and name.endswith("/")
            and os.path.isdir(path)
            and not os.path.islink(path[:-1])
        ):
            # Keep the folder among the logs: it may hold some, and files that were never compared.
            logs = os.path.join(layout.home, os.path.basename(path[:-1]).replace("priv", "logs", 1))
            os.makedirs(logs, exist_ok=True)
            os.rename(path, f"{logs}/sched_priv.{time.time():.6f}")
        file_records.write(path, record)
        if record and name == "sched_priv/":
            _give_scheduler_its_files(path)


def _give_scheduler_its_files(private: str) -> None:
    """Its logs and its lock go to the owner of sched_priv, who is the user that it runs as."""
    owner, home = os.stat(private), os.path.dirname(private.rstrip("/"))
    logs = f"{home}/sched_logs"
    for path in [logs, *files.matching(home, ["sched_logs/*", *_MADE_BY_A_SCHEDULER])]:
        with suppress(FileNotFoundError, paths.Untrusted), paths.held(path) as held:
            # Skip a file that has another hard link, since it could be anybody's.
            if path == logs or (os.stat(held).st_nlink == 1 and not os.path.islink(path)):
                os.chown(held, owner.st_uid, -1)


def reload(layout: PbsLayout, names: List[str], mom_preamble: str, seconds: float) -> None:
    """Send SIGHUP and wait for its effect. The MoM reads the preamble before its config, once."""
    path = layout.path_of(MOM_CONFIG)
    config = file_records.read({MOM_CONFIG: path}).get(MOM_CONFIG)
    if mom_preamble:
        interim = config or {"content": "", "mode": "0644", "owner": "-1:-1"}
        file_records.write(path, {**interim, "content": mom_preamble + interim["content"]})
    try:
        daemon_control.hang_up(layout, names, seconds)
    finally:
        if mom_preamble:
            file_records.write(path, config)
    note_reading(layout, names)
    if FORGET_VNODES in mom_preamble:
        reload(layout, ["pbs_mom"], "", seconds)
        # Wait for the next second, and for the 20 ms by which files' times lag the clock: the
        # server takes new vnodes only from a definition that is newer than the MoM's last.
        later = int(time.time()) + 1.02
        processes.wait_for(lambda: time.time() > later, seconds, lambda: "the next second")


def hook_checksums(layout: PbsLayout, folder: str, hooks: List[str]) -> Dict[str, int]:
    """Of these hooks' files that are not empty, in server_priv or mom_priv."""
    place, found = layout.path_of(f"{folder}/hooks"), {}
    for name in [f"{hook}.{suffix}" for hook in hooks for suffix in ("HK", "PY", "CF")]:
        with suppress(FileNotFoundError), open(f"{place}/{name}", "rb") as file:
            found[name] = zlib.crc32(file.read())
    return {name: checksum for name, checksum in found.items() if checksum}


def note_reading(layout: PbsLayout, names: List[str]) -> None:
    """Touch their lock files after a SIGHUP, since a log may omit it or have only whole seconds."""
    for name in names:
        with suppress(FileNotFoundError):
            path = layout.daemon(name).pid_file
            status = os.lstat(path)
            # Advance only the inode's time. The content's time tells whether the clock was set.
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=False)


def unread_files(layout: PbsLayout, prefix: str) -> List[str]:
    """Those that a running daemon, whose name begins so, is not known to have read."""
    census, found = Census(layout), []
    for name in census.names():
        daemon, main = layout.daemon(name), census.main(name)
        if not main or daemon.is_helper or not name.startswith(prefix):
            continue
        started = processes.start_time(main) + START_SLACK_SECONDS
        at_start = [layout.conf.path, f"{layout.home}/pbs_environment"]
        if name == "datastore":
            at_start = files.matching(layout.home, _OF_THE_DATASTORE)
        patterns = _READ_AT_SIGHUP.get(name.partition(" ")[0], [])
        at_sighup = files.matching(os.path.dirname(daemon.pid_file), patterns)
        signalled = max(started, changed_at(daemon.pid_file))
        found += [path for path in at_start if changed_at(path) > started]
        edited = [path for path in at_sighup if changed_at(path) > signalled]
        logged = _logged_sighup(daemon.log) if edited and daemon.log else 0.0
        found += [path for path in edited if changed_at(path) > logged]
    return sorted(set(found))


def unread_since(layout: PbsLayout, names: List[str], moment: float) -> List[str]:
    """Those of these recorded files that have changed since then, and are among the unread."""
    # Leave out the folders and the usage, which the daemons write themselves.
    settings = [name for name in names if not (name.endswith("/") or is_usage(name))]
    changed = file_records.changed_since(layout, settings, moment)
    unread = set(map(os.path.realpath, unread_files(layout, ""))) if changed else set()
    return [name for name in changed if os.path.realpath(layout.path_of(name)) in unread]


def _logged_sighup(folder: str) -> float:
    """When the newest log says that the daemon read its files. 0 if it does not say."""
    with suppress(OSError, ValueError):
        path = max(files.matching(folder, ["[0-9]" * 8]))
        with paths.reading(path, trust_folder=True) as file:
            written = os.fstat(file.fileno()).st_mtime
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as log:
                read = _time_of_line(log, max(map(log.rfind, _LOGGED_AT_SIGHUP)))
                zone = logs.time_zone(_time_of_line(log, len(log) - 1), written)
        return 0.0 if zone is None else read + zone
    return 0.0


def _time_of_line(log: mmap.mmap, place: int) -> float:
    """Of the line around that place, as if it were UTC."""
    found = place > 0 and _LOGGED_TIME.match(log[log.rfind(b"\n", 0, place) + 1 : place])
    if not found:
        raise ValueError(place)
    when = datetime.strptime(found.group(1).decode() + " +0000", "%m/%d/%Y %H:%M:%S %z")
    return when.timestamp() + float(found.group(2) or 0)


def defined_vnodes(layout: PbsLayout) -> List[str]:
    homes = layout.moms(processes.scan()).values()
    found = [path for home in homes for path in files.matching(home, ["mom_priv/config.d/*"])]
    return sorted({name for path in found for name in _VNODE.findall(files.text(path))})
