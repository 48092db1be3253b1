"""Moves log files into an archive, so that after any interruption each line is in one place."""

import errno
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Dict, List, Optional

# A file that must be copied to another file system is first renamed to FILE.leaving-for-ARCHIVE.
# No daemon appends to it under that name, and the next run knows which copy to write again.
_LEAVING = ".leaving-for-"
_TAIL_BYTES = 16384
_ROOM_FOR_MANIFEST = 1 << 20


def files_under(home: str, folders: List[str]) -> Dict[str, str]:
    """The path of each file in these folders of the home, and that path relative to the home."""
    paths = [
        os.path.join(parent, name)
        for folder in folders
        for parent, _, names in os.walk(os.path.join(home, folder))
        for name in names
    ]
    return {path: os.path.relpath(path, home) for path in paths}


def bytes_to_copy(paths: List[str], destination: str) -> int:
    device, total = os.stat(destination).st_dev, 0
    for path in paths:
        with suppress(FileNotFoundError):
            status = os.lstat(path)
            total += status.st_size if status.st_dev != device else 0
    return total


def objection(paths: List[str], archive: str) -> Optional[str]:
    """Why these files could not be moved to this new folder, if they could not."""
    existing = next(str(folder) for folder in Path(archive).parents if os.path.lexists(folder))
    if not os.path.isdir(existing) or not os.access(existing, os.W_OK | os.X_OK):
        return f"archives cannot be written under {existing}"
    needed = _ROOM_FOR_MANIFEST + bytes_to_copy(paths, existing)
    free = shutil.disk_usage(existing).free
    if free < needed:
        return f"{existing} has no space for the logs ({needed:,} bytes needed, {free:,} free)"
    return None


def move_to_archive(files: Dict[str, str], archive: str, host: str) -> Dict[str, int]:
    """Move each file to ARCHIVE/HOST/NAME, and return the size of each under its name."""
    root, archive_name = os.path.split(archive)
    sizes = {}
    for source, name in sorted(files.items()):
        name, _, earlier_archive = name.partition(_LEAVING)
        folder = os.path.join(root, earlier_archive or archive_name)
        os.makedirs(folder, mode=0o700, exist_ok=True)
        target = os.path.join(folder, host, name)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        try:
            os.rename(source, target)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            leaving = source if earlier_archive else source + _LEAVING + archive_name
            os.rename(source, leaving)
            _copy_and_remove(leaving, target)
        if not earlier_archive:
            sizes[name] = os.lstat(target).st_size
    return sizes


def _copy_and_remove(source: str, target: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(target)
    try:
        shutil.copy2(source, target, follow_symlinks=False)
        status = os.lstat(source)
        os.lchown(target, status.st_uid, status.st_gid)
        if not os.path.islink(target):
            with open(target, "rb") as file:
                os.fsync(file.fileno())
    except BaseException:
        with suppress(FileNotFoundError):
            os.unlink(target)
        raise
    os.unlink(source)


def last_lines(path: str, count: int = 5) -> List[str]:
    """The end of a log file, or of the newest file in a folder. Empty if there is none to read."""
    try:
        if os.path.isdir(path):
            path = max((entry.path for entry in os.scandir(path)), key=os.path.getmtime)
        with open(path, "rb") as file:
            file.seek(max(0, os.path.getsize(path) - _TAIL_BYTES))
            return file.read().decode(errors="replace").splitlines()[-count:]
    except (OSError, ValueError):
        return []
