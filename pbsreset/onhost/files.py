"""Removes files as root, without following links or entering other file systems."""

import os
import re
import shutil
from contextlib import suppress
from typing import List, Optional


def remove(path: str) -> None:
    with suppress(FileNotFoundError):
        if os.path.isdir(path) and not os.path.islink(path):
            if path in mount_points_under(os.path.dirname(path)) or mount_points_under(path):
                raise OSError(f"will not remove {path}: a file system is mounted in it")
            shutil.rmtree(path)
        else:
            os.unlink(path)


def empty(folder: str) -> None:
    """Keep the folder itself, which may be a mount point or the target of a link."""
    folder = os.path.realpath(folder)
    with suppress(FileNotFoundError):
        for name in os.listdir(folder):
            remove(os.path.join(folder, name))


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
