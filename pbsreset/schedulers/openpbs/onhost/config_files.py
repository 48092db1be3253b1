"""Reads and writes this host's configuration files, and has daemons read them again.

A name is 'pbs.conf', a path inside the home, or an absolute path; a folder's ends with a slash.
A record has mode and owner, a file's also content, and a symbolic link's also link.
"""

import errno
import glob
import os
import signal
import stat
import struct
import time
import zlib
from contextlib import suppress
from typing import Dict, List, Optional

from pbsreset.onhost import files, processes
from pbsreset.schedulers.openpbs.onhost import conf
from pbsreset.schedulers.openpbs.onhost.census import Census

Record = Dict[str, str]

MOM_CONFIG, DEFINITIONS = "mom_priv/config", "mom_priv/config.d/"
FORGET_VNODES = "$vnodedef_additive 0\n"
"""A MoM that has read this drops its vnodes at the next SIGHUP."""
_FIXED = ["pbs.conf", "pbs_environment", MOM_CONFIG, "mom_priv/prologue", "mom_priv/epilogue"]
_OF_A_SCHEDULER = ["", "sched_config", "resource_group", "holidays", "dedicated_time", "usage"]

# The usage file: a tag, a version and the time of the last decay, then names with their usage.
_USAGE_HEAD, _USAGE_ENTRY, _USAGE_TAG = struct.Struct("9sdl"), struct.Struct("50sd"), b"PBS_MAG!\0"


def _path(settings: conf.Conf, name: str) -> str:
    if name == "pbs.conf":
        return settings.path
    return os.path.join(settings.mom_home if name.startswith("mom_") else settings.home, name)


def read(scheduler_folders: List[str]) -> Dict[str, Record]:
    """The schedulers' folders in the home are found without being named."""
    settings, names = conf.load(), list(_FIXED)
    if settings.mom_home != settings.home:
        names.append(f"{settings.mom_home}/pbs_environment")
    with suppress(FileNotFoundError):
        names += [DEFINITIONS + name for name in sorted(os.listdir(_path(settings, DEFINITIONS)))]
    others = map(os.path.basename, glob.glob(f"{glob.escape(settings.home)}/sched_priv_*"))
    for folder in sorted({"sched_priv", *others, *scheduler_folders}):
        names += [f"{folder}/{name}" for name in _OF_A_SCHEDULER]
    records = {name: _record(name, _path(settings, name)) for name in names}
    return {name: record for name, record in records.items() if record}


def _record(name: str, path: str) -> Optional[Record]:
    if not (os.path.isdir if name.endswith("/") else os.path.isfile)(path):
        return None
    status = os.stat(path)
    record = {
        "mode": f"{stat.S_IMODE(status.st_mode):04o}",
        "owner": f"{status.st_uid}:{status.st_gid}",
    }
    if name.endswith("/"):
        return record
    with open(path, "rb") as file:
        content = file.read()
    if is_usage(name):
        # The scheduler makes and rewrites this file by itself, so only its entries count.
        entries = usage_text(content)
        return {"content": entries} if entries else None
    if os.path.islink(path):
        record["link"] = os.readlink(path)
    return {**record, "content": content.decode("utf-8", "surrogateescape")}


def is_usage(name: str) -> bool:
    return name.endswith("/usage") and not name.startswith(DEFINITIONS)


def usage_text(content: bytes) -> str:
    """A line 'NAME USAGE' for each entity that has any. Other content means none, as to PBS."""
    body = content[_USAGE_HEAD.size :] if content.startswith(_USAGE_TAG) else b""
    entries = _USAGE_ENTRY.iter_unpack(body[: len(body) - len(body) % _USAGE_ENTRY.size])
    usages = {os.fsdecode(name.partition(b"\0")[0]): usage for name, usage in entries}
    return "".join(f"{name} {usage!r}\n" for name, usage in sorted(usages.items()) if usage != 1)


def usage_bytes(text: str) -> bytes:
    """With no time of last decay the scheduler counts from now, and so does not decay at once."""
    entries = [line.rsplit(" ", 1) for line in text.split("\n") if line]
    packed = [_USAGE_ENTRY.pack(os.fsencode(name), float(usage)) for name, usage in entries]
    return b"".join([_USAGE_HEAD.pack(_USAGE_TAG, 2, 0), *packed])


def write(records: Dict[str, Optional[Record]]) -> None:
    """None removes. Sorted by name, a folder comes before its files."""
    settings = conf.load()
    for name, record in sorted(records.items()):
        path = _path(settings, name).rstrip("/")
        if record is None:
            if name.endswith("/") and os.path.isdir(path) and not os.path.islink(path):
                _retire(path, settings)
            files.remove(path)
        elif name.endswith("/"):
            os.makedirs(path, exist_ok=True)
            _stamp(path, record)
        elif is_usage(name):
            status = os.stat(os.path.dirname(path))
            like_folder = {"mode": "0644", "owner": f"{status.st_uid}:{status.st_gid}"}
            _replace(path, usage_bytes(record["content"]), like_folder)
        else:
            if "link" in record:
                files.remove(path)
                os.symlink(record["link"], path)
                path = os.path.realpath(path)
            _replace(path, record["content"].encode("utf-8", "surrogateescape"), record)


def _retire(folder: str, settings: conf.Conf) -> None:
    """It may hold logs, and files that were never compared, so it is kept among the logs."""
    logs = os.path.join(settings.home, os.path.basename(folder).replace("priv", "logs", 1))
    os.makedirs(logs, exist_ok=True)
    os.rename(folder, f"{logs}/sched_priv.{time.time():.6f}")


def _replace(path: str, content: bytes, record: Record) -> None:
    os.makedirs(os.path.dirname(path), mode=0o750, exist_ok=True)
    draft = f"{path}.pbsreset"
    files.remove(draft)
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(content)
        _stamp(draft, record)
        os.rename(draft, path)
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        # In a container, pbs.conf is often a mount point.
        with open(path, "wb") as file:
            file.write(content)
        _stamp(path, record)
    finally:
        files.remove(draft)


def _stamp(path: str, record: Record) -> None:
    user, group = record["owner"].split(":")
    os.chown(path, int(user), int(group))
    os.chmod(path, int(record["mode"], 8))


def reload(names: List[str], mom_preamble: str, seconds: float) -> None:
    """Send SIGHUP and wait for its effect. The MoM reads the preamble before its config, once."""
    settings = conf.load()
    census, path = Census(settings), _path(settings, MOM_CONFIG)
    config = _record(MOM_CONFIG, path) if mom_preamble else None
    if mom_preamble:
        interim = config or {"content": "", "mode": "0644", "owner": "-1:-1"}
        write({MOM_CONFIG: {**interim, "content": mom_preamble + interim["content"]}})
    try:
        for name in names:
            main = census.main(name)
            if main and processes.send(main, signal.SIGHUP):
                _await_rest(main, seconds)
    finally:
        if mom_preamble:
            write({MOM_CONFIG: config})
    if FORGET_VNODES in mom_preamble:
        reload(["pbs_mom"], "", seconds)
        # The MoM has dated its vnodes now, and the server takes new ones only from a definition
        # of a later second. Files' times lag the clock by a tick.
        later = int(time.time()) + 1.02
        processes.wait_for(lambda: time.time() > later, seconds, lambda: "the next second")


def _await_rest(daemon: processes.Process, seconds: float) -> None:
    """Their logs can be switched off, but both daemons read their files before they next sleep."""

    def rests() -> bool:
        with suppress(FileNotFoundError, ProcessLookupError):
            with open(f"/proc/{daemon.pid}/status") as file:
                status = dict(line.split()[:2] for line in file if line.startswith(("Sta", "Shd")))
            pending = int(status.get("ShdPnd:", "0"), 16) & 1 << signal.SIGHUP - 1
            return status["State:"] == "Z" or (status["State:"] == "S" and not pending)
        return True

    processes.wait_for(rests, seconds, lambda: f"{processes.describe(daemon)} to read its files")


def hook_checksums(folder: str, hooks: List[str]) -> Dict[str, int]:
    """Of these hooks' files that are not empty, in server_priv or mom_priv."""
    place, found = _path(conf.load(), f"{folder}/hooks"), {}
    for name in [f"{hook}.{suffix}" for hook in hooks for suffix in ("HK", "PY", "CF")]:
        with suppress(FileNotFoundError), open(f"{place}/{name}", "rb") as file:
            found[name] = zlib.crc32(file.read())
    return {name: checksum for name, checksum in found.items() if checksum}
