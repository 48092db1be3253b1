"""Tells a node that someone has powered down from one that Slurm powered down for being idle."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import datetime


def is_down(node: Mapping[str, str]) -> bool:
    return bool(re.search(r"POWER(ED|ING)?_DOWN", node["State"]))


def was_requested(
    node: Mapping[str, str], settings: Mapping[str, str], partitions: Iterable[Mapping[str, str]]
) -> bool:
    """Slurm does not say, so it is true only if the node cannot have idled for SuspendTime."""
    if not is_down(node):
        return False
    limits = [re.match(r"\d+", one.get("SuspendTime", "")) for one in [settings, *partitions]]
    limit = min((int(found[0]) for found in limits if found), default=math.inf)
    if "POWER_DOWN" in node["State"] or limit == math.inf:
        return True
    # A restart of slurmctld renews the other times, and forgets when slurmd started.
    slurmd = _age(node.get("SlurmdStartTime", ""))
    if slurmd == math.inf:
        return False
    # Once the node is fully down, it no longer has a time of last use.
    since_start = max(slurmd, _age(settings.get("BOOT_TIME", "")))
    return min(_age(node.get("LastBusyTime", "")), since_start) < limit


def _age(shown: str) -> float:
    """In seconds. Infinite for a time that is not known."""
    with suppress(ValueError):
        return (datetime.now() - datetime.fromisoformat(shown)).total_seconds()
    return math.inf
