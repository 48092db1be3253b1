"""Reads which control groups a process is in. Neither setsid nor a new environment leaves one."""

import os
from contextlib import suppress
from typing import List, Set


def of(pid: int) -> Set[str]:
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
