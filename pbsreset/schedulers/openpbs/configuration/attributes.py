"""What OpenPBS's sections hold, and when two values of an attribute mean the same.

Two attributes are mirrors of another: the server's `scheduling` repeats the default scheduler's,
and a scheduler's `throughput_mode` its `job_run_wait`. Setting either of a pair sets both.
Unsetting does not, and at the server's next start the stale one wins. So a mirror is recorded
only while it contradicts its original.
"""

from __future__ import annotations

from collections.abc import Mapping

from pbsreset.plugin import Configuration
from pbsreset.toolkit.configuration import kind_of, of_kind

Pair = tuple[str, str]
"""A section and one of its keys."""

ARCH, CPUS = "resources_available.arch", "resources_available.ncpus"
HOOKS = ("hook", "pbshook")
OBJECTS = ("resource", "server", "sched", "queue", "node", *HOOKS)
HOOK_TEXTS = {"script": "PY", "configuration": "CF"}
"""The keys that hold a hook's files, with the suffix of each."""
# The server prints these lists in an order of its own, and a baseline file may have another.
_UNORDERED = {
    *("event", "fail_action", "managers", "operators", "max_queued", "max_run", "max_run_soft"),
    *("acl_roots", "acl_users", "acl_groups", "acl_hosts", "queued_jobs_threshold"),
    *("acl_resv_users", "acl_resv_groups", "acl_resv_hosts", "queued_jobs_threshold_res"),
    *("max_queued_res", "max_run_res", "max_run_res_soft"),
}
SCHEDULER_PORT = "sched_port"
THROUGHPUT, RUN_WAIT = "throughput_mode", "job_run_wait"
_THROUGHPUT_FOR = {"runjob_hook": "True", "execjob_hook": "False"}


def _false(names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), "False")


# What PBS acts on while an attribute is unset. Some of these reappear when the server restarts.
_DEFAULTS = {
    "server": {
        **_false("acl_host_enable acl_host_moms_enable acl_user_enable acl_resv_host_enable"),
        **_false("acl_resv_group_enable acl_resv_user_enable flatuid job_history_enable"),
        **_false("node_group_enable eligible_time_enable clear_topjob_estimates_enable"),
        "job_history_duration": "336:00:00",
        "max_job_sequence_id": "9999999",
        "node_fail_requeue": "310",
        "resend_term_delay": "5",
        "scheduler_iteration": "600",
    },
    "sched": _false("do_not_span_psets only_explicit_psets sched_preempt_enforce_resumption"),
    "queue": {
        **_false("enabled started from_route_only route_held_jobs route_waiting_jobs"),
        **_false("acl_host_enable acl_user_enable acl_group_enable"),
    },
    "node": {**_false("no_multinode_jobs provision_enable"), "resv_enable": "True"},
}


def differing(section: str, wanted: Mapping[str, str], present: Mapping[str, str]) -> list[str]:
    if wanted == present:
        return []
    defaults = _DEFAULTS.get(kind_of(section), {})
    if ARCH in present and ARCH not in wanted and kind_of(section) == "node":
        # If the baseline has no arch, any is right: the MoM's next report would fill it in again.
        defaults = defaults | {ARCH: present[ARCH]}
    # Up to 20.0.1 the default scheduler reports pbs.conf's port, from its first cycle on.
    reported = SCHEDULER_PORT if section == "sched default" else None
    return [
        key
        for key in {**wanted, **present}
        if key != reported
        and _comparable(key, wanted.get(key, defaults.get(key)))
        != _comparable(key, present.get(key, defaults.get(key)))
    ]


def _comparable(key: str, value: str | None) -> object:
    return {*value.split(",")} if value and key.partition(".")[0] in _UNORDERED else value


def events(hook: Mapping[str, str]) -> list[str]:
    return hook.get("event", "").split(",")


def vnodes_by_mom(configuration: Configuration) -> dict[str, list[str]]:
    """Each MoM's natural vnode comes first: PBS creates it first and deletes it last."""
    found: dict[str, list[str]] = {}
    for section in of_kind(configuration, "node"):
        mom = configuration[section].get("Mom", "").partition(",")[0]
        found.setdefault(mom, []).append(section)
    return found


def is_mirror(section: str, key: str) -> bool:
    return key == THROUGHPUT or (section, key) == ("server", "scheduling")


def without_agreeing_mirrors(found: Configuration) -> Configuration:
    def agrees(values: Mapping[str, str], key: str) -> bool:
        if key == THROUGHPUT:
            return values[key] == _THROUGHPUT_FOR.get(values.get(RUN_WAIT, ""), values[key])
        return values[key] == found.get("sched default", values).get(key)

    return {
        section: {
            key: value
            for key, value in values.items()
            if not (is_mirror(section, key) and agrees(values, key))
        }
        for section, values in found.items()
    }
