"""Reads logs, and moves them into an archive. After an interruption, each line is in one place."""

import errno
import os
import re
import shutil
import stat
from contextlib import suppress
from pathlib import Path
from typing import Dict, List, Optional

from pbsreset.toolkit.onhost import paths

# A file that must be copied to another file system is first renamed to FILE.leaving-for-ARCHIVE.
# No daemon appends to it under that name, and the next run knows which copy to write again.
_LEAVING = ".leaving-for-"
# Users can name files too, so ARCHIVE counts only if it is one plain name.
_LEFT = re.compile(rf"(.*){re.escape(_LEAVING)}(\w[\w.-]*)", re.DOTALL)
# Enough for a log's last few lines, and for a manifest of thousands of files.
_TAIL_BYTES, _ROOM_FOR_MANIFEST = 16384, 1 << 20
# Every time zone is a whole number of quarter hours from UTC, and at most 14 hours.
_ZONE_STEP_SECONDS, _FARTHEST_ZONE_SECONDS = 900, 14 * 3600
# A log's last stamp and its file's time differ by less than this, unless the file was touched.
_WRITING_SECONDS = 5


def files_under(home: str, folders: List[str]) -> Dict[str, str]:
    """The path of each file in these folders of the home, and that path relative to the home."""
    found = [
        os.path.join(parent, name)
        for folder in folders
        for parent, _, names in os.walk(os.path.join(home, folder))
        for name in names
    ]
    return {path: os.path.relpath(path, home) for path in found}


def bytes_to_copy(files: List[str], destination: str) -> int:
    device, total = os.stat(destination).st_dev, 0
    for path in files:
        with suppress(FileNotFoundError):
            status = os.lstat(path)
            total += status.st_size if status.st_dev != device else 0
    return total


def objection(files: List[str], archive: str) -> Optional[str]:
    """Why these files could not be moved to this new folder, if they could not."""
    try:
        paths.resolve(archive)
    except paths.Untrusted as refusal:
        return str(refusal)
    existing = next(str(folder) for folder in Path(archive).parents if os.path.lexists(folder))
    if not os.path.isdir(existing) or not os.access(existing, os.W_OK | os.X_OK):
        return f"archives cannot be written under {existing}"
    needed = _ROOM_FOR_MANIFEST + bytes_to_copy(files, existing)
    free = shutil.disk_usage(existing).free
    if free < needed:
        return f"{existing} has no space for the logs ({needed:,} bytes needed, {free:,} free)"
    return None


def move_to_archive(
    files: Dict[str, str], archive: str, host: str, keep_originals: bool = False
) -> Dict[str, int]:
    """Move or copy each file to ARCHIVE/HOST/NAME, and return the size of each under its name."""
    root, archive_name = os.path.split(archive)
    sizes = {}
    for source, name in sorted(files.items()):
        left = _LEFT.fullmatch(name)
        name, earlier_archive = left.groups() if left else (name, "")
        folder, target = os.path.join(root, earlier_archive or archive_name), f"{host}/{name}"
        with paths.made(folder, 0o700) as place, paths.held(os.path.dirname(source)) as origin:
            if not paths.is_ours(os.stat(place).st_uid):
                raise paths.Untrusted(f"{folder} is another user's; remove it")
            source, target = f"{origin}/{os.path.basename(source)}", f"{place}/{target}"
            os.makedirs(os.path.dirname(target), exist_ok=True)
            if keep_originals:
                _copy(source, target)
            else:
                _move(source, target, "" if earlier_archive else _LEAVING + archive_name)
            if not earlier_archive:
                sizes[name] = os.lstat(target).st_size
    return sizes


def _move(source: str, target: str, suffix_while_copied: str) -> None:
    try:
        os.rename(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        leaving = source + suffix_while_copied
        os.replace(source, leaving)
        _copy(leaving, target)
        os.unlink(leaving)


def _copy(source: str, target: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(target)
    try:
        status = os.lstat(source)
        if stat.S_ISREG(status.st_mode):
            # Open it once only: its folder's owner can put a link in its place at any moment.
            descriptor = os.open(source, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            with open(descriptor, "rb") as original, open(target, "xb") as copy:
                status = os.fstat(descriptor)
                shutil.copyfileobj(original, copy)
                copy.flush()
                os.fsync(copy.fileno())
            os.chmod(target, stat.S_IMODE(status.st_mode) & 0o777)
        elif stat.S_ISLNK(status.st_mode):
            os.symlink(os.readlink(source), target)
        else:
            # A FIFO or a socket holds no lines. Keep its name.
            Path(target).touch(0o600)
        os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=False)
        os.lchown(target, status.st_uid, status.st_gid)
    except BaseException:
        with suppress(FileNotFoundError):
            os.unlink(target)
        raise


def last_lines(path: str, count: int = 5) -> List[str]:
    """The end of a log file, or of the newest file in a folder. Empty if there is none to read."""
    try:
        if os.path.isdir(path):
            path = max((entry.path for entry in os.scandir(path)), key=os.path.getmtime)
        with paths.reading(path) as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
            return file.read().decode(errors="replace").splitlines()[-count:]
    except (OSError, ValueError):
        return []


def time_zone(last_stamp: float, modified: float) -> Optional[int]:
    """The seconds to add to a log's stamps, read as if they were UTC, to get the true time.

    A daemon stamps lines in its own time zone, which need not be ours. Comparing the last stamp
    with the file's modification time reveals it. None if the file was touched in between.
    """
    apart = modified - last_stamp
    zone = round(apart / _ZONE_STEP_SECONDS) * _ZONE_STEP_SECONDS
    is_plausible = abs(zone) <= _FARTHEST_ZONE_SECONDS and abs(apart - zone) < _WRITING_SECONDS
    return zone if is_plausible else None
