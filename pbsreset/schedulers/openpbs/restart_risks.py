"""Finds the reasons why daemons that work now might not work as well after a restart."""

from __future__ import annotations

from pbsreset.schedulers.openpbs import nodes
from pbsreset.schedulers.openpbs.cluster import PbsCluster
from pbsreset.schedulers.openpbs.onhost import config_files
from pbsreset.schedulers.pbs_family.server import node_states


def find(cluster: PbsCluster, daemons: str = "") -> list[str]:
    """For the daemons whose names begin so, which must include the MoMs."""
    return unread_files(cluster, daemons) + [
        f"no file defines vnode {name}, so a new pbs_mom may not report it"
        for name in _undefined_vnodes(cluster)[:1]
    ]


def unread_files(cluster: PbsCluster, daemons: str) -> list[str]:
    return [
        f"{paths[0]} on {host} has changed, and a daemon may not start with it"
        for host, paths in cluster.everywhere(config_files.unread_files, daemons).items()
        if paths
    ]


def lost_vnode(cluster: PbsCluster) -> str | None:
    """Names one that a hook has made, unless a start-up hook may make it again."""
    vnodes = _undefined_vnodes(cluster)
    if not vnodes or nodes.has_startup_hook(cluster):
        return None
    return f"no file or start-up hook defines vnode {vnodes[0]}, so a new pbs_mom would not have it"


def _undefined_vnodes(cluster: PbsCluster) -> list[str]:
    """Those that hooks have made. A MoM keeps them only in its memory."""
    moms, further = set(), []
    for name, node in cluster.nodes().items():
        # The first vnode of each MoM is its host's own, which it always reports.
        mom = node.get("Mom"), node.get("Port")
        if mom in moms and not node_states(node) & {"stale", "down", "state-unknown"}:
            further.append(name)
        moms.add(mom)
    defined = cluster.everywhere(config_files.defined_vnodes) if further else {}
    return sorted(set(further).difference(*defined.values()))
