"""Joins up the parts of the Torque plugin, and gives a wiped server its queue and nodes."""

import os
from contextlib import suppress
from pathlib import Path

from pbsreset.plugin import Job, PrivateSetup, ResetFailed, SchedulerContext, SiteFacts
from pbsreset.schedulers.torque import home, programs
from pbsreset.schedulers.torque.canary import TorqueCanary
from pbsreset.schedulers.torque.cluster import TorqueCluster
from pbsreset.schedulers.torque.onhost import defaults
from pbsreset.schedulers.torque.removal import Removal
from pbsreset.toolkit.configuration import dump, file_sections
from pbsreset.toolkit.machine import is_this_host
from pbsreset.toolkit.onhost import files, launching, supervisor
from pbsreset.toolkit.scheduler import DescribedScheduler

# The same as the script torque.setup gives a new server.
_QUEUE = {"queue_type": "Execution", "started": "True", "enabled": "True"}
_QUEUE |= {"resources_default.walltime": "1:00:00", "resources_default.nodes": "1"}
_SERVER = {"default_queue": "batch", "keep_completed": "300", "scheduling": "True"}
_DESCRIBE_SECONDS = 5.0


class Torque(DescribedScheduler):
    cluster: TorqueCluster
    jobs: Removal

    def __init__(self, context: SchedulerContext) -> None:
        found = programs.find(context, home())
        site = SiteFacts(
            version=found.version,
            server=found.server_host,
            home=Path(found.home),
            server_is_here=is_this_host(found.server_host),
            privileged=os.geteuid() == 0,
            job_variable="PBS_JOBID",
            failover=len(found.servers) > 1,
        )
        cluster = TorqueCluster(context, site, found)
        super().__init__(site, cluster, Removal(cluster))

    def list_jobs(self) -> list[Job]:
        return self.jobs.list_jobs()

    @staticmethod
    def private(context: SchedulerContext) -> PrivateSetup:
        from pbsreset.schedulers.torque.private import PrivateTorque

        return PrivateTorque(context)

    def canary(self) -> TorqueCanary:
        return TorqueCanary(self.cluster)

    def describe(self) -> str:
        printed, found = "# The server did not answer.\n", self.cluster.programs
        with suppress(ResetFailed, OSError), self.context.deadline.limited(_DESCRIBE_SECONDS):
            self.cluster.ping()
            qmgr = [found.program("bin/qmgr"), "-c", "print server"]
            printed = self.context.command(*qmgr, environment=found.environment).out
        return printed + dump(file_sections(self.cluster.everywhere(defaults.configuration)))

    def rebuild(self) -> None:
        cluster, here, left = self.cluster, self.context.hosts.here, self.context.deadline.remaining
        cluster.nodes = cluster.nodes or {here: True}
        self.context.keep_fact("nodes", list(cluster.nodes))
        processors, layout = cluster.everywhere(defaults.reinstall), cluster.here
        if not layout.is_private:
            supervisor.start(layout, ["trqauthd"], left())
        create = [*layout.daemon("pbs_server").command, "-f", "-t", "create"]
        launching.launch({"pbs_server": create}, layout.environment, left())
        cluster.await_server()
        cluster.server.create("queue", "batch", _QUEUE)
        cluster.server.assign("server", _SERVER)
        cluster.disconnect()
        supervisor.stop(layout, ["pbs_server"], left())
        # Write the nodes into the file: one added to a running server is unusable for 15 s.
        ports = "".join(f" {key}={port}" for key, port in layout.mom_ports().items())
        lines = [
            f"{name} np={processors.get(here if is_here else name, 1)}{ports}\n"
            for name, is_here in cluster.nodes.items()
        ]
        files.write(f"{layout.home}/server_priv/nodes", "".join(lines).encode(), 0o644)
        # Forget them, or a node that its site deletes later would still be asked for.
        self.context.keep_fact("nodes", None)
