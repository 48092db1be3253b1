"""The attributes that a baseline can give Torque 6.1.3, and how its server prints each value."""

from __future__ import annotations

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

_JOB_TYPES = "batch interactive rerunable nonrerunable fault_tolerant fault_intolerant job_array"
_duration = duration_like(r"[0-9]{1,10}(:[0-9]{1,10}){0,3}")


def _between(least: int, most: int = 2**31 - 1) -> Speller:
    def spelled(value: str) -> str:
        if not least <= int(number(value)) <= most:
            raise ValueError(f"write a number from {least} to {most}")
        return number(value)

    return spelled


def _word(value: str) -> str:
    if value.split() != [value]:
        raise ValueError("the file of nodes cannot hold a blank")
    return value


RESOURCES = {
    **each(_duration, "cput pcput walltime mppt pmppt mpptime"),
    **each(size, "file mem pmem vmem pvmem maxmem pf ppf sds psds mppmem"),
    **each(size, "srfs_tmp srfs_big srfs_fast"),
    **each(number, "ncpus nodect procct nice cpupercent taskspn size energy_used"),
    **each(number, "mta mtb mtc mtd mte mtf mtg mth mppe mppwidth mppdepth mppnppn mppnodect"),
    **each(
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
    **each(boolean, "acl_host_enable acl_user_enable acl_logic_or acl_group_sloppy"),
    **each(number, "max_running max_user_queuable"),
    **each(list_of(), "acl_hosts acl_users"),
    **each(str, "resources_default resources_max"),
}
_SERVER_AND_EXECUTION = {
    **each(number, "max_user_run max_group_run kill_delay"),
    **each(str, "resources_available checkpoint_dir"),
    "keep_completed": _between(0),
}
OF_QUEUE_TYPE = {
    "Execution": {
        **_SERVER_AND_EXECUTION,
        **each(number, "checkpoint_min rendezvous_retry reserved_expedite reserved_sync"),
        "checkpoint_defaults": str,
        "is_transit": boolean,
    },
    "Route": {
        **each(boolean, "alt_router route_held_jobs route_waiting_jobs"),
        **each(number, "route_retry_time route_lifetime"),
        "route_destinations": list_of(),
    },
}
_QUEUE = {
    **_SERVER_AND_QUEUE,
    **OF_QUEUE_TYPE["Execution"],
    **OF_QUEUE_TYPE["Route"],
    **each(boolean, "enabled started restartable from_route_only acl_group_enable ghost_queue"),
    **each(number, "Priority max_queuable max_report"),
    **each(list_of(), "hostlist acl_groups"),
    **each(str, "resources_min features_required required_login_property"),
    **each(str, "req_information_max req_information_min req_information_default"),
    "disallowed_types": list_of(one_of(_JOB_TYPES.split())),
    "queue_type": queue_type,
}
_SERVER = {
    **_SERVER_AND_QUEUE,
    **_SERVER_AND_EXECUTION,
    **each(
        boolean,
        """allow_node_submit allow_proxy_user auto_node_np cgroup_per_task copy_on_rerun
        cray_enabled disable_automatic_requeue disable_server_id_check display_job_server_suffix
        dont_write_nodes_file down_on_error ghost_array_recovery interactive_jobs_can_roam
        job_exclusive_on_use job_must_report job_nanny legacy_vmem moab_array_compatible
        mom_job_sync no_mail_force node_pack note_append_on_error owner_purge pass_cpu_clock
        poll_jobs query_other_jobs queue_centric_limits record_job_info record_job_script
        scheduling use_jobs_subdirs""",
    ),
    **each(
        number,
        """accounting_keep_days automatic_requeue_exit_code clone_batch_delay clone_batch_size
        credential_lifetime email_batch_seconds exit_code_canceled_job idle_slot_limit
        job_force_cancel_time job_full_report_time job_log_file_max_size job_log_file_roll_depth
        job_log_keep_days job_start_timeout job_stat_rate job_sync_timeout lock_file_check_time
        lock_file_update_time log_events log_file_max_size log_file_roll_depth log_keep_days
        log_level max_job_array_size max_slot_limit max_threads min_threads node_check_rate
        node_ping_rate np_default nppcu scheduler_iteration system_cost tcp_incoming_timeout
        tcp_timeout thread_idle_seconds timeout_for_job_delete timeout_for_job_requeue""",
    ),
    **each(
        str,
        """comment default_node default_queue job_suffix_alias lock_file mail_body_fmt mail_domain
        mail_from mail_subject_fmt node_suffix sched_version sendmail_path
        server_name default_gpu_mode""",
    ),
    **each(list_of(), "acl_roots acl_user_hosts acl_group_hosts gres_modifiers submit_hosts"),
    **each(list_of(), "tokens extra_resc node_submit_exceptions"),
    **each(list_of(user_on_host), "managers operators authorized_users"),
}
_NODE = {
    **each(_between(1, 65535), "mom_service_port mom_manager_port"),
    **each(list_of(_word), "properties acl"),
    **each(_word, "TTL requestid"),
    "np": _between(1),
    "gpus": _between(0),
    "note": str,
    "state": one_of(["offline", "free"]),
}
ATTRIBUTES = {"server": _SERVER, "queue": _QUEUE, "node": _NODE}
