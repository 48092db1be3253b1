"""Puts back what a reset changes on the nodes without meaning to.

A hook that is killed counts as failed, which can take its host offline. A restart runs start-up
hooks, fills in unset attributes and loses comments.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from pbsreset.plugin import TimedOut, conform
from pbsreset.schedulers.openpbs.cluster import PbsCluster
from pbsreset.schedulers.pbs_family.server import Objects, node_states
from pbsreset.toolkit.worker import Rejected

SECTION = "nodes"
"""In the journal. _RESTART and _KILL hold the nodes' earlier settings, each as one JSON text."""

_RESTART, _KILL = "before a restart", "before hooks are killed"
_SEEN = "a hook was running"
_BY_A_FAILED_HOOK = re.compile(r"offlined by hook '.*' due to hook error$")
_GREETING_SECONDS = 15.0
# What a hook did reaches the server some 40 ms after the rest, and nothing announces it.
_QUIET_SECONDS = 0.5
_MOST_NAMED = 10
_CPUS = "resources_available.ncpus"


def has_startup_hook(cluster: PbsCluster) -> bool:
    hooks = cluster.server.status("hook") | cluster.server.status("pbshook")
    return any(
        hook.get("enabled") == "true" and "exechost_startup" in hook.get("event", "")
        for hook in hooks.values()
    )


def those_up(cluster: PbsCluster) -> list[str]:
    return [name for name, node in cluster.nodes().items() if "down" not in node_states(node)]


def remember_for_restart(cluster: PbsCluster) -> None:
    up = those_up(cluster)
    cluster.context.remember({SECTION: {_RESTART: json.dumps([up, _settings(cluster)])}})


def remember_for_kill(cluster: PbsCluster, hook_is_running: bool = False) -> None:
    if _KILL not in cluster.context.journal.settings.get(SECTION, {}):
        marked = {name: values for name, values in _switches(cluster).items() if values}
        cluster.context.remember({SECTION: {_KILL: json.dumps(marked)}})
    if hook_is_running:
        cluster.context.remember({SECTION: {_SEEN: "yes"}})


def put_back(cluster: PbsCluster, earlier: Mapping[str, str | None]) -> None:
    if (restart := _parsed(cluster, earlier.get(_RESTART), tuple[list[str], Objects])) is not None:
        _undo_restart(cluster, *restart)
    if _SEEN in earlier:
        _await_quiet(cluster, _switches)
    if (switches := _parsed(cluster, earlier.get(_KILL), Objects)) is not None:
        _undo_kill(cluster, switches)


def put_back_comments(cluster: PbsCluster, comments: Mapping[str, str], were_up: list[str]) -> None:
    """After a restart, give each of these nodes its comment again."""
    if not comments:
        return
    _await_up(cluster, [name for name in were_up if name in comments])
    for name, switches in _switches(cluster).items():
        if name in comments and switches.get("comment") != comments[name]:
            _assign(cluster, name, "comment", comments[name])


def _parsed(cluster: PbsCluster, text: str | None, shape: Any) -> Any:
    try:
        return conform(json.loads(text), shape) if text else None
    except (ValueError, TypeError, RecursionError):
        cluster.context.warn(
            "the journal's record of the nodes is damaged, so they stay as they are"
        )
        return None


def _await_quiet(cluster: PbsCluster, read: Callable[[PbsCluster], Objects]) -> None:
    deadline, last, changed_at = cluster.context.deadline, None, 0.0
    with suppress(TimedOut), deadline.limited(deadline.allowance(_GREETING_SECONDS)):
        for waited in deadline.poll("the nodes to stop changing"):
            if (now := read(cluster)) != last:
                last, changed_at = now, waited
            elif waited - changed_at > _QUIET_SECONDS:
                return


def _await_up(cluster: PbsCluster, were_up: list[str]) -> None:
    context, deadline = cluster.context, cluster.context.deadline
    # Wait for the MoMs' reports, also from offline nodes, which the health check skips.
    late: list[str] = []
    with suppress(TimedOut), deadline.limited(deadline.allowance(_GREETING_SECONDS)):
        for _ in deadline.poll("the nodes"):
            nodes = cluster.nodes()
            if not (late := [one for one in were_up if "down" in node_states(nodes.get(one, {}))]):
                break
    if late:
        context.warn(f"the restart may yet change nodes that are not up again: {_some(late)}")


def _undo_restart(cluster: PbsCluster, were_up: list[str], before: Objects) -> None:
    context = cluster.context
    _await_up(cluster, were_up)
    if has_startup_hook(cluster):
        _await_quiet(cluster, _settings)
    found = left = _settings(cluster)
    changed, cause = _differences(before, found), "the restart has changed nodes"
    if not cluster.has_started_daemons:
        # Put back only lost comments. An earlier run made the restart, and anything else may be
        # somebody's change since.
        changed = [
            (name, key) for name, key in changed if key == "comment" and key not in found[name]
        ]
        cause = "nodes have changed since an interrupted reset restarted the daemons"
    if changed:
        for name, key in changed:
            # Unset nothing on a vnode that has no CPUs, since that would give it some.
            if key in (*before[name], "state", "comment") or _CPUS in found[name]:
                with suppress(Rejected):
                    _assign(cluster, name, key, before[name].get(key))
        left = _settings(cluster)
    remaining = _differences(before, left)
    # Do not report comments, since every restart loses them.
    undone = sorted(pair for pair in {*changed} - {*remaining} if pair[1] != "comment")
    if undone:
        context.warn(f"put back what the restart changed: {_some([*map(' '.join, undone)])}")
    lasting = [f"{name} {key} is {left[name].get(key, 'unset')}" for name, key in remaining]
    lasting += [f"{name} is new" for name in left if name not in before]
    if lasting:
        context.warn(f"{cause}: {_some(lasting)}")


def _undo_kill(cluster: PbsCluster, before: Objects) -> None:
    # Select nodes by their comment, so that one that somebody else has taken offline stays offline.
    hit = {
        name: values
        for name, values in _switches(cluster).items()
        if _BY_A_FAILED_HOOK.match(values.get("comment", "")) and values != before.get(name)
    }
    # Change the state first: if this run is killed, the next one still finds the comment.
    for name, key in _differences({name: before.get(name, {}) for name in hit}, hit):
        _assign(cluster, name, key, before.get(name, {}).get(key))
    if hit:
        cluster.context.warn(f"put back nodes that a killed hook took offline: {_some([*hit])}")


def _settings(cluster: PbsCluster) -> Objects:
    # Imported late, since most resets restart nothing.
    from pbsreset.schedulers.openpbs.configuration import reading

    found = reading.objects(cluster.server, ["node"])
    return {section.partition(" ")[2]: values for section, values in found.items()}


def _switches(cluster: PbsCluster) -> Objects:
    """Whether each node is offline, and its comment unless that is the server's own."""
    found: Objects = {}
    for name, node in cluster.server.status("node", attributes=["state", "comment"]).items():
        found[name] = {"state": "offline"} if "offline" in node_states(node) else {}
        if node.get("comment") and not node["comment"].startswith("node down"):
            found[name]["comment"] = node["comment"]
    return found


def _differences(before: Objects, now: Objects) -> list[tuple[str, str]]:
    """Each node's name with a key that differs, the state first."""
    return [
        (name, key)
        for name in before
        if name in now
        for key in sorted(before[name] | now[name], key=lambda key: key != "state")
        if before[name].get(key) != now[name].get(key)
    ]


def _assign(cluster: PbsCluster, name: str, key: str, value: str | None) -> None:
    if key == "state":
        cluster.server.manage("set", "node", name, [(key, "+=" if value else "-=", "offline")])
    else:
        # Empty a comment in place of unsetting it, which would give CPUs to a vnode that has none.
        cluster.server.assign(f"node {name}", {key: value or ("" if key == "comment" else None)})


def _some(items: list[str]) -> str:
    more = len(items) - _MOST_NAMED
    return ", ".join(items[:_MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")
