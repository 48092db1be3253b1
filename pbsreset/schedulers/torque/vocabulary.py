"""The attributes that a baseline can give Torque 6.1.3, and how its server prints each value."""

from __future__ import annotations

import re
from collections.abc import Callable

from pbsreset.plugin import hint

Speller = Callable[[str], str]
"""Gives a value as the server will print it, or raises ValueError."""

_JOB_TYPES = "batch interactive rerunable nonrerunable fault_tolerant fault_intolerant job_array"


def _boolean(value: str) -> str:
    if value.lower() not in ("true", "t", "y", "1", "false", "f", "n", "0"):
        raise ValueError("write True or False")
    return str(value.lower() in ("true", "t", "y", "1"))


def _number(value: str) -> str:
    if not re.fullmatch(r"[+-]?[0-9]{1,18}", value):
        raise ValueError("write a whole number")
    return str(int(value))


def _between(least: int, most: int = 2**31 - 1) -> Speller:
    def spelled(value: str) -> str:
        if not least <= int(_number(value)) <= most:
            raise ValueError(f"write a number from {least} to {most}")
        return _number(value)

    return spelled


def _duration(value: str) -> str:
    if not re.fullmatch(r"[0-9]{1,10}(:[0-9]{1,10}){0,3}", value):
        raise ValueError("write seconds, or HH:MM:SS")
    parts = zip(reversed(value.split(":")), (1, 60, 3600, 86400))
    seconds = sum(int(part) * unit for part, unit in parts)
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def _size(value: str) -> str:
    if not (found := re.fullmatch(r"([0-9]{1,18}) *([kmgtp]?)([bw]?)", value.lower())):
        raise ValueError("write a whole size, such as 4gb")
    return f"{int(found[1])}{found[2]}{found[3] or 'b'}"


def _list(member: Speller = str) -> Speller:
    return lambda value: ",".join(member(one.strip()) for one in value.split(",") if one.strip())


def _word(value: str) -> str:
    if value.split() != [value]:
        raise ValueError("the file of nodes cannot hold a blank")
    return value


def _user_on_host(value: str) -> str:
    if "@" not in value:
        raise ValueError("write USER@HOST, or USER@*")
    return value


def _one_of(choices: str) -> Speller:
    def spelled(value: str) -> str:
        # As in qmgr, the first letters of a queue's type are enough.
        known = choices.split()
        found = [one for one in known if value and one.lower().startswith(value.lower())]
        if len(found) != 1:
            raise ValueError(hint(value, known)[2:] or f"write one of {', '.join(known)}")
        return found[0]

    return spelled


def _all(speller: Speller, names: str) -> dict[str, Speller]:
    return dict.fromkeys(names.split(), speller)


RESOURCES = {
    **_all(_duration, "cput pcput walltime mppt pmppt mpptime"),
    **_all(_size, "file mem pmem vmem pvmem maxmem pf ppf sds psds mppmem"),
    **_all(_size, "srfs_tmp srfs_big srfs_fast"),
    **_all(_number, "ncpus nodect procct nice cpupercent taskspn size energy_used"),
    **_all(_number, "mta mtb mtc mtd mte mtf mtg mth mppe mppwidth mppdepth mppnppn mppnodect"),
    **_all(
        str,
        """advres arch cpaadmincookie cpaalloccookie cpapartitionid cpuclock ddisk deadline depend
        dmem epilogue feature flags gattr geometry gmetric gres host hostlist image jgroup jobflags
        latency loglevel minpreempttime minprocspeed minwclimit mpparch mpphost mpplabel mpplabels
        mppnodes naccesspolicy nallocpolicy neednodes nodemask nodes nodeset opsys os other
        partition pe_mask pref procs procs_bitmap prologue qos queuejob reqattr retrycc retrycount
        rmtype select sid signal software spriority stagein subnode subnode_list
        taskdistpolicy template termsig termtime tid tokens tpn trig trl var vcores wcrequeue""",
    ),
}
"""An attribute whose name begins with resources_ has a value for each of these."""

_SERVER_AND_QUEUE = {
    **_all(_boolean, "acl_host_enable acl_user_enable acl_logic_or acl_group_sloppy"),
    **_all(_number, "max_running max_user_queuable"),
    **_all(_list(), "acl_hosts acl_users"),
    **_all(str, "resources_default resources_max"),
}
_SERVER_AND_EXECUTION = {
    **_all(_number, "max_user_run max_group_run kill_delay"),
    **_all(str, "resources_available checkpoint_dir"),
    "keep_completed": _between(0),
}
OF_QUEUE_TYPE = {
    "Execution": {
        **_SERVER_AND_EXECUTION,
        **_all(_number, "checkpoint_min rendezvous_retry reserved_expedite reserved_sync"),
        "checkpoint_defaults": str,
        "is_transit": _boolean,
    },
    "Route": {
        **_all(_boolean, "alt_router route_held_jobs route_waiting_jobs"),
        **_all(_number, "route_retry_time route_lifetime"),
        "route_destinations": _list(),
    },
}
_QUEUE = {
    **_SERVER_AND_QUEUE,
    **OF_QUEUE_TYPE["Execution"],
    **OF_QUEUE_TYPE["Route"],
    **_all(_boolean, "enabled started restartable from_route_only acl_group_enable ghost_queue"),
    **_all(_number, "Priority max_queuable max_report"),
    **_all(_list(), "hostlist acl_groups"),
    **_all(str, "resources_min features_required required_login_property"),
    **_all(str, "req_information_max req_information_min req_information_default"),
    "disallowed_types": _list(_one_of(_JOB_TYPES)),
    "queue_type": _one_of("Execution Route"),
}
_SERVER = {
    **_SERVER_AND_QUEUE,
    **_SERVER_AND_EXECUTION,
    **_all(
        _boolean,
        """allow_node_submit allow_proxy_user auto_node_np cgroup_per_task copy_on_rerun
        cray_enabled disable_automatic_requeue disable_server_id_check display_job_server_suffix
        dont_write_nodes_file down_on_error ghost_array_recovery interactive_jobs_can_roam
        job_exclusive_on_use job_must_report job_nanny legacy_vmem moab_array_compatible
        mom_job_sync no_mail_force node_pack note_append_on_error owner_purge pass_cpu_clock
        poll_jobs query_other_jobs queue_centric_limits record_job_info record_job_script
        scheduling use_jobs_subdirs""",
    ),
    **_all(
        _number,
        """accounting_keep_days automatic_requeue_exit_code clone_batch_delay clone_batch_size
        credential_lifetime email_batch_seconds exit_code_canceled_job idle_slot_limit
        job_force_cancel_time job_full_report_time job_log_file_max_size job_log_file_roll_depth
        job_log_keep_days job_start_timeout job_stat_rate job_sync_timeout lock_file_check_time
        lock_file_update_time log_events log_file_max_size log_file_roll_depth log_keep_days
        log_level max_job_array_size max_slot_limit max_threads min_threads node_check_rate
        node_ping_rate np_default nppcu scheduler_iteration system_cost tcp_incoming_timeout
        tcp_timeout thread_idle_seconds timeout_for_job_delete timeout_for_job_requeue""",
    ),
    **_all(
        str,
        """comment default_node default_queue job_suffix_alias lock_file mail_body_fmt mail_domain
        mail_from mail_subject_fmt node_suffix sched_version sendmail_path
        server_name default_gpu_mode""",
    ),
    **_all(_list(), "acl_roots acl_user_hosts acl_group_hosts gres_modifiers submit_hosts"),
    **_all(_list(), "tokens extra_resc node_submit_exceptions"),
    **_all(_list(_user_on_host), "managers operators authorized_users"),
}
_NODE = {
    **_all(_between(1, 65535), "mom_service_port mom_manager_port"),
    **_all(_list(_word), "properties acl"),
    **_all(_word, "TTL requestid"),
    "np": _between(1),
    "gpus": _between(0),
    "note": str,
    "state": _one_of("offline free"),
}
ATTRIBUTES = {"server": _SERVER, "queue": _QUEUE, "node": _NODE}
