"""Finds the nodes that slurm.conf does not place, without asking slurmctld."""

import os
import re
import struct
from contextlib import suppress
from typing import Dict, List, Optional

from pbsreset.schedulers.slurm.onhost.layout import SLURMD, SlurmLayout, options_of
from pbsreset.toolkit.onhost import paths, processes

# From 21.08 to 26.05, a node's record in node_state has these texts in a row: its address, its
# name, its host, and 7 more, or 9 from 23.11. Each is a length of four bytes and, unless that is 0,
# a text that ends in a zero. Its next state and its state follow. The rest differs by release.
_PLACE = re.compile(rb"(?=" + rb"\0\0\0.([\w.:%-]{1,254})\0" * 3 + rb")", re.S)
_HEAD = re.compile(rb"\0\0\0\x11PROTOCOL_VERSION\0(.).{9}", re.S)
_RELEASE_23_11 = 40
_STATES = ["UNKNOWN", "DOWN", "IDLE", "ALLOCATED", "ERROR", "MIXED", "FUTURE"]
_FLAG_BITS = {
    "CLOUD": 7,
    "COMPLETING": 10,
    "NOT_RESPONDING": 11,
    "POWERED_DOWN": 12,
    "POWERING_UP": 14,
    "POWERING_DOWN": 18,
    "DYNAMIC_FUTURE": 19,
    "DYNAMIC_NORM": 26,
}


def running(layout: SlurmLayout) -> List[str]:
    """The nodes of this cluster that a `slurmd -Z` serves on this host."""
    found = set()
    for process in processes.scan():
        options = options_of(process) if process.name == SLURMD else {}
        if "-Z" in options and not processes.in_container(process.pid):
            node = options.get("-N", os.uname().nodename)
            if layout.uses_our_file(process, layout.conf.for_node("SlurmdPidFile", node)):
                found.add(node)
    return sorted(found)


def saved(state: str) -> Optional[Dict[str, Dict[str, str]]]:
    """The nodes that slurmctld has saved, in scontrol's words. None if they cannot be read."""
    content, found = b"", {}
    with suppress(OSError), paths.reading(f"{state}/node_state") as file:
        content = file.read()
    head = _HEAD.match(content)
    if not head:
        return None
    texts = 12 if ord(head.group(1)) >= _RELEASE_23_11 else 10
    for place in _PLACE.finditer(content, head.end()):
        address, name, host = (part.decode() for part in place.groups())
        flags = _state_after(content, place.start(), texts)
        if flags:
            found[name] = {"State": "+".join(flags), "NodeAddr": address, "NodeHostName": host}
    return found if found or head.end() == len(content) else None


def _state_after(content: bytes, offset: int, texts: int) -> List[str]:
    """Empty unless a record is here. Three other texts, such as features, can look like a place."""
    with suppress(struct.error, IndexError):
        for _ in range(texts):
            if not _is_text(content, offset):
                return []
            offset += 4 + struct.unpack_from(">I", content, offset)[0]
        following, state = struct.unpack_from(">II", content, offset)
        # A next state of DOWN, which is 1, looks like an empty text.
        if following <= 1 or not _is_text(content, offset):
            flags = [one for one, bit in _FLAG_BITS.items() if state >> bit & 1]
            return [_STATES[state & 0xF], *flags]
    return []


def _is_text(content: bytes, offset: int) -> bool:
    length: int = struct.unpack_from(">I", content, offset)[0]
    return not length or content.find(b"\0", offset + 4) == offset + 3 + length
