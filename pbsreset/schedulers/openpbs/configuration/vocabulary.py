"""The kinds of value that attributes have, and the way in which the server prints each."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from pbsreset.plugin import hint

Speller = Callable[[str], str]
"""Gives a value as the server will print it, or raises ValueError."""

_FLAGS = "hqnfirm"
_LIMITS = "max_queued max_run max_run_soft queued_jobs_threshold"
_EVENTS = """queuejob postqueuejob modifyjob resvsub modifyresv movejob runjob jobobit provision
    periodic management modifyvnode resv_confirm resv_begin resv_end execjob_begin execjob_prologue
    execjob_epilogue execjob_end execjob_preterm execjob_launch execjob_attach execjob_resize
    execjob_abort execjob_postsuspend execjob_preresume exechost_periodic exechost_startup "" """


def boolean(value: str) -> str:
    if value.lower() not in ("true", "t", "y", "1", "false", "f", "n", "0"):
        raise ValueError("write True or False")
    return str(value.lower() in ("true", "t", "y", "1"))


def number(value: str) -> str:
    if not re.fullmatch(r"[+-]?[0-9]{1,19}", value):
        raise ValueError("write a whole number")
    return str(int(value))


def decimal(value: str) -> str:
    if not re.fullmatch(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)", value):
        raise ValueError("write a number, with a point if it has decimals")
    return f"{float(value):.4f}".rstrip("0").rstrip(".")


def duration(value: str) -> str:
    if not re.fullmatch(r"[0-9]{1,19}(:[0-5]?[0-9]){0,2}", value):
        raise ValueError("write seconds, or HH:MM:SS")
    seconds = sum(int(part) * 60**place for place, part in enumerate(reversed(value.split(":"))))
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def size(value: str) -> str:
    if not (found := re.fullmatch(r"([0-9]{1,19})\s*([kmgtp]?)([bw]?)", value.lower())):
        raise ValueError("write a size, such as 4gb")
    return f"{int(found[1])}{found[2]}{found[3] or 'b'}"


def words(value: str) -> str:
    return ",".join(word.strip() for word in value.split(","))


def _users_on_hosts(value: str) -> str:
    if not all("@" in entry for entry in words(value).split(",")):
        raise ValueError("write USER@HOST, or USER@*")
    return words(value)


def one_of(choices: Sequence[str]) -> Speller:
    def spelled(value: str) -> str:
        found = [choice for choice in choices if choice.lower() == value.lower()]
        if not found:
            raise ValueError(hint(value, choices)[2:] or f"write one of {', '.join(choices)}")
        return found[0]

    return spelled


def _some_of(choices: str) -> Speller:
    return lambda value: ",".join(map(one_of(choices.split()), words(value).split(",")))


def _queue_type(value: str) -> str:
    """As in qmgr, the first letters are enough."""
    choices = ["Execution", "Route"]
    begun = [choice for choice in choices if choice.lower().startswith(value.lower())]
    return one_of(choices)(begun[0] if begun else value)


def _flags(value: str) -> str:
    if not set(value) <= set(_FLAGS):
        raise ValueError(f"write some of the letters {_FLAGS}")
    return "".join(letter for letter in _FLAGS if letter in value)


def _limit(value: str) -> str:
    if not re.fullmatch(r"\[[ugpo]:.+=.+\]", value):
        raise ValueError("write limits, such as [u:PBS_GENERIC=2]")
    return re.sub(r"\]\s*,\s*\[", "],[", value)


def _all(speller: Speller, names: str) -> dict[str, Speller]:
    return dict.fromkeys(names.split(), speller)


RESOURCE_TYPES: dict[str, Speller] = {
    "boolean": boolean,
    "long": number,
    "float": decimal,
    "size": size,
    "string": str,
    "string_array": words,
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
    **_all(lambda value: boolean(value).lower(), "enabled debug"),
    **_all(number, "alarm freq order"),
    **_all(str, "script configuration"),
    "event": _some_of(_EVENTS),
    "user": one_of(["pbsadmin", "pbsuser"]),
    "fail_action": _some_of(
        "none offline_vnodes clear_vnodes_upon_recovery scheduler_restart_cycle"
    ),
}
OF_OTHERS: dict[str, Speller] = {
    **_all(boolean, "scheduling enabled started flatuid query_other_jobs from_route_only"),
    **_all(boolean, "route_held_jobs route_waiting_jobs no_multinode_jobs no_tasks node_pack"),
    **_all(boolean, "do_not_span_psets only_explicit_psets sched_preempt_enforce_resumption"),
    **_all(boolean, "throughput_mode power_provisioning poweroff_eligible job_history_enable"),
    **_all(boolean, "eligible_time_enable node_group_enable resv_enable provision_enable"),
    **_all(boolean, "acl_host_enable acl_host_moms_enable acl_user_enable acl_group_enable"),
    **_all(boolean, "acl_resv_host_enable acl_resv_group_enable acl_resv_user_enable"),
    **_all(boolean, "clear_topjob_estimates_enable"),
    **_all(number, "Priority Port vnode_pool log_events scheduler_iteration node_fail_requeue"),
    **_all(number, "max_running max_queuable max_array_size max_job_sequence_id backfill_depth"),
    **_all(number, "max_user_run max_group_run max_user_run_soft max_group_run_soft kill_delay"),
    **_all(number, "route_retry_time route_lifetime reserve_retry_time resend_term_delay"),
    **_all(number, "preempt_queue_prio server_dyn_res_alarm attr_update_period checkpoint_min"),
    **_all(number, "python_restart_max_hooks python_restart_max_objects max_concurrent_provision"),
    **_all(duration, "job_history_duration sched_cycle_length job_requeue_timeout"),
    **_all(duration, "resv_post_processing_time python_restart_min_interval"),
    **_all(_limit, f"{_LIMITS} max_queued_res max_run_res max_run_res_soft"),
    **_all(_limit, "queued_jobs_threshold_res"),
    **_all(_users_on_hosts, "managers operators"),
    **_all(words, "acl_roots acl_hosts acl_users acl_groups acl_resv_hosts"),
    **_all(words, "acl_resv_groups acl_resv_users route_destinations node_group_key pnames"),
    **_all(words, "restrict_res_to_release_on_suspend"),
    **_all(str, "comment default_queue queue partition job_sort_formula mail_from mailer Mom"),
    **_all(str, "default_qsub_arguments default_qdel_arguments sched_host preempt_order"),
    "jobscript_max_size": size,
    "job_sort_formula_threshold": decimal,
    "queue_type": _queue_type,
    "state": one_of(["offline"]),
}
"""Of the server, schedulers, queues and vnodes. The server is asked which of them has which."""
