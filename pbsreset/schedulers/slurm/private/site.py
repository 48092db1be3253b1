"""Makes a site's Slurm configuration into that of a small private copy."""

from __future__ import annotations

import grp
import re
import socket
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pbsreset.plugin import Configuration, PrivatePlace, Refused, SchedulerContext, hint
from pbsreset.plugin.sites import Typed
from pbsreset.schedulers.slurm.accounts import sections
from pbsreset.schedulers.slurm.cluster import SlurmCluster
from pbsreset.schedulers.slurm.definitions import Definitions, Values, bare
from pbsreset.schedulers.slurm.onhost.conf import pairs_in
from pbsreset.schedulers.slurm.private import site_keys as keys
from pbsreset.schedulers.slurm.private import site_nodes
from pbsreset.schedulers.slurm.private.settings import folder_of, make_devices
from pbsreset.schedulers.slurm.private.site_files import MAIN, SiteFiles, checked, fold_in
from pbsreset.schedulers.slurm.private.site_nodes import GresConf, number_in
from pbsreset.toolkit.configuration import kind_of

_SCRIPTS = {"jobsubmitplugins": "job_submit.lua", "clifilterplugins": "cli_filter.lua"}
# For a setting that is a list of words: those that work anywhere, and reach nothing outside.
_KEPT_WORDS = {
    "accountingstoragetres": r"(gres|license)/.*",
    "clifilterplugins": r"(cli_filter/)?(lua|user_defaults)",
    "jobsubmitplugins": r"(job_submit/)?(lua|all_partitions|defaults|partition|require_timelimit)",
    "launchparameters": r"test_exec|use_interactive_step|srun_.*",
    "schedulerparameters": r"(?!batch_sched_d|sched_min_interval|bf_interval=|defer|max_job_bf).*",
    "selecttypeparameters": r"(?!other_cons|nhc_).*",
}
_ALWAYS_COUNTED = ("cpu", "mem", "energy", "node", "billing", "fs/disk", "vmem", "pages")
_NEED_ACCOUNTING = ("accountingstoragetres", "accountingstoreflags", "trackwckey")
# The account and the QOS that a private Slurm gives its owner.
_OWN = {"allowaccounts": "tests", "allowqos": "normal"}
_NOT_IN_USE = re.compile(r"(.*/)?(none|default|flat|true|no|0)|(prep/)?script|/tmp|", re.I)
_NAME = re.compile(r"\w[\w.-]{0,62}", re.ASCII)
_MOST_NAMED = 12


class _Own(NamedTuple):
    """What the private Slurm, as it has started, offers the copy."""

    version: str
    lines: Sequence[str]
    """Those of its slurm.conf."""
    has_accounting: bool
    owner: str
    folder: Path


class SmallCopy:
    """The nodes are chosen first, since the private Slurm starts with them."""

    def __init__(
        self,
        context: SchedulerContext,
        file: Path,
        exported: Typed | None,
        shape: Mapping[str, Any],
    ) -> None:
        self._context, self._files = context, SiteFiles(file, exported, context.hosts.here)
        self._sections = {
            name: values for name, values in (exported or {}).items() if kind_of(name) != "file"
        }
        self._has_accounts = any(kind_of(name) in sections.KINDS for name in self._sections)
        self._left_out: dict[str, None] = {}
        self._changes: list[str] = []
        self._site = site = Definitions(checked(self._files.lines(MAIN)))
        fold_in(self._sections, site)
        self._check_keys()
        self._partitions = _partitions(site, shape.get("partitions"))
        nodes = _nodes(site, self._partitions)
        self._members = {
            name: [node for node in site.members(values.get("nodes", "")) if node in nodes]
            for name, values in sorted(
                self._partitions.items(), key=lambda one: not _is_default(one[1])
            )
        }
        if shape.get("nodes"):
            self._models = site_nodes.models(shape["nodes"], nodes, self._members)
        else:
            least = {name: number_in(one, "minnodes") for name, one in self._partitions.items()}
            self._models = {name: name for name in site_nodes.chosen(nodes, self._members, least)}
            if len(self._models) < len(nodes):
                kept = f"{len(self._models)} of {len(nodes):,} nodes, some of each kind"
                self._changes.append(f"has {kept}: {_listed(self._models)}")
        self.nodes = list(self._models)
        if bad := next((name for name in self.nodes if not _NAME.fullmatch(name)), None):
            raise Refused(f"{bad!r:.80} is no name for a node")
        self._nodes = {
            name: site_nodes.resized(nodes[model], shape.get("cpus"))
            for name, model in self._models.items()
        }
        gres_conf = GresConf(self._files.lines("gres.conf"))
        self._gres = {
            name: gres_conf.of(model, nodes[model], shape.get("gpus", 0))
            for name, model in self._models.items()
        }
        self.gpus = max(map(site_nodes.gpus_in, self._gres.values()))
        """The most that a node has."""
        is_this_host = self.nodes == [socket.gethostname().partition(".")[0]]
        self.shape: Mapping[str, Any] = {
            **{key: shape[key] for key in shape if key not in ("nodes", "gpus", "partitions")},
            "nodes": [] if is_this_host else self.nodes,
        }

    def notes(self) -> list[str]:
        """What differs from the site, besides hosts, ports and paths."""
        return self._changes + [f"lacks {', '.join(self._left_out)}"] * bool(self._left_out)

    def baseline(self, place: PrivatePlace) -> Configuration:
        cluster, folder = SlurmCluster(self._context), folder_of(place)
        own_lines = (folder / MAIN).read_text().splitlines(keepends=True)
        own = _Own(cluster.site.version, own_lines, cluster.has_database, place.owner, folder)
        devices = make_devices(place, "gpu", self.gpus).partition("[")[0]
        file = f"file {self._context.hosts.here}"
        settings = self._settings(own)
        lines = [line for line in own.lines if not _is_replaced(line, settings)]
        lines += ["\n# From the site\n"]
        lines += [
            f"{_pairs({key: settings[key]}, keys.SETTINGS)}\n" for key in settings if settings[key]
        ]
        lines += [f"{self._node_line(name)}\n" for name in self.nodes]
        lines += [f"{self._partition_line(name, settings, own)}\n" for name in self._partitions]
        found = {
            f"{file} {MAIN}": {"content": "".join(lines)},
            f"{file} cgroup.conf": {"content": (folder / "cgroup.conf").read_text()},
        }
        if gres := [
            line
            for node in self.nodes
            for line in site_nodes.gres_lines(node, self._gres[node], devices)
        ]:
            found[f"{file} gres.conf"] = {"content": "\n".join(gres) + "\n"}
        for key, name in _SCRIPTS.items():
            if "lua" in settings.get(key, "").lower():
                found[f"{file} {name}"] = self._files.record(name, own.owner)
        if any(re.match("(?i)required|optional", bare(one)) for one in self._files.plugstack()):
            self._left_out["the plugins of plugstack.conf"] = None
        return found | self._node_sections() | (self._accounts(own) if own.has_accounting else {})

    def _check_keys(self) -> None:
        """Reject an unknown key that looks like a typo. Any other is taken for a vendor's own."""
        site = self._site
        given = [(site.settings, keys.SETTINGS)]
        given += [(one, keys.OF_A_PARTITION) for one in site.partitions.values()]
        given += [
            (one, keys.OF_A_NODE) for one in {id(one): one for one in site.nodes.values()}.values()
        ]
        for values, known in given:
            for key in values.keys() - known.keys():
                if meant := hint(key, known.values()):
                    raise Refused(f"Slurm has no setting {key:.60}{meant}")
                self._left_out[f"the unknown {key:.60}"] = None

    def _settings(self, own: _Own) -> Values:
        """An empty value takes the private Slurm's own line away."""
        given, usual = self._site.settings, Definitions(own.lines).settings
        for key, value in given.items():
            is_noticed = key in keys.PROGRAMS or key in keys.FACILITIES
            if is_noticed and value != usual.get(key) and not _NOT_IN_USE.fullmatch(value):
                self._left_out[keys.SETTINGS[key]] = None
        found = {"enforcepartlimits": ""} | self._known_to(own.version, given, keys.KEPT)
        for key in _KEPT_WORDS.keys() & found.keys():
            found[key] = ",".join(filter(self._word_filter(key), found[key].split(",")))
        pauses = usual["schedulerparameters"]
        found["schedulerparameters"] = f"{found.get('schedulerparameters', '')},{pauses}".strip(",")
        if "selecttype" in found:
            found.setdefault("selecttypeparameters", "")
            if found["selecttype"] != "select/linear":
                del found["selecttype"]
        if found.get("schedulertype") not in (None, "sched/builtin", "sched/backfill"):
            self._leave_out(found, "schedulertype")
        if (
            found.get("mpidefault", "none") not in ("none", "pmi2")
            and found["mpidefault"] not in self._mpi_types()
        ):
            self._leave_out(found, "mpidefault")
        if found.get("jobcomptype") == "jobcomp/filetxt":
            found["jobcomploc"] = f"{own.folder}/log/jobcomp.log"
        else:
            self._leave_out(found, "jobcomptype")
        if not self._files.is_export:
            # Each release knows other flags, and does not start with one that it does not know.
            found.pop("debugflags", None)
        if own.owner == "root":
            self._leave_out(found, "disablerootjobs")
        types = {one.name: None for listed in self._gres.values() for one in listed}
        types |= dict.fromkeys(filter(None, found.get("grestypes", "").split(",")))
        found["grestypes"] = ",".join(types)
        self._adapt_to_database(found, own)
        self._adapt_preemption(found)
        return found

    def _mpi_types(self) -> list[str]:
        said = self._context.query("srun", "--mpi=list", check=False)
        return re.findall(r"\w+", said.out + said.err)

    def _adapt_to_database(self, found: Values, own: _Own) -> None:
        if not (own.has_accounting and self._has_accounts):
            self._leave_out(found, "accountingstorageenforce")
            if found.get("preempttype") == "preempt/qos":
                self._leave_out(found, "preempttype")
        for key in _NEED_ACCOUNTING if not own.has_accounting else ():
            found.pop(key, None)
        if own.has_accounting and self.gpus:
            counted = ["gres/gpu", *filter(None, found.get("accountingstoragetres", "").split(","))]
            found["accountingstoragetres"] = ",".join(dict.fromkeys(map(str.lower, counted)))
        if "priorityweighttres" in found:
            found["priorityweighttres"] = _counted(found["priorityweighttres"], found)

    def _adapt_preemption(self, found: Values) -> None:
        """`pbsreset end` needs the plugin. If the site has none, each partition is exempt."""
        if found.get("preempttype") not in ("preempt/partition_prio", "preempt/qos"):
            shares_time = "gang" in found.get("preemptmode", "").lower()
            found["preempttype"] = "preempt/partition_prio"
            found["preemptmode"] = "CANCEL,GANG" if shares_time else "CANCEL"
            for values in self._partitions.values():
                values["preemptmode"] = "OFF"

    def _word_filter(self, key: str) -> Callable[[str], bool]:
        def is_kept(word: str) -> bool:
            lacks_script = (
                word.lower().endswith("lua")
                and key in _SCRIPTS
                and not self._files.has(_SCRIPTS[key])
            )
            kept = bool(re.fullmatch(_KEPT_WORDS[key], word, re.I)) and not lacks_script
            if lacks_script:
                self._left_out[f"{_SCRIPTS[key]} (not found)"] = None
            elif not kept and key in _SCRIPTS:
                self._left_out[f"{keys.KEPT[key]}={word:.60}"] = None
            return kept and bool(word)

        return is_kept

    def _known_to(self, version: str, values: Values, kept: Mapping[str, str]) -> Values:
        found = {key: value for key, value in values.items() if key in kept}
        for key in [key for key in found if keys.FIRST_RELEASE.get(key, "") > version]:
            self._leave_out(found, key)
        return found

    def _leave_out(self, values: Values, key: str) -> None:
        if not _NOT_IN_USE.fullmatch(values.pop(key, "")):
            self._left_out[(keys.SETTINGS | keys.OF_A_PARTITION)[key]] = None

    def _node_line(self, name: str) -> str:
        values = self._nodes[name] | {"gres": ",".join(map(str, self._gres[name]))}
        if site_nodes.is_in_use(values) or not any(map(site_nodes.is_in_use, self._nodes.values())):
            values |= {"state": "", "reason": ""}
        return f"NodeName={name} {_pairs(values, keys.KEPT_OF_A_NODE)}".rstrip()

    def _partition_line(self, name: str, settings: Values, own: _Own) -> str:
        given = self._partitions[name]
        values = self._known_to(own.version, given, keys.KEPT_OF_A_PARTITION)
        members = set(self._members[name])
        nodes = [node for node, model in self._models.items() if model in members]
        if given.get("nodes", "").upper() != "ALL":
            values["nodes"] = ",".join(nodes)
        if members and not nodes:
            self._changes.append(f"has no node in partition {name}")
        if number_in(values, "minnodes") > len(nodes) > 0:
            values["minnodes"] = str(len(nodes))
            self._changes.append(f"has MinNodes={len(nodes)} in partition {name}")
        # Only the cluster as a whole can have this mode.
        modes = values.get("preemptmode", "").split(",")
        values["preemptmode"] = ",".join(one for one in modes if one.lower() != "gang")
        if values.get("alternate") not in self._partitions:
            values.pop("alternate", None)
        if given.get("allocnodes", "ALL").upper() != "ALL":
            self._left_out["AllocNodes"] = None
        if not any(map(_is_group, values.get("allowgroups", "ALL").split(","))):
            self._leave_out(values, "allowgroups")
        if own.owner == "root":
            self._leave_out(values, "disablerootjobs")
        if "tresbillingweights" in values:
            values["tresbillingweights"] = _counted(values["tresbillingweights"], settings)
        if not (own.has_accounting and self._has_accounts):
            self._leave_out(values, "qos")
        for key in [key for key in _OWN if values.get(key, "ALL").upper() != "ALL"]:
            if not own.has_accounting:
                self._leave_out(values, key)
            elif not self._has_accounts:
                # Also allow the private cluster's default account and QOS, so that a job that names
                # neither is admitted, as it would be at the site.
                values[key] += f",{_OWN[key]}"
        return f"PartitionName={name} {_pairs(values, keys.KEPT_OF_A_PARTITION)}".rstrip()

    def _node_sections(self) -> Configuration:
        """What only scontrol can give a node."""
        found = {}
        for name, model in self._models.items():
            typed = self._sections.get(f"node {model}") or {}
            only_live = ("comment", "extra", "activefeatures")
            found[f"node {name}"] = {k: v for k, v in typed.items() if k.lower() in only_live and v}
        return {name: values for name, values in found.items() if values}

    def _accounts(self, own: _Own) -> Configuration:
        """The exported accounts. If there are none, those that the partitions name, unlimited."""
        if self._has_accounts:
            return {
                name: dict(values)
                for name, values in self._sections.items()
                if kind_of(name) in sections.KINDS and values is not None
            }

        def named(*listing: str) -> list[str]:
            lists = (one.get(key, "") for one in self._partitions.values() for key in listing)
            return sorted(set(",".join(lists).lower().split(",")) - {"", "all"})

        levels, accounts = (
            named("qos", "allowqos", "denyqos"),
            named("allowaccounts", "denyaccounts"),
        )
        if not (levels or accounts):
            return {}
        self._changes.append("has the QOS and accounts that the partitions name, with no limits")
        found: Configuration = {f"qos {name}": {} for name in [_OWN["allowqos"], *levels]}
        found[f"user {own.owner}"] = {"DefaultAccount": _OWN["allowaccounts"]}
        for name in {_OWN["allowaccounts"], *accounts} - {"root"}:
            found |= {f"account {name}": {}, f"association {name}": {"Parent": "root"}}
            found[f"association {name} {own.owner}"] = {}
        return found


def _partitions(site: Definitions, asked: Sequence[str] | None) -> dict[str, Values]:
    """The site's, or those that were asked for, of which the first is the default."""
    if not asked:
        return site.partitions or {"debug": {"nodes": "ALL", "default": "YES"}}
    return {
        name: site.partitions.get(name, {"nodes": "ALL"})
        | {"default": "YES" if name == asked[0] else "NO"}
        for name in asked
    }


def _nodes(site: Definitions, partitions: Mapping[str, Values]) -> dict[str, Values]:
    """Those that can run jobs. Nodes that register by themselves are made up."""
    usual = {"cpus": "8", "realmemory": str(1 << 20)}
    if "maxnodecount" in site.settings or not site.nodes:
        for name, values in site.node_sets.items():
            if "feature" in values and not site.members(name):
                made = usual | {"features": values["feature"]}
                site.nodes |= {f"{name}{number}": made for number in (1, 2)}
    for name, values in partitions.items():
        unknown = [one for one in site.members(values.get("nodes", "")) if one not in site.nodes]
        if unknown and site.nodes and "maxnodecount" not in site.settings:
            raise Refused(f"partition {name} has the node {unknown[0]:.80}, which no line defines")
        site.nodes |= dict.fromkeys(unknown, usual)
    if site.settings.get("fastschedule") == "0":
        # Old releases could go by each node's hardware.
        site.nodes = {
            name: {"realmemory": usual["realmemory"]} | one for name, one in site.nodes.items()
        }
    site.nodes = site.nodes or {socket.gethostname().partition(".")[0]: usual}
    present = {
        name: one for name, one in site.nodes.items() if one.get("state", "").upper() != "FUTURE"
    }
    return present or site.nodes


def _is_default(partition: Values) -> bool:
    return partition.get("default", "").upper() in ("YES", "TRUE", "UP", "1")


def _is_group(name: str) -> bool:
    try:
        return name.upper() == "ALL" or bool(grp.getgrnam(name))
    except (KeyError, ValueError):
        return False


def _is_replaced(line: str, settings: Values) -> bool:
    """Whether one of the private Slurm's own lines gives way. Its comments would mislead."""
    pairs = pairs_in(bare(line))
    return not pairs or pairs[0][0] in ("nodename", "partitionname", *settings)


def _counted(weights: str, settings: Values) -> str:
    """Without the weights of resources that are not counted, with which slurmctld would end."""
    counted = [*_ALWAYS_COUNTED, *settings.get("accountingstoragetres", "").lower().split(",")]
    return ",".join(one for one in weights.split(",") if one.partition("=")[0].lower() in counted)


def _pairs(values: Values, spelled: Mapping[str, str]) -> str:
    """As for a line of slurm.conf. No value can end its line, or pass for a further setting."""
    words = []
    for key in [key for key in spelled if values.get(key)]:
        value = re.sub(r'["\\\s]', " ", values[key]).replace("#", r"\#")
        words.append(f'{spelled[key]}="{value}"' if " " in value else f"{spelled[key]}={value}")
    return " ".join(words)


def _listed(names: Iterable[str]) -> str:
    listed = list(names)
    return ",".join(listed[:_MOST_NAMED]) + (",..." if listed[_MOST_NAMED:] else "")
