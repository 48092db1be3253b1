"""Reads slurm.conf with its includes. No command is asked, since none runs on a faulty file."""

import glob
import os
import re
from functools import lru_cache
from typing import Dict, List, NamedTuple, Tuple

from pbsreset.toolkit.onhost import files
from pbsreset.toolkit.onhost.hostlists import check_size
from pbsreset.toolkit.onhost.hostlists import expand as expand

USUAL_FILES = (
    "/etc/slurm/slurm.conf",
    "/etc/slurm-llnl/slurm.conf",
    "/usr/local/etc/slurm.conf",
    "/run/slurm/conf/slurm.conf",
)
_PAIR = re.compile(r'\b(\w+)\s*=\s*(?:"([^"]*)"|(\S*))')
INCLUDE = re.compile(r"\s*include\s+(\S+)", re.I)
# A line that begins with one of these describes an object, and sets nothing for the cluster.
_OBJECTS = ("nodename", "partitionname", "downnodes", "nodeset", "frontendname")
_DEFAULTS = {
    "slurmuser": "root",
    "slurmduser": "root",
    "slurmctldport": "6817",
    "statesavelocation": "/var/spool",
    "slurmdspooldir": "/var/spool/slurmd",
    "slurmctldpidfile": "/var/run/slurmctld.pid",
    "slurmdpidfile": "/var/run/slurmd.pid",
}
# The files that Slurm looks for beside slurm.conf. slurmdbd.conf is not among them: its database
# is left alone, and it holds a password.
COMPANIONS = [
    "acct_gather.conf",
    "burst_buffer.conf",
    "burst_buffer.lua",
    "cgroup.conf",
    "cli_filter.lua",
    "gres.conf",
    "helpers.conf",
    "job_container.conf",
    "job_submit.lua",
    "mpi.conf",
    "oci.conf",
    "plugstack.conf",
    "topology.conf",
    "topology.yaml",
]
LATER_COMPANIONS = [
    "jobcomp.lua",
    "namespace.yaml",
    "resources.yaml",
    "rpc_queue.yaml",
    "scrun.lua",
]
"""A baseline that pbsreset 1.0 saved lacks these, whether they existed or not."""
COMPANIONS += LATER_COMPANIONS
_DEEPEST_INCLUDE, _MOST_FILES = 50, 5000


def conf_file() -> str:
    usual = next(filter(os.path.exists, USUAL_FILES), USUAL_FILES[0])
    return os.path.abspath(os.environ.get("SLURM_CONF") or usual)


class Node(NamedTuple):
    name: str
    host: str
    address: str


class Conf:
    def __init__(self, path: str) -> None:
        self.path, self.folder = path, os.path.dirname(path)
        self.controllers: List[str] = []
        """Each is HOST or HOST(ADDRESS). The first is the primary."""
        self._values: Dict[str, str] = {}
        self.node_lines: List[Dict[str, str]] = []
        self.partitions: List[str] = []
        self.parts: List[str] = []
        """slurm.conf and the files that it includes, whether they exist or not."""
        if not os.path.isfile(path):
            raise OSError(f"there is no {path}; name Slurm's configuration in SLURM_CONF")
        self._take_in(path)
        # Count the nodes now, so that too many are refused before anything has changed.
        for key in ("nodename", "nodehostname", "nodeaddr"):
            check_size(",".join(line.get(key, "") for line in self.node_lines))

    def __getitem__(self, key: str) -> str:
        return self._values.get(key.lower()) or _DEFAULTS.get(key.lower(), "")

    def sets(self, key: str) -> bool:
        return key.lower() in self._values

    def for_node(self, key: str, node: str) -> str:
        return self[key].replace("%n", node).replace("%h", os.uname().nodename.partition(".")[0])

    @property
    def controller(self) -> Tuple[str, str]:
        """The primary's name, and the address at which clients really reach it."""
        name, _, address = self.controllers[0].rstrip(")").partition("(")
        # ControlAddr belongs to ControlMachine. Beside SlurmctldHost, Slurm ignores both.
        if not self.sets("SlurmctldHost"):
            address = self["ControlAddr"].partition(",")[0]
        return name, self["SlurmctldAddr"] or address or name

    def nodes(self, on_demand: bool = False) -> List[Node]:
        """Those that should always have a slurmd, or else the FUTURE and CLOUD ones."""
        found: List[Node] = []
        state = ""
        for line in self.node_lines:
            if line["nodename"].upper() == "DEFAULT":
                state = line.get("state", state)
            elif (line.get("state", state).upper() in ("FUTURE", "CLOUD")) == on_demand:
                found += nodes_of(line)
        return found

    def all_files(self) -> List[str]:
        """Also those that Slurm would read if they existed."""
        found = [*self.parts, *(os.path.join(self.folder, name) for name in COMPANIONS)]
        found += filter(None, [self["PlugStackConfig"]])
        # The loop appends to the list that it iterates, so includes are followed to any depth.
        for path in found:
            if path.endswith(".conf") and os.path.isfile(path):
                included = [one for line in _lines(path) for one in self._included(line, path)]
                found += [one for one in included if one not in found]
        return sorted(set(found))

    def missing(self) -> str:
        """A line on the parts that are not there. Empty if all are."""
        gone = [path for path in self.parts if not os.path.exists(path)]
        return f"Slurm's configuration lacks {', '.join(gone)}" if gone else ""

    def _included(self, line: str, includer: str) -> List[str]:
        named = INCLUDE.match(line)
        if not named:
            return []
        name = named.group(1).replace("%c", self["ClusterName"].lower())
        # Newer releases look beside slurm.conf, and older ones beside the file that has the line.
        places = [os.path.join(one, name) for one in (self.folder, os.path.dirname(includer))]
        path = next(filter(os.path.exists, places), places[0])
        return sorted(glob.glob(path)) if "*" in path else [os.path.normpath(path)]

    def _take_in(self, path: str, depth: int = 0) -> None:
        if depth > _DEEPEST_INCLUDE or len(self.parts) >= _MOST_FILES:
            raise OSError(
                f"cannot read {path}: includes may be nested {_DEEPEST_INCLUDE} deep, "
                f"and name {_MOST_FILES:,} files"
            )
        self.parts.append(path)
        for line, pairs in _parsed(files.text(path)):
            for included in self._included(line, path):
                if included not in self.parts:
                    self._take_in(included, depth + 1)
            if pairs and pairs[0][0] == "nodename":
                self.node_lines.append(dict(pairs))
            elif pairs and pairs[0][0] == "partitionname":
                self.partitions.append(pairs[0][1])
            elif pairs and pairs[0][0] not in _OBJECTS:
                self._values.update(pairs)
                for key, value in pairs:
                    if key in ("slurmctldhost", "backupcontroller"):
                        self.controllers += value.split(",")
                    elif key == "controlmachine":
                        self.controllers[:0] = value.split(",")


def pairs_in(line: str) -> List[Tuple[str, str]]:
    return [(key.lower(), quoted or bare) for key, quoted, bare in _PAIR.findall(line)]


@lru_cache(maxsize=4)
def _parsed(text: str) -> List[Tuple[str, List[Tuple[str, str]]]]:
    """Each line that is not blank, with its pairs. A reset reads the same text dozens of times."""
    return [(line, pairs_in(line)) for line in lines_in(text) if line.strip()]


def _lines(path: str) -> List[str]:
    return lines_in(files.text(path))


def lines_in(text: str) -> List[str]:
    """Without comments, and with continued lines joined."""
    text = re.sub(r"(?<!\\)#.*", "", text.lstrip("\ufeff")).replace("\\#", "#")
    return re.sub(r"\\[ \t\r]*\n", "", text).split("\n")


def nodes_of(line: Dict[str, str]) -> List[Node]:
    names = expand(line["nodename"])
    hosts = _one_each(line.get("nodehostname"), names)
    return list(map(Node, names, hosts, _one_each(line.get("nodeaddr"), hosts)))


def _one_each(listed: object, otherwise: List[str]) -> List[str]:
    names = expand(str(listed)) if listed else otherwise
    return names * len(otherwise) if len(names) == 1 else names
