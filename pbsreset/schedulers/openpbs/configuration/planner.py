"""Plans the requests that turn the server's configuration into the wanted one.

`clearing` first removes whatever conflicts with the wanted configuration, or refers to an object
that has to go. The other stages can then add the rest with no conflict: objects before references
to them. Each stage is given the configuration as the stages before it have left it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from pbsreset.plugin import Configuration
from pbsreset.schedulers.openpbs.configuration.attributes import (
    CPUS,
    HOOK_TEXTS,
    HOOKS,
    RUN_WAIT,
    THROUGHPUT,
    Pair,
    differing,
    events,
    is_mirror,
    vnodes_by_mom,
)
from pbsreset.schedulers.pbs_family.server import (
    DESTINATIONS,
    Change,
    leads_nowhere,
    with_a_destination,
)
from pbsreset.toolkit.configuration import kind_of, name_of, of_kind, out_of_order

_HOST, _VNODE = "resources_available.host", "resources_available.vnode"
_GIVEN_AT_CREATION = {
    "resource": ("type", "flag"),
    "queue": ("queue_type",),
    "node": ("Mom", "Port", _HOST, _VNODE, "vnode_pool"),
}
# These must agree with other objects' values, so the old one goes before any new one is set.
_ENTANGLED = {"queue", "partition", "job_sort_formula"}
_NAMES_RESOURCES = {"restrict_res_to_release_on_suspend"}
# Setting a hook's events resets these attributes to these values.
_RESET_BY_EVENT = {"freq": None, "user": "pbsadmin", "fail_action": "none"}
# A server that starts gives each of these its default, if it is unset.
_FILLED_IN_AT_START = {
    *("clear_topjob_estimates_enable", "eligible_time_enable", "max_job_sequence_id"),
    *("node_fail_requeue", "resend_term_delay", "resv_enable"),
}


class Operation(NamedTuple):
    command: str
    """create, delete, set, unset, or import, whose one change is a hook's text."""
    section: str
    changes: tuple[Change, ...] = ()


def clearing(
    wanted: Configuration,
    present: Configuration,
    ordered: Collection[str] = (),
    released: Collection[Pair] = (),
) -> list[Operation]:
    """Delete the objects and unset the attributes that are in the way, and the `released` ones.

    Objects of the `ordered` kinds are also in the way of an earlier one that has to be created.
    """
    doomed = _objects_to_delete(wanted, present, ordered)
    dropped = {
        (section, key)
        for section in of_kind(present, "server", "sched", "queue", "node")
        for key in _in_the_way(section, wanted.get(section, {}), present[section], doomed)
        if section not in doomed
    } | {(section, key) for section, key in released if key in present.get(section, ())}
    pointers = {
        (section, key)
        for section in of_kind(present, "node")
        for key, value in present[section].items()
        if (target := _target(section, key, value))
        and ({section, target} & doomed or {(section, key), (target, key)} & dropped)
    }
    return [
        *_deleting(of_kind(present, "hook"), doomed),
        *_unsetting(pointers),
        # Set ncpus before unsetting it: an unset alone keeps the present number of job slots.
        *(
            _operation("set", section, wanted[section], [key])
            for section, key in sorted(dropped & {*released})
            if key == CPUS and section not in doomed and wanted[section].get(key, "").isdigit()
        ),
        *_unsetting({pair for pair in dropped - pointers if pair[0] not in doomed}),
        *_deleting(reversed(of_kind(present, "resource", "queue", "sched", "node")), doomed),
    ]


def _objects_to_delete(
    wanted: Configuration, present: Configuration, ordered: Collection[str]
) -> set[str]:
    """The objects to delete: those that are not wanted, and those that cannot be changed back."""
    doomed = set()
    for section in of_kind(present, "resource", "sched", "queue", "node", "hook"):
        was, now, kind = wanted.get(section), present[section], kind_of(section)
        fixed = list(_GIVEN_AT_CREATION.get(kind, ()))
        if kind == "node" and was is not None and CPUS not in was:
            # Only creating a vnode again leaves it without CPUs: any unset gives it some.
            fixed.append(CPUS)
        if kind == "hook" and was is not None:
            # Only creating a hook again removes a text, or changes a periodic hook's order.
            fixed = [key for key in HOOK_TEXTS if key not in was]
            fixed += ["order"] if "periodic" in events(now) else []
        if was is None or any(was.get(key) != now.get(key) for key in fixed):
            doomed.add(section)
    wanted_vnodes = vnodes_by_mom(wanted)
    for mom, vnodes in vnodes_by_mom(present).items():
        if vnodes[0] in doomed or vnodes[:1] != wanted_vnodes.get(mom, [])[:1]:
            doomed.update(vnodes)
    # A natural vnode that goes for its place takes its MoM's others along, since they follow it.
    kept = {section: values for section, values in present.items() if section not in doomed}
    return doomed.union(*(out_of_order(wanted, kept, kind) for kind in ordered))


def _in_the_way(
    section: str, was: Mapping[str, str], now: Mapping[str, str], doomed: set[str]
) -> Iterable[str]:
    changed = differing(section, was, now)
    for key, value in now.items():
        needs = {f"resource {key.partition('.')[2]}"}
        if key in ("queue", "default_queue"):
            needs = {f"queue {value}"}
        elif key in _NAMES_RESOURCES:
            needs = {f"resource {name}" for name in value.split(",")}
        conflicts = key not in was or key in _ENTANGLED or _target(section, key, value)
        if _is_plain(section, key) and (needs & doomed or (key in changed and conflicts)):
            yield key


def _is_plain(section: str, key: str) -> bool:
    return key != "state" and not is_mirror(section, key)


def _target(section: str, key: str, value: str) -> str | None:
    """The vnode that an indirect resource points to."""
    is_indirect = kind_of(section) == "node" and "." in key and value.startswith("@")
    return f"node {value[1:]}" if is_indirect else None


def _deleting(candidates: Iterable[str], doomed: set[str]) -> list[Operation]:
    return [Operation("delete", section) for section in candidates if section in doomed]


def _unsetting(pairs: set[Pair]) -> list[Operation]:
    changes: dict[str, list[Change]] = {}
    for section, key in sorted(pairs):
        changes.setdefault(section, []).append((key, "=", ""))
    return [Operation("unset", section, tuple(keys)) for section, keys in changes.items()]


def _operation(
    command: str, section: str, values: Mapping[str, str], keys: Iterable[str]
) -> Operation:
    changes = tuple((key, "=", values[key]) for key in keys if key in values)
    return Operation(command, section, changes)


def creating(wanted: Configuration, present: Configuration, *kinds: str) -> list[Operation]:
    operations = []
    for section in of_kind(wanted, *kinds):
        if section not in present:
            values, kind = dict(wanted[section]), kind_of(section)
            # Omit the host and vnode where they have their defaults: a value that is given here
            # would override the MoM's definition.
            usual = {_HOST: values.get("Mom", "").partition(".")[0], _VNODE: name_of(section)}
            keys = [key for key in _GIVEN_AT_CREATION.get(kind, ()) if key in values]
            keys = [key for key in keys if values[key] != usual.get(key)]
            if kind == "node":
                # Give the state at creation: a MoM's report may mark the vnode as stale, and the
                # server refuses to set the state of a stale one.
                keys.append("state")
            if kind == "hook" and "script" in values:
                values, keys = {"enabled": "false"}, ["enabled"]
            operations.append(_operation("create", section, values, keys))
    return operations


def setting_hooks(wanted: Configuration, present: Configuration) -> list[Operation]:
    """Give the hooks their texts and attributes. Most are enabled only later, by `switching`."""
    operations = []
    for section in of_kind(wanted, *HOOKS):
        was = wanted[section]
        keys = [key for key in differing(section, was, present.get(section, {})) if key in was]
        if "event" in keys:
            keys += [key for key, reset in _RESET_BY_EVENT.items() if was.get(key) != reset]
        # Enable start-up hooks now, since the MoMs may be about to restart.
        early = was.get("enabled") == "false" or "exechost_startup" in events(was)
        plain = sorted({*keys} - {"enabled", *HOOK_TEXTS}, key=lambda key: (key != "order", key))
        operations += [
            *(_operation("import", section, was, [key]) for key in HOOK_TEXTS if key in keys),
            _operation("set", section, was, plain),
            _operation("set", section, was, ["enabled"] if early and "enabled" in keys else []),
        ]
    return [operation for operation in operations if operation.changes]


def setting(wanted: Configuration, present: Configuration) -> list[Operation]:
    """All attributes of what exists by now, except for those of hooks and `scheduling`."""
    direct, indirect = [], []
    for section in of_kind(wanted, "queue", "node", "server", "sched"):
        was = wanted[section]
        keys = differing(section, was, present.get(section, {}))
        pointers = [key for key in keys if _target(section, key, was.get(key, ""))]
        plain = [key for key in keys if key not in (*pointers, "scheduling", "state", THROUGHPUT)]
        # Set `enabled` last: a routing queue needs its destinations first.
        plain.sort(key=lambda key: key == "enabled")
        if "enabled" in plain and leads_nowhere(was):
            lent = with_a_destination(section, was)
            direct.append(_operation("set", section, lent, [DESTINATIONS, *plain]))
            direct += _unsetting({(section, DESTINATIONS)})
        else:
            direct.append(_operation("set", section, was, plain))
        indirect.append(_operation("set", section, was, pointers))
        if "state" in keys:
            change = ("state", "+=" if "state" in was else "-=", "offline")
            indirect.append(Operation("set", section, (change,)))
    return [operation for operation in direct + indirect if operation.changes]


def matching_defaults(wanted: Configuration, present: Configuration) -> list[Operation]:
    """Have a default set or unset as in the baseline. PBS acts the same, but qmgr shows which."""
    pairs = {
        (section, key)
        for section in of_kind(wanted, "server", "node")
        for key in _FILLED_IN_AT_START
        if section in present and (key in wanted[section]) != (key in present[section])
        # Skip a vnode with no CPUs: any unset would give it some.
        if section == "server" or CPUS in wanted[section]
    }
    unset = {(section, key) for section, key in pairs if key in present[section]}
    return _unsetting(unset) + [
        _operation("set", section, wanted[section], [key]) for section, key in sorted(pairs - unset)
    ]


def switching(wanted: Configuration, present: Configuration, *kinds: str) -> list[Operation]:
    """Turn hooks or schedulers on or off."""
    return [
        _operation("set", section, wanted[section], [key])
        for section in of_kind(wanted, *kinds)
        for key in ["scheduling" if kind_of(section) == "sched" else "enabled"]
        if key in wanted[section] and wanted[section][key] != present.get(section, {}).get(key)
    ]


def mirroring(wanted: Configuration, present: Configuration) -> list[Operation]:
    """Make each pair of mirrors agree by setting one, or differ by unsetting one."""
    operations = []
    for section in of_kind(wanted, "sched"):
        was = wanted[section]
        if was.get(THROUGHPUT) == present.get(section, {}).get(THROUGHPUT):
            continue
        if was.get(THROUGHPUT) == "False":
            operations += [
                _operation("set", section, was, [THROUGHPUT]),
                *_unsetting({(section, RUN_WAIT)}),
            ]
        elif THROUGHPUT in was:
            operations += _unsetting({(section, THROUGHPUT)})
        else:
            operations.append(_operation("set", section, was, [RUN_WAIT]))
    should_differ, differs = ("scheduling" in one.get("server", ()) for one in (wanted, present))
    if should_differ and not differs:
        if wanted["server"]["scheduling"] == "False":
            operations.append(_operation("set", "server", wanted["server"], ["scheduling"]))
            operations += _unsetting({("sched default", "scheduling")})
        else:
            operations += _unsetting({("server", "scheduling")})
    elif differs and not should_differ:
        operations.append(
            _operation("set", "sched default", wanted["sched default"], ["scheduling"])
        )
    return operations
