"""The kinds of value that attributes have, and the way in which the server prints each."""

from __future__ import annotations

import re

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

_FLAGS = "hqnfirm"
_LIMITS = "max_queued max_run max_run_soft queued_jobs_threshold"
_EVENTS = """queuejob postqueuejob modifyjob resvsub modifyresv movejob runjob jobobit provision
    periodic management modifyvnode resv_confirm resv_begin resv_end execjob_begin execjob_prologue
    execjob_epilogue execjob_end execjob_preterm execjob_launch execjob_attach execjob_resize
    execjob_abort execjob_postsuspend execjob_preresume exechost_periodic exechost_startup "" """
duration = duration_like(r"[0-9]{1,19}(:[0-5]?[0-9]){0,2}")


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
"""Of the server, schedulers, queues and vnodes. The server is asked which of them has which."""
