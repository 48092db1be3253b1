"""Finds the nodes that registered themselves, without asking slurmctld."""

import ipaddress
import os
import re
from contextlib import suppress
from typing import List

from pbsreset.schedulers.slurm.onhost.conf import Node
from pbsreset.schedulers.slurm.onhost.layout import SLURMD, SlurmLayout, options_of
from pbsreset.toolkit.onhost import paths, processes

# A node's record in node_state begins with its address, its name and its host, from 22.05 to 26.05.
# Each is a length of four bytes, and a text that ends in a zero.
_RECORD = re.compile(rb"\0\0\0.([0-9a-f.:]+)\0\0\0\0.([\w.-]+)\0\0\0\0.([\w.-]+)\0", re.S)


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


def saved(state: str) -> List[Node]:
    """The nodes that slurmctld has saved with a numeric address, as it does when one registers."""
    content, found = b"", []
    with suppress(OSError), paths.reading(f"{state}/node_state") as file:
        content = file.read()
    for record in _RECORD.findall(content):
        address, name, host = (part.decode() for part in record)
        with suppress(ValueError):
            found.append(Node(name, host, str(ipaddress.ip_address(address))))
    return found
