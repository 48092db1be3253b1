"""Joins up the parts of the Torque plugin, and gives a wiped server its queue and nodes."""

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from pbsreset.plugin import (
    Configuration,
    Costs,
    PrivateSetup,
    Refused,
    ResetFailed,
    SchedulerContext,
    SiteFacts,
)
from pbsreset.schedulers.pbs_family.onhost import strays
from pbsreset.schedulers.pbs_family.private import Access
from pbsreset.schedulers.pbs_family.server import tag_variables
from pbsreset.schedulers.torque.daemons import TorqueCluster, find_programs
from pbsreset.schedulers.torque.jobs import TorqueCanary, TorqueJobs
from pbsreset.schedulers.torque.onhost import home_folder
from pbsreset.schedulers.torque.onhost.layout import reinstall, site_files_set_aside
from pbsreset.toolkit.machine import is_this_host
from pbsreset.toolkit.onhost import daemon_control, files

if TYPE_CHECKING:
    from pbsreset.schedulers.torque.configuration import TorqueConfigurator

# The same as the script torque.setup gives a new server.
_QUEUE = {"queue_type": "Execution", "started": "True", "enabled": "True"}
_QUEUE |= {"resources_default.walltime": "1:00:00", "resources_default.nodes": "1"}
_SERVER = {"default_queue": "batch", "keep_completed": "300", "scheduling": "True"}
# A wipe takes under a second, so a restore beats most live routes with a load.
_COSTS = Costs(cancel_running=0.05, cancel_queued=0.005, restore=1.5, rebuild=1.5)
# How long a cold route waits for a server that may be broken.
_ASKING_SECONDS = 2.0


class Torque(TorqueJobs):
    own_programs = strays.OWN_PROGRAMS

    def __init__(self, context: SchedulerContext) -> None:
        found = find_programs(context, home_folder())
        site = SiteFacts(
            version=found.version,
            server=found.server_host,
            home=Path(found.home),
            server_is_here=is_this_host(found.server_host),
            privileged=os.geteuid() == 0,
            job_variable="PBS_JOBID",
            failover=len(found.servers) > 1,
            costs=_COSTS,
        )
        super().__init__(TorqueCluster(context, site, found))
        self._has_stopped = False

    tag_variables = staticmethod(tag_variables)

    def older_than(self, moment: float) -> list[str]:
        return [f"job {job}" for job, created in self.created_at.items() if created < moment]

    def stored_before(self, moment: float) -> list[str]:
        # A job's script is written once, when it is submitted. use_jobs_subdirs adds a level.
        scripts = files.matching(f"{self.site.home}/server_priv/jobs", ["*.SC", "[0-9]/*.SC"])
        return [f"job {Path(one).stem}" for one in scripts if os.lstat(one).st_mtime < moment]

    @staticmethod
    def private(context: SchedulerContext) -> PrivateSetup:
        from pbsreset.schedulers.torque.private import PrivateTorque

        return PrivateTorque(context, Torque)

    def canary(self) -> TorqueCanary:
        return TorqueCanary(self.cluster)

    def make_configurator(self) -> "TorqueConfigurator":
        from pbsreset.schedulers.torque.configuration import TorqueConfigurator

        return TorqueConfigurator(self.cluster)

    def restore_copy(self, file: Path, wanted: Configuration) -> None:
        super().restore_copy(file, wanted)
        self.make_configurator().write_nodes(wanted)

    def stop(self) -> None:
        # Save the nodes for a rollback. A later stop is that of the new home, which is given up.
        if not self._has_stopped:
            configurator = self.make_configurator()
            with suppress(Refused, ResetFailed), self.context.deadline.limited(_ASKING_SECONDS):
                configurator.save_nodes(configurator.objects())
        self._has_stopped = True
        super().stop()

    def rebuild(self) -> None:
        cluster, here, left = self.cluster, self.context.hosts.here, self.context.deadline.remaining
        cluster.nodes = cluster.nodes or {here: True}
        self.context.keep_fact("nodes", list(cluster.nodes))
        processors, layout = cluster.everywhere(reinstall), cluster.here
        if not layout.is_private:
            daemon_control.start(layout, ["trqauthd"], left())
        create = [*layout.daemon("pbs_server").command, "-f", "-t", "create"]
        with site_files_set_aside(layout):
            daemon_control.launch({"pbs_server": create}, layout.environment, left())
            cluster.await_server()
        cluster.server.create("queue", "batch", _QUEUE)
        access = Access.of(layout.home)
        cluster.server.assign("server", access.enforced(_SERVER) if access else _SERVER)
        cluster.disconnect()
        daemon_control.stop(layout, ["pbs_server"], left())
        # Write the nodes into the file: one added to a running server is unusable for 15 s.
        ports = "".join(f" {key}={port}" for key, port in layout.mom_ports().items())
        lines = [
            f"{name} np={processors.get(here if is_here else name, 1)}{ports}\n"
            for name, is_here in cluster.nodes.items()
        ]
        files.write(f"{layout.home}/server_priv/nodes", "".join(lines).encode(), 0o644)
        # Clear the journal's list of nodes, or one that the site deletes later would still be
        # expected.
        self.context.keep_fact("nodes", None)
