"""Chooses a few nodes of each kind from a site's, and gives them fake devices for their GRES."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle
from typing import NamedTuple

from pbsreset.plugin import Refused
from pbsreset.schedulers.slurm.definitions import Values, bare
from pbsreset.schedulers.slurm.onhost.conf import expand, pairs_in

# A cluster of up to this many nodes is copied whole.
_SMALL = 16
# Each kind gets this many nodes, or fewer if the copy would grow beyond the aim.
_FEW, _AIM = 3, 32
_MOST_NODES, _MOST_DEVICES = 256, 1024
_PROCESSORS = ("cpus", "boards", "sockets", "socketsperboard", "corespersocket", "threadspercore")
_GRES = re.compile(
    r"([\w.-]+)(?::(?!no_consume\b)([\w.+-]+?))??(:no_consume)?(?::(\d+[KMGTP]?))?", re.I
)
# These are shares of the GPUs.
_SHARES = ("mps", "shard")


class Gres(NamedTuple):
    name: str
    type: str = ""
    amount: str = "1"
    flag: str = ""

    def __str__(self) -> str:
        return ":".join(filter(None, [self.name, self.type, self.flag, self.amount]))


def is_in_use(values: Values) -> bool:
    return not values.get("state", "").upper().startswith(("DOWN", "DRAIN", "FAIL"))


def chosen(
    nodes: Mapping[str, Values], members: Mapping[str, Sequence[str]], least: Mapping[str, int]
) -> list[str]:
    """Some of each kind, in the site's order. A partition gets its `least` if that is small."""
    if len(nodes) <= _SMALL:
        return list(nodes)
    kinds = _kinds(nodes, members)
    if len(kinds) > _MOST_NODES:
        raise Refused(f"it has {len(kinds)} kinds of node, and a copy can have {_MOST_NODES} nodes")
    each = max(1, min(_FEW, _AIM // len(kinds)))
    taken = {name for kind in kinds for name in kind[:each]}
    for partition, names in members.items():
        # A partition that has several nodes keeps two, so that a job can span them.
        wanted = max(2, least[partition] if least[partition] <= _SMALL else 0)
        lacking = max(0, wanted - len(taken.intersection(names)))
        more = [name for name in names if name not in taken and is_in_use(nodes[name])]
        taken.update(more[: min(lacking, _MOST_NODES - len(taken))])
    return [name for name in nodes if name in taken]


def models(
    names: Sequence[str], nodes: Mapping[str, Values], members: Mapping[str, Sequence[str]]
) -> dict[str, str]:
    """For each name, the site's node that it is like: its namesake, or the next kind's."""
    kinds = cycle(_kinds(nodes, members))
    return {name: name if name in nodes else next(kinds)[0] for name in names}


def _kinds(nodes: Mapping[str, Values], members: Mapping[str, Sequence[str]]) -> list[list[str]]:
    """Groups of nodes that no job can tell apart. The first partition's come first."""
    partitions: dict[str, list[int]] = {name: [] for name in nodes}
    for number, names in enumerate(members.values()):
        for name in names:
            partitions[name].append(number)
    kinds: dict[object, list[str]] = {}
    for name in sorted(
        nodes, key=lambda one: (0 not in partitions[one], not is_in_use(nodes[one]))
    ):
        values = nodes[name]
        # Nodes of one model report slightly different memory.
        memory = f"{number_in(values, 'realmemory'):.1e}"
        seen = [values.get(key) for key in (*_PROCESSORS, "features", "gres")]
        kinds.setdefault((memory, *seen, *partitions[name]), []).append(name)
    return list(kinds.values())


def number_in(values: Values, key: str) -> int:
    return int(found[0]) if (found := re.match("[0-9]{1,18}", values.get(key, ""))) else 0


def resized(values: Values, cpus: int | None) -> Values:
    """Without what only the site's hardware and cgroups can set aside. `cpus` replaces its own."""
    found = ({"cpus": values["procs"]} if "procs" in values else {}) | values
    if spare := number_in(values, "memspeclimit"):
        found["realmemory"] = str(max(1, number_in(values, "realmemory") - spare))
    if cpus:
        found = {key: found[key] for key in found if key not in _PROCESSORS} | {"cpus": str(cpus)}
    return found


class GresConf:
    def __init__(self, lines: Iterable[str]) -> None:
        parsed = (dict(pairs_in(bare(line))) for line in lines)
        self._lines = [(set(expand(one.get("nodename", ""))), one) for one in parsed]

    def of(self, node: str, values: Values, gpus: int) -> list[Gres]:
        """What the site's node has. `gpus` replaces its GPUs."""
        found = []
        for typed in filter(None, re.sub(r"\([^)]*\)", "", values.get("gres", "")).split(",")):
            if not (parts := _GRES.fullmatch(typed)):
                raise Refused(f"cannot read Gres={typed:.80} of {node}; write NAME:TYPE:COUNT")
            gres = Gres(parts[1], parts[2] or "", parts[4] or "1", (parts[3] or "")[1:])
            found += self._by_type(node, gres) if gres.name == "gpu" and not gres.type else [gres]
        if gpus:
            types = {one.type for one in found if one.name == "gpu"}
            found = [one for one in found if one.name != "gpu"]
            found.insert(0, Gres("gpu", types.pop() if len(types) == 1 else "", str(gpus)))
        return [one for one in found if one.amount != "0"]

    def _by_type(self, node: str, gres: Gres) -> list[Gres]:
        """slurm.conf may leave it to gres.conf to name the types."""
        counts: dict[str, int] = {}
        for names, line in self._lines:
            if line.get("name") == gres.name and (node in names or not names):
                count = number_in(line, "count") or len(expand(line.get("file", ""))) or 1
                counts[line.get("type", "")] = counts.get(line.get("type", ""), 0) + count
        if "" in counts or str(sum(counts.values())) != gres.amount:
            return [gres]
        return [gres._replace(type=name, amount=str(count)) for name, count in counts.items()]


def gpus_in(listed: Iterable[Gres]) -> int:
    amounts = [one.amount for one in listed if one.name == "gpu"]
    if not all(map(str.isdecimal, amounts)) or sum(map(int, amounts)) > _MOST_DEVICES:
        raise Refused(f"a node can have at most {_MOST_DEVICES:,} GPUs")
    return sum(map(int, amounts))


def gres_lines(node: str, listed: Iterable[Gres], devices: str) -> list[str]:
    """For gres.conf. `devices` lacks only their numbers. Other GRES need no line."""
    lines, used = [], 0
    for gres in listed:
        start = f"NodeName={node} Name={gres.name}" + (f" Type={gres.type}" if gres.type else "")
        if gres.name == "gpu":
            lines.append(f"{start} File={devices}[{used}-{used + int(gres.amount) - 1}]")
            used += int(gres.amount)
        elif gres.name in _SHARES:
            lines.append(f"{start} Count={gres.amount}")
    return lines
