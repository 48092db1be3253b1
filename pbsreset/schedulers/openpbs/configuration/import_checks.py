"""Checks an imported configuration without applying it, and spells its values as PBS does."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache

from pbsreset.plugin import Configuration, Mistake, hint
from pbsreset.schedulers.openpbs.cluster import PbsCluster
from pbsreset.schedulers.openpbs.configuration import attributes, reading
from pbsreset.schedulers.openpbs.onhost import config_files
from pbsreset.schedulers.pbs_family.spelling import (
    Speller,
    boolean,
    duration_like,
    each,
    list_of,
    number,
    one_of,
    queue_type,
    size,
    user_on_host,
)
from pbsreset.toolkit.configuration import (
    host_of,
    hosts_of,
    in_order_of,
    kind_of,
    name_of,
    of_kind,
)
from pbsreset.toolkit.machine import is_this_host
from pbsreset.toolkit.worker import Rejected

_FLAGS = "hqnfirm"
_LIMITS = "max_queued max_run max_run_soft queued_jobs_threshold"
_EVENTS = """queuejob postqueuejob modifyjob resvsub modifyresv movejob runjob jobobit provision
    periodic management modifyvnode resv_confirm resv_begin resv_end execjob_begin execjob_prologue
    execjob_epilogue execjob_end execjob_preterm execjob_launch execjob_attach execjob_resize
    execjob_abort execjob_postsuspend execjob_preresume exechost_periodic exechost_startup "" """
duration = duration_like(r"[0-9]{1,19}(:[0-5]?[0-9]){0,2}")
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


def decimal(value: str) -> str:
    if not re.fullmatch(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)", value):
        raise ValueError("write a number, with a point if it has decimals")
    return f"{float(value):.4f}".rstrip("0").rstrip(".")


def _some_of(choices: str) -> Speller:
    return list_of(one_of(choices.split()))


def _flags(value: str) -> str:
    if not set(value) <= set(_FLAGS):
        raise ValueError(f"write some of the letters {_FLAGS}")
    return "".join(letter for letter in _FLAGS if letter in value)


def _limit(value: str) -> str:
    if not re.fullmatch(r"\[[ugpo]:.+=.+\]", value):
        raise ValueError("write limits, such as [u:PBS_GENERIC=2]")
    return re.sub(r"\]\s*,\s*\[", "],[", value)


RESOURCE_TYPES: dict[str, Speller] = {
    "boolean": boolean,
    "long": number,
    "float": decimal,
    "size": size,
    "string": str,
    "string_array": list_of(),
}
DURATIONS = {"walltime", "cput", "pcput", "soft_walltime", "min_walltime", "max_walltime"}
"""The built-in resources of type long that are printed as a time."""
OF_RESOURCES = [
    *("resources_available", "resources_default", "resources_max", "resources_min"),
    *("default_chunk", "max_user_res", "max_group_res", "max_user_res_soft", "max_group_res_soft"),
]
"""The attributes that hold one value for each resource, as ATTRIBUTE.RESOURCE."""

OF_A_RESOURCE: dict[str, Speller] = {"type": one_of(list(RESOURCE_TYPES)), "flag": _flags}
OF_A_HOOK: dict[str, Speller] = {
    **each(lambda value: boolean(value).lower(), "enabled debug"),
    **each(number, "alarm freq order"),
    **each(str, "script configuration"),
    "event": _some_of(_EVENTS),
    "user": one_of(["pbsadmin", "pbsuser"]),
    "fail_action": _some_of(
        "none offline_vnodes clear_vnodes_upon_recovery scheduler_restart_cycle"
    ),
}
OF_OTHERS: dict[str, Speller] = {
    **each(boolean, "scheduling enabled started flatuid query_other_jobs from_route_only"),
    **each(boolean, "route_held_jobs route_waiting_jobs no_multinode_jobs no_tasks node_pack"),
    **each(boolean, "do_not_span_psets only_explicit_psets sched_preempt_enforce_resumption"),
    **each(boolean, "throughput_mode power_provisioning poweroff_eligible job_history_enable"),
    **each(boolean, "eligible_time_enable node_group_enable resv_enable provision_enable"),
    **each(boolean, "acl_host_enable acl_host_moms_enable acl_user_enable acl_group_enable"),
    **each(boolean, "acl_resv_host_enable acl_resv_group_enable acl_resv_user_enable"),
    **each(boolean, "clear_topjob_estimates_enable"),
    **each(number, "Priority Port vnode_pool log_events scheduler_iteration node_fail_requeue"),
    **each(number, "max_running max_queuable max_array_size max_job_sequence_id backfill_depth"),
    **each(number, "max_user_run max_group_run max_user_run_soft max_group_run_soft kill_delay"),
    **each(number, "route_retry_time route_lifetime reserve_retry_time resend_term_delay"),
    **each(number, "preempt_queue_prio server_dyn_res_alarm attr_update_period checkpoint_min"),
    **each(number, "python_restart_max_hooks python_restart_max_objects max_concurrent_provision"),
    **each(duration, "job_history_duration sched_cycle_length job_requeue_timeout"),
    **each(duration, "resv_post_processing_time python_restart_min_interval"),
    **each(_limit, f"{_LIMITS} max_queued_res max_run_res max_run_res_soft"),
    **each(_limit, "queued_jobs_threshold_res"),
    **each(list_of(user_on_host), "managers operators"),
    **each(list_of(), "acl_roots acl_hosts acl_users acl_groups acl_resv_hosts"),
    **each(list_of(), "acl_resv_groups acl_resv_users route_destinations node_group_key pnames"),
    **each(list_of(), "restrict_res_to_release_on_suspend"),
    **each(str, "comment default_queue queue partition job_sort_formula mail_from mailer Mom"),
    **each(str, "default_qsub_arguments default_qdel_arguments sched_host preempt_order"),
    "jobscript_max_size": size,
    "job_sort_formula_threshold": decimal,
    "queue_type": queue_type,
    "state": one_of(["offline"]),
}
"""Of the server, schedulers, queues and vnodes. The server is asked which kind has which."""


class Checker:
    def __init__(self, cluster: PbsCluster, present: Configuration, mom_here: str) -> None:
        self._cluster, self._present, self._mom_here = cluster, present, mom_here
        # Cache these answers, since a site can have thousands of vnodes.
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
        for section in of_kind(wanted, *attributes.OBJECTS):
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
        wanted = in_order_of(wanted, self._present, "queue", "node")
        return attributes.without_agreeing_mirrors(wanted)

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
            # A value that the server shows now is valid, so there is no need to check it.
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
        fixed = {"resource": OF_A_RESOURCE}
        fixed |= dict.fromkeys(attributes.HOOKS, OF_A_HOOK)
        spellers = fixed.get(kind, OF_OTHERS)
        known = [*spellers, *OF_RESOURCES, *self._shown.get(kind, ())]
        name = next((one for one in known if one.lower() == name.lower()), name)
        if not (name + dot in spellers if kind in fixed else self._server_knows(kind, name)):
            meant = hint(name, set(spellers if kind in fixed else known) - {name})
            raise ValueError(f"a {kind} has no attribute {typed:.80}{meant}")
        if reading.is_not_configuration(kind, name) and name != "state":
            raise ValueError(f"{name} is set by PBS itself, and is no part of a baseline")
        takes_one = name in OF_RESOURCES or name.endswith(("_res", "_res_soft"))
        if takes_one != bool(dot) and name in known:
            raise ValueError(f"write {name}{'.RESOURCE' if takes_one else ''} = VALUE")
        if not dot:
            return name, spellers.get(name, str)
        resources = self._resources
        if resource.lower() not in resources:
            meant = hint(resource, resources.values()) or f"; add [resource {resource:.60}]"
            raise ValueError(f"there is no resource {resource:.60}{meant}")
        resource = resources[resource.lower()]
        by_type = RESOURCE_TYPES.get(wanted[f"resource {resource}"].get("type", ""), str)
        speller = duration if resource in DURATIONS else by_type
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
        if any("periodic" in event for event in attributes.events(wanted[section])):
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
