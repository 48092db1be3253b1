"""Removes files as root, without following links or entering other file systems."""

import os
import re
import shutil
from contextlib import suppress
from typing import List, Optional


def remove(*paths: str) -> None:
    mounted: Optional[List[str]] = None
    for path in paths:
        with suppress(FileNotFoundError):
            if os.path.islink(path) or not os.path.isdir(path):
                os.unlink(path)
                continue
            # Read once: a thousand jobs leave two thousand folders.
            mounted = mount_points_under("/") if mounted is None else mounted
            inside = os.path.join(os.path.realpath(path), "")
            if any((point + "/").startswith(inside) for point in mounted):
                raise OSError(f"will not remove {path}: a file system is mounted in it")
            shutil.rmtree(path)


def empty(folder: str) -> None:
    """Keep the folder itself, which may be a mount point or the target of a link."""
    folder = os.path.realpath(folder)
    with suppress(FileNotFoundError):
        remove(*(os.path.join(folder, name) for name in os.listdir(folder)))


def would_be_lost(kept: List[str], folder: str) -> Optional[str]:
    """Says which of these paths is in a folder that is about to be emptied."""
    inside = os.path.join(os.path.realpath(folder), "")
    for path in kept:
        if os.path.join(os.path.realpath(path), "").startswith(inside):
            return f"{path} is inside {folder} and would be lost with it"
    return None


def mount_points_under(folder: str) -> List[str]:
    with open("/proc/self/mounts", "rb") as table:
        escaped = [line.split()[1] for line in table]
    points = [
        os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code.group(1), 8)]), point))
        for point in escaped
    ]
    inside = os.path.join(os.path.realpath(folder), "")
    return [point for point in points if point.startswith(inside)]
