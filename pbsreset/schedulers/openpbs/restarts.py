"""The routes that stop the daemons, which are purge, wipe and restore, and their risks."""

from __future__ import annotations

import glob
import os
import signal
import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from pbsreset.plugin import EndState, Refused, ResetFailed
from pbsreset.schedulers.openpbs import datastore, nodes
from pbsreset.schedulers.openpbs.cluster import PbsCluster
from pbsreset.schedulers.openpbs.onhost import config_files, habitat
from pbsreset.schedulers.openpbs.onhost.layout import HOME, discard_jobs
from pbsreset.schedulers.pbs_family.server import Objects, leads_nowhere, node_states
from pbsreset.toolkit import cold_copy
from pbsreset.toolkit.machine import is_this_host
from pbsreset.toolkit.onhost import files, home
from pbsreset.toolkit.worker import Rejected

PURGE_SECTION = "purge"
"""In the journal from before the daemons stop until they run again.

It lists the server's unset attributes, and has a key `queue NAME KEY` for what a start may lose.
"""

# A starting server gives each of these a default, if it was unset.
_SET_AT_START = """clear_topjob_estimates_enable default_chunk.ncpus eligible_time_enable log_events
    mail_from mailer max_array_size max_concurrent_provision max_job_sequence_id node_fail_requeue
    pbs_license_linger_time pbs_license_max pbs_license_min query_other_jobs resend_term_delay
    resources_default.ncpus resv_enable scheduler_iteration""".split()  # noqa: SIM905
_SIDE_EFFECTS = (
    "purge restarts the daemons, which read their files again; job numbers go on from the next "
    "thousand, and the jobs get no accounting record of their end"
)

_JOB_FOLDERS = ["aux", "checkpoint", "spool", "undelivered", "*_priv/jobs", "*_priv/hooks/tmp"]
_NOT_COPIED = [*(f"{folder}/*" for folder in [*HOME.log_folders, *_JOB_FOLDERS]), *HOME.log_files]


def find_restart_risk(cluster: PbsCluster, daemons: str = "") -> list[str]:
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


class Purging:
    def __init__(self, cluster: PbsCluster, shortcuts: bool) -> None:
        self._cluster, self._shortcuts = cluster, shortcuts
        self._context, self._server = cluster.context, cluster.server
        self._is_done = False

    def check(self) -> None:
        if cause := self._obstacle() or self._cluster.start_obstacle():
            raise Refused(f"cannot purge: {cause}")
        self._cluster.check_restart()
        # Refuse only under auto, which can take another route. An explicit purge gets a warning.
        if self._context.request.strategy == "auto" and (risks := self._risks()):
            raise Refused(risks[0])

    def _risks(self) -> list[str]:
        # The server tells a client on another host only after 10 s. Forcing out a job of a runone
        # group can crash it.
        return (
            find_restart_risk(self._cluster)
            + [
                f"the qsub that waits for job {name} may never hear of its end"
                for name, job in self._server.blocking_jobs().items()
                if not is_this_host(job.get("Submit_Host", "")) or "runone" in job.get("depend", "")
            ][:1]
        )

    def _obstacle(self) -> str | None:
        settings = self._cluster.here.conf
        if settings.values.get("PBS_DATA_SERVICE_HOST"):
            return "the datastore is on another host (PBS_DATA_SERVICE_HOST)"
        if not settings.starts("SERVER"):
            return "the server would not start again, since PBS_START_SERVER is 0"
        if not self._shortcuts:
            return "the server runs on another host"
        return datastore.obstacle(self._cluster)

    def stop(self, release_clients: Callable[[], None]) -> None:
        risks = self._risks() if self._context.request.strategy != "auto" else []
        release_clients()
        nodes.remember_for_restart(self._cluster)
        unset = dict.fromkeys(sorted(set(_SET_AT_START) - self._attributes()))
        self._context.remember(
            {PURGE_SECTION: {"daemons": "running", **unset, **self._settings_lost_at_restart()}}
        )
        for warning in (_SIDE_EFFECTS, *risks):
            self._context.warn(warning)
        self._stop_daemons()

    def _settings_lost_at_restart(self) -> dict[str, str]:
        """The settings of routing queues with no destinations. A starting server loses some."""
        # Imported late, since most resets restart nothing.
        from pbsreset.schedulers.openpbs.configuration import reading

        return {
            f"{section} {key}": value
            for section, queue in reading.objects(self._server, ["queue"]).items()
            for key, value in queue.items()
            if leads_nowhere(queue)
        }

    def _stop_daemons(self) -> None:
        self._cluster.disconnect()
        # Let PostgreSQL write a checkpoint, or it would replay the log of every job it has stored.
        self._cluster.stop(signals={"datastore": signal.SIGINT})

    def purge(self) -> None:
        home = self._cluster.here.home
        # Clear the hosts first: a job that only the server knows is simply deleted by a later run.
        self._cluster.everywhere(discard_jobs)
        datastore.forget_jobs(self._cluster, Path(home, "datastore"))
        # Remove what the server keeps of jobs that were run again: checkpoints, and their output.
        files.empty(f"{home}/server_priv/jobs")
        files.remove(*files.matching(home, ["spool/[0-9]*.OU", "spool/[0-9]*.ER"]))
        self._is_done = True

    def finish_if_interrupted(self) -> None:
        """Finish a purge that was interrupted, before the server starts.

        The server would otherwise load all those jobs, which can take longer than the timeout.
        """
        request = self._context.request
        is_due = PURGE_SECTION in self._context.journal.settings and not self._is_done
        if is_due and not (request.spares_jobs or request.only) and self._is_stopped():
            self._context.warn(f"finishing an interrupted purge first; {_SIDE_EFFECTS}")
            try:
                self._stop_daemons()
                self.purge()
            except (ResetFailed, OSError) as error:
                self._context.warn(f"could not finish it, so the server keeps its jobs: {error}")

    def _is_stopped(self) -> bool:
        has_datastore = os.path.isdir(f"{self._cluster.here.home}/datastore")
        return has_datastore and self._cluster.server_problem() is not None

    def start(self) -> None:
        """Start the daemons if a purge has stopped them, in this run or in one that was killed."""
        journal = self._context.journal
        if PURGE_SECTION in journal.settings:
            self.put_back(journal.settings[PURGE_SECTION])
            journal.forget_settings([PURGE_SECTION])

    def put_back(self, earlier: Mapping[str, str | None]) -> None:
        self._cluster.start_stopped()
        unset = set(earlier) & self._attributes()
        self._server.assign("server", dict.fromkeys(sorted(unset)))
        if names := {name for name in earlier if name.startswith("queue ")}:
            for name in sorted(names - self._settings_lost_at_restart().keys()):
                section, _, key = name.rpartition(" ")
                with suppress(Rejected):
                    self._server.assign(section, {key: earlier[name]})

    def _attributes(self) -> set[str]:
        return {name for values in self._server.status("server").values() for name in values}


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
    if obstacle := datastore.obstacle(cluster) or lost_vnode(cluster):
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
    if context.request.strategy != "restore":
        # Remove the copy's versions of files that the site has deleted, since no live route would
        # bring them back. Only a caller who names `restore` gets them.
        files.remove(*set(home.site_entries(layout.homes[0])) - kept)
    habitat.furnish_mom_home(layout, context.deadline.remaining())
    # Build the other hosts' homes anew. The baseline has their files, which are written later.
    afresh = dict.fromkeys(context.hosts.reachable()[1:], (None, context.deadline.remaining()))
    cluster.each(habitat.rebuild, afresh)


def _in_copy(top: str, paths: Iterable[str]) -> list[str]:
    """The names in a copy of those paths that it could hold."""
    names = (os.path.relpath(path, top) for path in paths)
    return [name for name in names if os.path.dirname(name) not in _JOB_FOLDERS]
