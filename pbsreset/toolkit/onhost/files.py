"""Writes and removes files as root, without following links or entering other file systems."""

import errno
import glob
import os
import shutil
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from typing import BinaryIO, Callable, Iterable, List, Optional, Tuple

from pbsreset.toolkit.onhost import paths, procfs

OLD_HOME = ".pbsreset-old-"
"""How the name of a folder starts in which a home that is being replaced is kept."""


def is_old_home(name: str) -> bool:
    return name.startswith(OLD_HOME)


def write(
    path: str, content: bytes, mode: int, owner: Tuple[int, int] = (-1, -1), durable: bool = False
) -> None:
    """Replace the file whole or not at all. With `durable`, wait until it is on the disk."""
    with paths.held(os.path.dirname(path)) as folder:
        _write(f"{folder}/{os.path.basename(path)}", content, mode, owner, durable)


def _write(path: str, content: bytes, mode: int, owner: Tuple[int, int], durable: bool) -> None:
    def fill(file: BinaryIO) -> None:
        file.write(content)
        file.flush()
        os.fchown(file.fileno(), *owner)
        os.fchmod(file.fileno(), mode)
        if durable:
            os.fsync(file.fileno())

    draft = f"{path}.pbsreset"
    _remove(draft, mount_points_under)
    try:
        # With O_EXCL, no link that someone else has put there is followed.
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            fill(file)
        os.rename(draft, path)
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        # Overwrite a file that is a mount point, as pbs.conf often is in a container.
        with open(os.open(path, os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW), "wb") as file:
            fill(file)
    finally:
        _remove(draft, mount_points_under)


def text(path: str) -> str:
    """Empty if there is no such file. Encode it again with `os.fsencode`."""
    with suppress(FileNotFoundError), paths.reading(path, trust_folder=True) as file:
        return os.fsdecode(file.read())
    return ""


def names(folder: str) -> List[str]:
    """Empty if there is no such folder."""
    with suppress(FileNotFoundError, NotADirectoryError):
        return sorted(os.listdir(folder))
    return []


def matching(folder: str, patterns: Iterable[str]) -> List[str]:
    return [path for pattern in patterns for path in glob.glob(f"{glob.escape(folder)}/{pattern}")]


def remove(*unwanted: str) -> None:
    # Read the mounts only once: a thousand jobs leave two thousand folders.
    mounted = lru_cache(maxsize=None)(mount_points_under)
    named = filter(None, (path.rstrip("/") for path in unwanted))
    for parent, group in groupby(named, os.path.dirname):
        with suppress(FileNotFoundError), paths.held(parent) as folder:
            for path in group:
                _remove(f"{folder}/{os.path.basename(path)}", mounted)


def _remove(path: str, mounted: Callable[[str], List[str]]) -> None:
    with suppress(FileNotFoundError):
        if os.path.islink(path) or not os.path.isdir(path):
            os.unlink(path)
            return
        inside = os.path.join(os.path.realpath(path), "")
        if any((point + "/").startswith(inside) for point in mounted("/")):
            raise OSError(f"will not remove {inside[:-1]}: a file system is mounted in it")
        shutil.rmtree(path)


def empty(folder: str) -> None:
    """Keep an old home, and the folder itself, which may be a mount point or behind a link."""
    folder = paths.resolve(folder)
    remove(*(os.path.join(folder, name) for name in names(folder) if not is_old_home(name)))


def would_be_lost(kept: List[str], folder: str) -> Optional[str]:
    """Says which of these paths is in a folder that is about to be emptied."""
    inside = os.path.join(os.path.realpath(folder), "")
    for path in kept:
        if os.path.join(os.path.realpath(path), "").startswith(inside):
            return f"{path} is inside {folder} and would be lost with it"
    return None


def mount_points_under(folder: str) -> List[str]:
    inside = os.path.join(os.path.realpath(folder), "")
    return [mount.point for mount in procfs.mounts() if mount.point.startswith(inside)]
