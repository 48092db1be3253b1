"""Drops all jobs and reservations from the datastore, while the daemons are stopped."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from pbsreset.plugin import Refused, ResetFailed
from pbsreset.schedulers.openpbs import datastore, nodes, restart_risks
from pbsreset.schedulers.openpbs.cluster import PbsCluster
from pbsreset.schedulers.openpbs.onhost.layout import discard_jobs
from pbsreset.schedulers.pbs_family.server import leads_nowhere
from pbsreset.toolkit.machine import is_this_host
from pbsreset.toolkit.onhost import files
from pbsreset.toolkit.worker import Rejected

SECTION = "purge"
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
            restart_risks.find(self._cluster)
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
        self._context.remember({SECTION: {"daemons": "running", **unset, **self._fragile()}})
        for warning in (_SIDE_EFFECTS, *risks):
            self._context.warn(warning)
        self._stop_daemons()

    def _fragile(self) -> dict[str, str]:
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
        """Do not have the server load all those jobs, which can take longer than a reset may."""
        request = self._context.request
        is_due = SECTION in self._context.journal.settings and not self._is_done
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
        """If a purge has stopped them, in this run or in one that was killed."""
        journal = self._context.journal
        if SECTION in journal.settings:
            self.put_back(journal.settings[SECTION])
            journal.forget_settings([SECTION])

    def put_back(self, earlier: Mapping[str, str | None]) -> None:
        self._cluster.start_stopped()
        unset = set(earlier) & self._attributes()
        self._server.assign("server", dict.fromkeys(sorted(unset)))
        if names := {name for name in earlier if name.startswith("queue ")}:
            for name in sorted(names - self._fragile().keys()):
                section, _, key = name.rpartition(" ")
                with suppress(Rejected):
                    self._server.assign(section, {key: earlier[name]})

    def _attributes(self) -> set[str]:
        return {name for values in self._server.status("server").values() for name in values}
