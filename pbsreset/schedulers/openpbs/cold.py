"""Replaces the homes of all hosts, with new ones or from a saved copy."""

import glob
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

from pbsreset.plugin import EndState
from pbsreset.schedulers.openpbs import datastore, restart_risks
from pbsreset.schedulers.openpbs.cluster import PbsCluster
from pbsreset.schedulers.openpbs.onhost import habitat
from pbsreset.schedulers.openpbs.onhost.layout import HOME
from pbsreset.schedulers.pbs_family.server import Objects
from pbsreset.toolkit import cold_copy
from pbsreset.toolkit.onhost import files, home

_JOB_FOLDERS = ["aux", "checkpoint", "spool", "undelivered", "*_priv/jobs", "*_priv/hooks/tmp"]
_NOT_COPIED = [*(f"{folder}/*" for folder in [*HOME.log_folders, *_JOB_FOLDERS]), *HOME.log_files]


def rebuild(cluster: PbsCluster) -> None:
    context = cluster.context
    user = files.text(f"{cluster.here.home}/server_priv/db_user").strip()
    context.keep_fact("datastore user", context.fact("datastore user", str) or user)
    plain = {host: {"Mom": host} for host in context.hosts.others}
    context.keep_fact("nodes", context.fact("nodes", Objects) or cluster.other_nodes or plain)
    cluster.everywhere(
        habitat.rebuild, context.fact("datastore user"), context.deadline.remaining()
    )


def create_nodes_again(cluster: PbsCluster) -> list[str]:
    """Create the other hosts' nodes again; habitat makes only the local one."""
    wanted = cluster.context.fact("nodes", Objects)
    missing = sorted(wanted.keys() - cluster.nodes().keys()) if wanted else []
    for name in missing:
        cluster.server.create("node", name, wanted[name])
    if wanted:
        # Clear the journal's list of nodes, or a node that the site deletes later would come back.
        cluster.context.keep_fact("nodes", None)
    return [f"created node {name} again" for name in missing]


def save_copy(cluster: PbsCluster, file: Path) -> bool:
    """No copy is made if a part of the home, other than logs, lies behind a link."""
    layout = cluster.here
    links = {
        str(path) for path in Path(layout.home).iterdir() if path.is_symlink() and path.is_dir()
    }
    if links - {*files.matching(layout.home, HOME.log_folders)} or home.objection(layout, []):
        return False
    if obstacle := datastore.obstacle(cluster) or restart_risks.lost_vnode(cluster):
        cluster.context.warn(f"the baseline has no cold copy, and so no restore: {obstacle}")
        return False
    with tempfile.TemporaryDirectory(prefix="pbsreset-") as folder:
        Path(folder).chmod(0o711)
        datastore.copy_without_jobs(cluster, Path(folder))
        cold_copy.add(cluster.context, file, folder, _NOT_COPIED)
    left_out = home.core_files(layout)
    if cluster.context.request.end_state is EndState.DEFAULTS:
        # A wipe under `auto` leaves the site's files in place, but they are not defaults.
        left_out += home.site_entries(layout.homes[0])
    patterns = [glob.escape(name) for name in _in_copy(layout.home, left_out)]
    cold_copy.add(cluster.context, file, layout.home, [*_NOT_COPIED, "datastore", *patterns])
    return True


def restore_copy(cluster: PbsCluster, file: Path) -> None:
    context, layout = cluster.context, cluster.here
    context.keep_fact("nodes", None)
    home.clear(layout)
    # What is left is the site's. The copy's older versions of those files must not replace them.
    kept = set(home.site_entries(layout.homes[0]))
    patterns = [glob.escape(name) for name in _in_copy(layout.home, kept)]
    cold_copy.unpack(context, file, layout.home, patterns)
    if context.request.strategy == "auto":
        # Nor does `auto` bring back a file that the site has deleted, since no live route would.
        files.remove(*set(home.site_entries(layout.homes[0])) - kept)
    habitat.furnish_mom_home(layout, context.deadline.remaining())
    # Build the other hosts' homes anew. The baseline has their files, which are written later.
    afresh = dict.fromkeys(context.hosts.reachable()[1:], (None, context.deadline.remaining()))
    cluster.each(habitat.rebuild, afresh)


def _in_copy(top: str, paths: Iterable[str]) -> list[str]:
    """The names in a copy of those paths that it could hold."""
    names = (os.path.relpath(path, top) for path in paths)
    return [name for name in names if os.path.dirname(name) not in _JOB_FOLDERS]
