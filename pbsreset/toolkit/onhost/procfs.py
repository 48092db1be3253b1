"""Reads the kernel's tables in /proc. Each table has its one parser here."""

import os
from contextlib import suppress
from typing import List, Set


def cgroups(pid: int) -> Set[str]:
    """Its cgroup in each hierarchy, of version 1 or 2, and every cgroup above those but the top."""
    lines: List[bytes] = []
    with suppress(OSError), open(f"/proc/{pid}/cgroup", "rb", buffering=0) as file:
        lines = file.readall().splitlines()
    found = set()
    for line in lines:
        path = os.fsdecode(line.split(b":", 2)[-1])
        while path.startswith("/") and path.strip("/"):
            found.add(path)
            path = os.path.dirname(path)
    return found
