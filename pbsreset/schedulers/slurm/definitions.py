"""The nodes and partitions that the text of a slurm.conf defines, and how scontrol shows them."""

from __future__ import annotations

import fnmatch
import math
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping

from pbsreset.plugin import Configuration
from pbsreset.schedulers.slurm import runtime
from pbsreset.schedulers.slurm.locations import LOGICAL_LINE
from pbsreset.schedulers.slurm.onhost.conf import INCLUDE, expand, lines_in, pairs_in
from pbsreset.toolkit.configuration import kind_of

Values = dict[str, str]
Finder = Callable[[str, str], Mapping[str, str]]
"""Given the name in an Include line and the path of its file, gives each meant path's text."""

# What scontrol shows for a partition whose line says nothing. Newer releases show more.
_PARTITION = {
    **dict.fromkeys(["AllowGroups", "AllowAccounts", "AllowQos", "AllocNodes"], "ALL"),
    **dict.fromkeys(["Default", "DisableRootJobs", "ExclusiveUser", "Hidden", "LLN"], "NO"),
    **dict.fromkeys(["RootOnly", "ReqResv", "OverSubscribe"], "NO"),
    **dict.fromkeys(["DefaultTime", "OverTimeLimit", "SelectTypeParameters"], "NONE"),
    **dict.fromkeys(["MaxNodes", "MaxTime", "MaxCPUsPerNode"], "UNLIMITED"),
    **dict.fromkeys(["DefMemPerNode", "MaxMemPerNode"], "UNLIMITED"),
    **dict.fromkeys(["GraceTime", "MinNodes"], "0"),
    **dict.fromkeys(["PriorityJobFactor", "PriorityTier"], "1"),
    "PreemptMode": "OFF",
    "State": "UP",
}
_PARTITION_KEYS = (
    *_PARTITION,
    *("Alternate", "CpuBind", "DefMemPerCPU", "DenyAccounts", "DenyQos", "ExclusiveTopo"),
    *("MaxCPUsPerSocket", "MaxMemPerCPU", "Nodes", "QoS", "TRESBillingWeights"),
)
_CLUSTER_WIDE = ("preemptmode", "disablerootjobs")
_OLDER_NAMES = {
    "oversubscribe": "shared",
    "prioritytier": "priority",
    "priorityjobfactor": "priority",
}
_NOT_INHERITED = ("disablerootjobs", "exclusiveuser", "exclusivetopo", "powerdownonidle")
# scontrol shows one of each pair. If a line sets both, Slurm takes the first.
_RIVALS = (
    *(("AllowAccounts", "DenyAccounts"), ("AllowQos", "DenyQos")),
    *(("DefMemPerNode", "DefMemPerCPU"), ("MaxMemPerNode", "MaxMemPerCPU")),
)
_LOG_LEVELS = "quiet fatal error info verbose debug debug2 debug3 debug4 debug5"
_BOOLEANS = {"1": "YES", "TRUE": "YES", "UP": "YES", "0": "NO", "FALSE": "NO", "DOWN": "NO"}
_TIME = re.compile(r"(?:(\d{1,9})-)?(\d{1,9})(?::(\d{1,9}))?(?::(\d{1,9}))?")


def inlined(path: str, text: str, find: Finder) -> list[str]:
    """The logical lines of a file, with those of each included file in place of its Include."""
    seen, cluster = {path}, ""

    def lines(path: str, text: str) -> Iterator[str]:
        nonlocal cluster
        for line in LOGICAL_LINE.findall(text.lstrip("\ufeff")):
            if not (named := INCLUDE.match(bare(line))):
                cluster = dict(pairs_in(bare(line))).get("clustername", cluster)
                yield line.removesuffix("\n") + "\n"
                continue
            for other, content in find(named[1].replace("%c", cluster.lower()), path).items():
                if other not in seen:
                    seen.add(other)
                    yield from lines(other, content)

    return list(lines(path, text))


def bare(line: str) -> str:
    """A logical line without its comments and line breaks."""
    return " ".join(lines_in(line)).strip()


def places_of(name: str, includer: str) -> list[str]:
    """Where an included file may be. The last are for a copy of the folder of slurm.conf."""
    beside = posixpath.join(posixpath.dirname(includer), name)
    endings = [name.split("/", depth)[-1] for depth in range(1, name.count("/") + 1)]
    return [posixpath.normpath(one) for one in [name, beside, *endings * name.startswith("/")]]


def among(texts: Mapping[str, str]) -> Finder:
    """Finds included files among a baseline's, which are named from the folder of slurm.conf."""

    def find(name: str, includer: str) -> dict[str, str]:
        for pattern in places_of(name, includer):
            if found := fnmatch.filter(sorted(texts), pattern.replace("[", "[[]")):
                return {path: texts[path] for path in found}
        return {}

    return find


class Definitions:
    """All keys are in lower case. Nodes and partitions have what their DEFAULT lines give them."""

    def __init__(self, lines: Iterable[str]) -> None:
        self.settings: Values = {}
        self.nodes: dict[str, Values] = {}
        self.partitions: dict[str, Values] = {}
        self.node_sets: dict[str, Values] = {}
        self.down_nodes: list[Values] = []
        usual: dict[str, Values] = {"nodename": {}, "partitionname": {}}
        for pairs in filter(None, (pairs_in(bare(line)) for line in lines)):
            (kind, name), values = pairs[0], dict(pairs[1:])
            if kind == "nodename" and "feature" in values:
                values["features"] = values.pop("feature")
            if kind in usual and name.upper() == "DEFAULT":
                usual[kind] |= {key: values[key] for key in values if key not in _NOT_INHERITED}
            elif kind == "nodename":
                self.nodes |= dict.fromkeys(expand(name), usual[kind] | values)
            elif kind == "partitionname":
                self.partitions[name] = usual[kind] | values
            elif kind == "nodeset":
                self.node_sets[name] = values
            elif kind == "downnodes":
                self.down_nodes.append(dict(pairs))
            elif kind != "frontendname":
                self.settings.update(pairs)

    def members(self, listed: str) -> list[str]:
        """The nodes that a partition's Nodes= stands for. It may name node sets."""
        names: list[str] = []
        for name in expand(listed):
            if name.upper() == "ALL":
                names += self.nodes
            elif name in self.node_sets:
                named, feature = (self.node_sets[name].get(key, "") for key in ("nodes", "feature"))
                names += self.nodes if named.upper() == "ALL" else expand(named)
                names += [
                    node
                    for node, values in self.nodes.items()
                    if feature and feature in values.get("features", "").split(",")
                ]
            else:
                names.append(name)
        return list(dict.fromkeys(names))


def implied(defined: Definitions, version: str, known: Configuration) -> Configuration:
    """The sections that `runtime.read` would give once slurmctld has started from these files.

    A value that means the same as that in `known` is spelled as it is there.
    """
    found = {runtime.CONTROLLER: _controller(defined.settings, version)}
    down = {name: one for one in defined.down_nodes for name in expand(one["downnodes"])}
    for name, values in defined.nodes.items():
        state = {"state": "DOWN"} | down[name] if name in down else {}
        # scontrol does not list these until they are in use.
        if values.get("state", "").upper() not in ("FUTURE", "CLOUD"):
            found[f"node {name}"] = _node(values | state)
    partitions = {name: _partition(one, defined) for name, one in defined.partitions.items()}
    # Of several that claim to be the default, the last one is.
    for values in [one for one in partitions.values() if one["Default"] == "YES"][:-1]:
        values["Default"] = "NO"
    found |= {f"partition {name}": values for name, values in partitions.items()}
    for section in found.keys() & known.keys():
        for key in found[section] | known[section]:
            if runtime.means_the_same(key, found[section].get(key), known[section].get(key)):
                found[section].pop(key, None)
                found[section] |= {key: known[section][key]} if key in known[section] else {}
    return found


def as_shown(section: str, typed: Values, from_file: Mapping[str, str]) -> Values:
    """A section as scontrol would show it. `typed` has what its file's line gives, and more."""
    is_put_to_use = typed.get("State") == runtime.UP != from_file.get("State", runtime.UP)
    if kind_of(section) == "node" and is_put_to_use:
        return {key: value for key, value in typed.items() if key != "Reason"}
    if kind_of(section) != "partition":
        return typed
    spelled = {key.lower(): key for key in _PARTITION_KEYS}
    values = {spelled.get(key.lower(), key): value for key, value in typed.items()}
    # MinNodes defaults to 1 in a partition that scontrol creates, but to 0 in one from slurm.conf.
    usual = dict(from_file or _PARTITION | {"MinNodes": "1"})
    values = values if from_file else usual | values
    for rivals in _RIVALS:
        if all(key in values for key in rivals):
            del values[next((key for key in rivals if values[key] == usual.get(key)), rivals[1])]
    return {key: _shown(key, value) for key, value in values.items()}


def _controller(settings: Values, version: str) -> Values:
    level = settings.get("slurmctlddebug", "info").lower()
    found = {
        runtime.FILES: runtime.IN_FORCE,
        "SlurmctldDebug": dict(zip("0123456789", _LOG_LEVELS.split())).get(level, level),
        "SlurmSchedLogLevel": settings.get("slurmschedloglevel", "0"),
    }
    priority = settings.get("prioritytype", "multifactor" if version >= "23.11" else "basic")
    if not priority.endswith("basic"):
        found["FairShareDampeningFactor"] = settings.get("fairsharedampeningfactor", "1")
    return found | ({"DebugFlags": settings["debugflags"]} if settings.get("debugflags") else {})


def _node(values: Values) -> Values:
    state = values.get("state", "").upper()
    use = next((one for one in ("DOWN", "DRAIN", "FAIL") if state.startswith(one)), runtime.UP)
    found = {"State": use, "Weight": values.get("weight", "1"), "Reason": values.get("reason", "")}
    found |= dict.fromkeys(["AvailableFeatures", "ActiveFeatures"], values.get("features", ""))
    found["Gres"] = values.get("gres", "")
    return {key: value for key, value in found.items() if value}


def _partition(values: Values, defined: Definitions) -> Values:
    given = {key: defined.settings[key] for key in _CLUSTER_WIDE if key in defined.settings}
    given |= {new: values[old] for new, old in _OLDER_NAMES.items() if old in values} | values
    found = {key: given.get(key.lower()) or _PARTITION.get(key, "") for key in _PARTITION_KEYS}
    for first, second in _RIVALS:
        is_first_set = found[first].upper() != _PARTITION[first]
        del found[first if found[second] and not is_first_set else second]
    found["Nodes"] = ",".join(defined.members(found["Nodes"]))
    per_gpu = [key for key in ("DefCpuPerGPU", "DefMemPerGPU") if key.lower() in values]
    found["JobDefaults"] = ",".join(f"{key}={values[key.lower()]}" for key in per_gpu)
    found = {key: _shown(key, value) for key, value in found.items() if value}
    # slurmctld drops a default that is over the limit.
    if _length(found["DefaultTime"]) > _length(found["MaxTime"]):
        found["DefaultTime"] = "NONE"
    return found


def _length(shown: str) -> list[float]:
    """For comparing two time limits."""
    if time := _TIME.fullmatch(shown):
        return [int(field or 0) for field in time.groups()]
    return [math.inf] if shown == "UNLIMITED" else []


def _shown(key: str, value: str) -> str:
    """One of a partition's values, as scontrol spells it."""
    usual, upper = _PARTITION.get(key), value.upper()
    if key in ("MaxTime", "DefaultTime") and (time := _TIME.fullmatch(value)):
        return _shown_time(*time.groups())
    if usual in ("UNLIMITED", "NONE") and upper in ("INFINITE", "-1"):
        return "UNLIMITED"
    if "MemPer" in key and value == "0":
        return "UNLIMITED"
    if key == "OverSubscribe":
        return {"YES": "YES:4", "FORCE": "FORCE:4", "YES:1": "NO"}.get(upper, upper)
    if usual == "NO":
        return _BOOLEANS.get(upper, upper)
    return upper if usual and (usual != "ALL" or upper == "ALL") else value


def _shown_time(days: str | None, *fields: str | None) -> str:
    """Slurm rounds a limit up to whole minutes. With no days, up to two fields begin with those."""
    numbers = [int(field) for field in fields if field]
    numbers = numbers if days or len(numbers) == 3 else [0, *numbers]
    seconds = sum(number * unit for number, unit in zip(numbers, (3600, 60, 1)))
    hours, minutes = divmod(-(-seconds // 60) + int(days or 0) * 24 * 60, 60)
    return (f"{hours // 24}-" if hours >= 24 else "") + f"{hours % 24:02}:{minutes:02}:00"
