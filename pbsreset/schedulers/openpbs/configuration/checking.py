"""Finds the mistakes in a configuration that a person has typed, without applying it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache

from pbsreset.plugin import Configuration, Mistake, hint
from pbsreset.schedulers.openpbs.cluster import PbsCluster
from pbsreset.schedulers.openpbs.configuration import mirrors, reading, sections, vocabulary
from pbsreset.schedulers.openpbs.onhost import config_files
from pbsreset.schedulers.pbs_family.spelling import Speller
from pbsreset.toolkit.configuration import host_of, hosts_of, kind_of, name_of, of_kind
from pbsreset.toolkit.machine import is_this_host
from pbsreset.toolkit.worker import Rejected

_NAMES = {
    "server": "",
    "resource": r"[A-Za-z][\w-]*",
    "queue": r"[A-Za-z][\w-]{0,14}",
    "node": r"[^\s,{}]+",
}
_UNDEFINED_ATTRIBUTE = 15002
# Unsetting one of these server attributes gives it its default.
_ALWAYS_SET = [
    *("log_events", "mail_from", "query_other_jobs", "resv_enable", "max_array_size"),
    "resources_default.ncpus",
]


class Checker:
    def __init__(self, cluster: PbsCluster, present: Configuration, mom_here: str) -> None:
        self._cluster, self._present, self._mom_here = cluster, present, mom_here
        # Work these out once, since a site can have thousands of vnodes.
        self._server_knows, self._is_here = cache(self._ask_server), cache(is_this_host)
        self._shown: dict[str, set[str]] = {}
        for section, values in present.items():
            names = (key.partition(".")[0] for key in values)
            self._shown.setdefault(kind_of(section), set()).update(names)
        self._resources: dict[str, str] = {}

    def check(self, typed: Configuration) -> Configuration:
        wanted = {name: dict(values) for name, values in typed.items()}
        self._resources = {
            name_of(one).lower(): name_of(one) for one in of_kind(wanted, "resource")
        }
        # Resources come first, since other values are spelled by their types.
        for section in of_kind(wanted, *sections.OBJECTS):
            self._check_name(section)
            wanted[section] = dict(self._spelled(section, wanted))
        for section in ("server", "sched default", *of_kind(self._present, "pbshook")):
            if section not in wanted and kind_of(section) != "pbshook":
                raise Mistake(f"[{section}] cannot be removed", section)
            wanted.setdefault(section, self._present[section])
        for section in of_kind(self._present, "file"):
            is_lost = section not in wanted and host_of(section) in hosts_of(wanted)
            if is_lost and section.endswith("pbs_environment"):
                raise Mistake(
                    "pbs_environment cannot be removed: no daemon starts without", section
                )
        _add_what_follows(wanted)
        for key in _ALWAYS_SET:
            if key in self._present["server"] and key not in wanted["server"]:
                raise Mistake(f"PBS always gives {key} a value; set it instead", "server", key)
        for section in wanted:
            _check_references(section, wanted)
        folders = reading.scheduler_folders(wanted).values()
        for section in of_kind(wanted, "file"):
            _check_file(section, wanted, [*folders])
        return mirrors.without_agreeing(wanted)

    def _check_name(self, section: str) -> None:
        kind, name = kind_of(section), name_of(section)
        if section in self._present:
            return
        if kind == "pbshook":
            meant = hint(name, map(name_of, of_kind(self._present, kind)))
            raise Mistake(f"this PBS has no built-in hook {name}{meant}", section)
        if kind == "server":
            raise Mistake("write [server], with no name", section)
        if not re.fullmatch(_NAMES.get(kind, r"[\w.-]+"), name, re.ASCII):
            longest = ", of up to 15 characters" if kind == "queue" else ""
            raise Mistake(f"a {kind} needs a name{longest}; {name!r:.60} is none", section)

    def _spelled(self, section: str, wanted: Configuration) -> Iterator[tuple[str, str]]:
        for typed, value in wanted[section].items():
            # Take what the server itself shows on trust, which also spares asking it.
            if self._present.get(section, {}).get(typed) == value:
                yield typed, value
                continue
            try:
                key, speller = self._attribute(section, typed, wanted)
            except ValueError as error:
                raise Mistake(str(error), section, typed) from None
            if not value or "\0" in value:
                raise Mistake(f"{key} needs a value; or write: unset {key}", section, typed)
            try:
                is_indirect = kind_of(section) == "node" and "." in key and value.startswith("@")
                value = value if is_indirect else speller(value)
            except ValueError as error:
                raise Mistake(f"{key} cannot be {value!r:.60}; {error}", section, typed) from None
            yield key, self._mom_here if key == "Mom" and self._is_here(value) else value

    def _attribute(self, section: str, typed: str, wanted: Configuration) -> tuple[str, Speller]:
        kind, (name, dot, resource) = kind_of(section), typed.partition(".")
        fixed = {"resource": vocabulary.OF_A_RESOURCE}
        fixed |= dict.fromkeys(sections.HOOKS, vocabulary.OF_A_HOOK)
        spellers = fixed.get(kind, vocabulary.OF_OTHERS)
        known = [*spellers, *vocabulary.OF_RESOURCES, *self._shown.get(kind, ())]
        name = next((one for one in known if one.lower() == name.lower()), name)
        if not (name + dot in spellers if kind in fixed else self._server_knows(kind, name)):
            meant = hint(name, set(spellers if kind in fixed else known) - {name})
            raise ValueError(f"a {kind} has no attribute {typed:.80}{meant}")
        if reading.is_not_configuration(kind, name) and name != "state":
            raise ValueError(f"{name} is set by PBS itself, and is no part of a baseline")
        takes_one = name in vocabulary.OF_RESOURCES or name.endswith(("_res", "_res_soft"))
        if takes_one != bool(dot) and name in known:
            raise ValueError(f"write {name}{'.RESOURCE' if takes_one else ''} = VALUE")
        if not dot:
            return name, spellers.get(name, str)
        resources = self._resources
        if resource.lower() not in resources:
            meant = hint(resource, resources.values()) or f"; add [resource {resource:.60}]"
            raise ValueError(f"there is no resource {resource:.60}{meant}")
        resource = resources[resource.lower()]
        by_type = vocabulary.RESOURCE_TYPES.get(wanted[f"resource {resource}"].get("type", ""), str)
        speller = vocabulary.duration if resource in vocabulary.DURATIONS else by_type
        return f"{name}.{resource}", spellers.get(name, speller)

    def _ask_server(self, kind: str, attribute: str) -> bool:
        """Listing an attribute that does not exist is an error, whether or not any is set."""
        if not re.fullmatch(r"\w+", attribute, re.ASCII):
            return False
        try:
            self._cluster.server.status(kind, attributes=[attribute])
        except Rejected as rejection:
            if rejection.code != _UNDEFINED_ATTRIBUTE:
                raise
            return False
        return True


def _add_what_follows(wanted: Configuration) -> None:
    """Add the values that PBS gives by itself when another is set."""
    server, default = wanted["server"], wanted["sched default"]
    default.setdefault("scheduling", server.get("scheduling", "True"))
    for section in of_kind(wanted, "sched"):
        wanted[section].setdefault("scheduling", "False")
    # The server and the default scheduler share this one, so a change to either counts for both.
    if changed := {one.get("scheduler_iteration", "600") for one in (server, default)} - {"600"}:
        for one in (server, default):
            if one.get("scheduler_iteration") == "600":
                one["scheduler_iteration"] = min(changed)
    for section in of_kind(wanted, "hook"):
        if any("periodic" in event for event in sections.events(wanted[section])):
            wanted[section].setdefault("freq", "120")


def _check_references(section: str, wanted: Configuration) -> None:
    kind, values = kind_of(section), wanted[section]
    if kind == "queue" and values.get("enabled") == "True" and "queue_type" not in values:
        raise Mistake("an enabled queue needs queue_type = Execution, or Route", section)
    key = {"server": "default_queue", "node": "queue"}.get(kind, "")
    if key in values and (queue := f"queue {values[key]}") not in wanted:
        meant = hint(values[key], map(name_of, of_kind(wanted, "queue")))
        why = f"the {kind}'s {key} is {values[key]}, and there is no such queue{meant}"
        # Blame the line that removes the queue, unless another line names it.
        raise Mistake(why, queue) if values[key] == "workq" else Mistake(why, section, key)


def _check_file(section: str, wanted: Configuration, scheduler_folders: list[str]) -> None:
    name, values = section.split(" ", 2)[2], wanted[section]
    known = config_files.recorded_names(scheduler_folders)
    if config_files.is_usage(name):
        wanted[section] = {"content": values["content"]}
        if not re.fullmatch(r"(\S+ [0-9]+(\.[0-9]*)?(e[+-]?[0-9]+)?\n)+", values["content"]):
            raise Mistake("usage is a text of lines `NAME NUMBER`", section, "content")
    elif not {"mode", "owner"} <= values.keys():
        raise Mistake("a file's mode and owner cannot be unset", section)
    folder, _, last = name.rpartition("/")
    if folder.startswith("sched_priv_") and "/" not in folder:
        known += config_files.recorded_names([folder])
    is_definition = f"{folder}/" == config_files.DEFINITIONS and last
    if name not in known and not is_definition and last != "pbs_environment":
        raise Mistake(f"a baseline does not record {name:.80}{hint(name, known)}", section)
