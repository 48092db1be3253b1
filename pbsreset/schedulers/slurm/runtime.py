"""What scontrol can change in a running slurmctld: reads it, and sets it back."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from typing import Protocol

from pbsreset.plugin import Configuration, SchedulerError
from pbsreset.schedulers.slurm.onhost.conf import Conf, expand
from pbsreset.toolkit.configuration import kind_of, name_of, of_kind

CONTROLLER, FILES, IN_FORCE = "controller", "slurm.conf", "in force"
"""A section, its key for whether slurmctld has read the files as they are, and the value if so."""
CHANGED = "changed since it was read"
UP = "UP"
POWER = "Power"
"""A key that a node has only while it is powered down on request. scontrol cannot set it back."""
# The settings that baselines cover: the controller's, each with the scontrol command that sets it,
# then a node's. For a partition, they cover all that scontrol shows, except what Slurm derives.
_SETTERS = {
    "SlurmctldDebug": "setdebug",
    "SlurmSchedLogLevel": "schedloglevel",
    "FairShareDampeningFactor": "fsdampeningfactor",
    "DebugFlags": "setdebugflags",
}
_NODE_KEYS = ("Weight", "AvailableFeatures", "ActiveFeatures", "Gres", "Reason", "Comment", "Extra")
_DERIVED = ("PartitionName", "TotalCPUs", "TotalNodes", "TRES")
_UNSET = ("(null)", "N/A")
# The reasons for which Slurm itself takes a node out of use: one whose slurmd was gone, and one on
# which a job ended badly or that once had less than slurm.conf says.
_LOST = ("Not responding", "Node unexpectedly rebooted")
_FAULT_REASONS = re.compile(
    r"Kill task failed( \(JobId=.*\))?|(Epi|Pro)log error|Duplicate jobid"
    r"|batch job complete failure|Prolog/Epilog failure|SlurmdSpoolDir is full"
    r"|Low (socket\*core|CPUs|RealMemory|TmpDisk).*|gres/\S+ count (too low|reported lower).*"
)
# A partition has one default and one limit for memory. Each is shown as per CPU or as per node.
_MEMORY = re.compile(r"(Def|Max)MemPer(CPU|Node)")
# Only some releases show these, or only with certain plugins. Each has its value when not set.
_NOT_ALWAYS_SHOWN = {
    **dict.fromkeys(["Exclusive", "ExclusiveUser", "ExclusiveTopo", "PowerDownOnIdle"], "NO"),
    **dict.fromkeys(["ResumeTimeout", "SuspendTimeout", "SuspendTime"], "GLOBAL"),
    "MaxCPUsPerSocket": "UNLIMITED",
    "FairShareDampeningFactor": "1",
}
# Neither the order nor the letter case of their words matters.
_WORD_LISTS = (
    *("AllowAccounts", "AllowQos", "DenyAccounts", "DenyQos", "DebugFlags", "JobDefaults"),
    *("PreemptMode", "QoS", "SelectTypeParameters"),
)
_FREE_TEXT = re.compile(r"^   (Reason|Comment|Extra)=(.*?)(?=\n   \w+=|\Z)", re.M | re.S)

Values = dict[str, str]


class Controller(Protocol):
    """The part of SlurmCluster that this module asks."""

    conf: Conf
    powered_down: set[str]

    def scontrol(self, *words: str) -> str: ...

    def nodes(self) -> dict[str, Values]: ...


def parse_nodes(text: str) -> dict[str, Values]:
    found = {}
    for record in re.split(r"\n\n(?=NodeName=)", text.strip("\n")):
        values = dict(re.findall(r"(\w+)=(\S*)", _FREE_TEXT.sub("", record)))
        values |= {key: text.rstrip("\n") for key, text in _FREE_TEXT.findall(record)}
        if "Reason" in values:
            # Strip the reason's author and time, and the indentation of its continuation lines.
            reason = re.sub(r" \[[^\[\]]*@[^\[\]]*\]$", "", values["Reason"], count=1, flags=re.M)
            values["Reason"] = re.sub(r"\n +", "\n", reason)
        if "NodeName" in values:
            found[values["NodeName"]] = values
    return found


def partitions(cluster: Controller) -> dict[str, Values]:
    lines = cluster.scontrol("--oneliner", "show", "partition").split("\n")
    listed = [dict(re.findall(r"(?:^| )(\w+)=(\S*)", line)) for line in lines]
    return {one["PartitionName"]: one for one in listed if "PartitionName" in one}


def controller(cluster: Controller) -> Values:
    return dict(re.findall(r"^(\w+) += (.*)", cluster.scontrol("show", "config"), re.M))


def flags(node: Mapping[str, str]) -> set[str]:
    return set(re.findall(r"\w+", node["State"]))


def use_of(node: Mapping[str, str]) -> str:
    """UP, or the state that takes the node out of use."""
    return "+".join(flag for flag in ("DOWN", "DRAIN", "FAIL") if flag in flags(node)) or UP


def is_busy(node: Mapping[str, str]) -> bool:
    return bool(re.search("ALLOCATED|MIXED|COMPLETING", node["State"]))


def is_lost(node: Mapping[str, str]) -> bool:
    return "DOWN" in node["State"] and node.get("Reason") in _LOST


def is_out_for_a_fault(node: Mapping[str, str]) -> bool:
    return use_of(node) != UP and bool(_FAULT_REASONS.fullmatch(node.get("Reason", "")))


def has_not_reported(node: Mapping[str, str]) -> bool:
    """Whether it is meant to be in use, and slurmctld is waiting to hear from it."""
    state = node["State"]
    is_silent = re.search(r"UNKNOWN|NOT_RESPONDING|\*", state) and "POWER" not in state
    return bool(is_silent) and use_of(node) == UP


def read(cluster: Controller, settings: Values | None = None) -> Configuration:
    settings = settings or controller(cluster)
    files = IN_FORCE if settings.get("HASH_VAL") == "Match" else CHANGED
    found = {CONTROLLER: {FILES: files, **_set(settings, list(_SETTERS))}}
    listed, in_file = partitions(cluster), {node.name: node for node in cluster.conf.nodes()}
    for name, node in cluster.nodes().items():
        values = found[f"node {name}"] = {"State": use_of(node), **_set(node, _NODE_KEYS)}
        if is_out_for_a_fault(node):
            # Save the node as up: a drain after a fault is to be repaired, and is no setting.
            values["State"] = UP
            del values["Reason"]
        if line := in_file.get(name):
            # Leave out the addresses that slurm.conf gives, which would tie a baseline to its host.
            given = {"NodeAddr": line.address, "NodeHostName": line.host}
            values |= _set(node, [key for key in given if node.get(key) != given[key]])
            # Remember the request, since a restart of slurmctld loses the signs of it.
            if was_power_down_requested(node, settings, listed.values()):
                cluster.powered_down.add(name)
            if name in cluster.powered_down and is_powered_down(node):
                values[POWER] = "down on request"
    for name, one in listed.items():
        found[f"partition {name}"] = _set(one, [key for key in one if key not in _DERIVED])
    return found


def _set(values: Values, keys: list[str] | tuple[str, ...]) -> Values:
    return {key: values[key] for key in keys if values.get(key, "") not in ("", *_UNSET)}


def put_back(cluster: Controller, wanted: Configuration, present: Configuration) -> list[str]:
    """Do what scontrol can, and return its complaints. Not every value can be set or unset."""
    complaints = []

    def send(*words: str) -> None:
        try:
            cluster.scontrol(*words)
        except SchedulerError as error:
            complaints.append(str(error))

    for section in of_kind(present, "partition", "node"):
        if section not in wanted:
            send("delete", _naming(section))
    if missing := [one for one in of_kind(wanted, "partition") if one not in present]:
        for section in missing:
            send("create", _naming(section))
        present = read(cluster)
    for section in of_kind(wanted, CONTROLLER, "node", "partition"):
        for words in _orders(section, wanted[section], present.get(section, wanted[section])):
            send(*words)
    return complaints


def losses(earlier: Configuration, present: Configuration) -> list[str]:
    """A line for each value that is not as it was."""
    found = [f"{section} has gone" for section in earlier if section not in present]
    for section in earlier.keys() & present.keys():
        now = present[section]
        found += [
            f"{section} has {key}={now.get(key, '')}, and had {key}={value}"
            for key, value in _changes(earlier[section], now).items()
        ]
    return sorted(found)


def _changes(wanted: Values, present: Values) -> Values:
    """The wanted values that differ. An empty one unsets."""
    values = {
        key: wanted.get(key, "") for key in {**wanted, **present} if key not in (FILES, POWER)
    }
    return {
        key: value
        for key, value in values.items()
        if not means_the_same(key, value or None, present.get(key))
    }


def means_the_same(key: str, wanted: str | None, present: str | None) -> bool:
    """An imported value is spelled as in slurm.conf, or as another release of Slurm shows it."""
    if wanted == present or (key == "NodeSets" and wanted is None):
        return True
    if wanted is None or present is None:
        return key in _NOT_ALWAYS_SHOWN and (wanted or present) == _NOT_ALWAYS_SHOWN[key]
    if key == "Nodes":
        return set(expand(wanted)) == set(expand(present))
    if key == "Gres":
        # slurmd adds the types that gres.conf gives, and shares take those of their GPUs.
        untyped = set(re.findall(r"(?:^|,)([^:,]+)(?::\d+)?(?=,|$)", wanted))
        return _gres(wanted, untyped) == _gres(present, untyped)
    is_word_list = key in _WORD_LISTS
    return is_word_list and set(wanted.lower().split(",")) == set(present.lower().split(","))


def _gres(listed: str, untyped: set[str]) -> Counter[str]:
    """The count of each, without the sockets that slurmd adds. The `untyped` are added up."""
    counts: Counter[str] = Counter()
    for one in re.sub(r"\(S:[^)]*\)", "", listed).split(","):
        counted = re.fullmatch(r"(.*):([0-9]{1,18})([KMGTP]?)", one)
        kind, number, unit = counted.groups() if counted else (one, "1", "")
        name = kind.partition(":")[0]
        counts[name if name in untyped else kind] += int(number) * 1024 ** " KMGTP".index(unit)
    return counts


def _naming(section: str) -> str:
    return f"{kind_of(section)}name={name_of(section)}"


def _orders(section: str, wanted: Values, present: Values) -> Iterator[list[str]]:
    changes = _changes(wanted, present)
    if section == CONTROLLER:
        for key in changes.keys() & _SETTERS.keys() - {"DebugFlags"}:
            yield [_SETTERS[key], changes[key]]
        if "DebugFlags" in changes:
            want, have = (
                set(one.get("DebugFlags", "").split(",")) - {""} for one in (wanted, present)
            )
            switches = [f"+{flag}" for flag in want - have] + [f"-{flag}" for flag in have - want]
            yield ["--", _SETTERS["DebugFlags"], *switches]
        return
    update = ["update", _naming(section)]
    if kind_of(section) == "node" and changes.keys() & {"State", "Reason"}:
        changes = {key: value for key, value in changes.items() if key not in ("State", "Reason")}
        if present["State"] != UP:
            # After RESUME, slurmctld marks the node as not responding until its next ping. After
            # UNDRAIN it does not.
            yield [*update, "State=UNDRAIN" if present["State"] == "DRAIN" else "State=RESUME"]
        for state in set(wanted["State"].split("+")) - {UP}:
            yield [*update, f"State={state}", f"Reason={wanted.get('Reason', 'as saved')}"]
    for key in list(filter(_MEMORY.fullmatch, changes)):
        # Unsetting one form would also clear the other. What is shown as UNLIMITED is set as 0.
        if value := changes.pop(key):
            changes[key] = value.replace("UNLIMITED", "0")
    # NodeSets cannot be set: it shows which sets Nodes was given. And slurmctld works out a
    # partition's billing only when it is given its nodes.
    if changes.keys() & {"Nodes", "NodeSets", "TRESBillingWeights"}:
        changes.pop("NodeSets", None)
        members = [wanted[key] for key in ("NodeSets", "Nodes") if key in wanted]
        changes["Nodes"] = "ALL" if "ALL" in members else ",".join(members)
    if changes:
        yield [*update, *(f"{key}={value}" for key, value in changes.items())]


def is_powered_down(node: Mapping[str, str]) -> bool:
    return bool(re.search(r"POWER(ED|ING)?_DOWN", node["State"]))


def was_power_down_requested(
    node: Mapping[str, str], settings: Mapping[str, str], partitions: Iterable[Mapping[str, str]]
) -> bool:
    """Whether the node was powered down on request, and not by Slurm's own power saving.

    Slurm does not record which. So this is true only if the node cannot have idled for SuspendTime.
    """
    if not is_powered_down(node):
        return False
    limits = [re.match(r"\d+", one.get("SuspendTime", "")) for one in [settings, *partitions]]
    limit = min((int(found[0]) for found in limits if found), default=math.inf)
    if "POWER_DOWN" in node["State"] or limit == math.inf:
        return True
    # No SlurmdStartTime means that slurmctld was restarted, which also resets the other times.
    slurmd = _age(node.get("SlurmdStartTime", ""))
    if slurmd == math.inf:
        return False
    # A fully powered-down node has no LastBusyTime. The daemons' age then bounds its idle time.
    since_start = max(slurmd, _age(settings.get("BOOT_TIME", "")))
    return min(_age(node.get("LastBusyTime", "")), since_start) < limit


def _age(shown: str) -> float:
    """In seconds. Infinite for a time that is not known."""
    with suppress(ValueError):
        return (datetime.now() - datetime.fromisoformat(shown)).total_seconds()
    return math.inf
