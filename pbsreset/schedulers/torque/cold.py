"""Wipes the homes of all hosts, and gives the new server a queue and its nodes."""

from contextlib import suppress

from pbsreset.errors import ResetFailed
from pbsreset.onhost import files
from pbsreset.plugin import Refused, Session
from pbsreset.schedulers.torque.cluster import Cluster
from pbsreset.schedulers.torque.installation import Installation
from pbsreset.schedulers.torque.onhost import daemons, home
from pbsreset.schedulers.torque.server import Server
from pbsreset.system.machine import addresses, is_listened_on

# The same as the script torque.setup gives a new server.
_QUEUE = {
    "queue_type": "Execution",
    "started": "True",
    "enabled": "True",
    "resources_default.walltime": "1:00:00",
    "resources_default.nodes": "1",
}
_SERVER = {"default_queue": "batch", "keep_completed": "300", "scheduling": "True"}
_DESCRIBE_SECONDS = 5.0

_SERVER_PORT = 15001


class Wipe:
    def __init__(
        self, session: Session, installation: Installation, server: Server, cluster: Cluster
    ) -> None:
        self._session = session
        self._found = installation
        self._server = server
        self._cluster = cluster

    def check(self, kept: list[str]) -> None:
        found, everywhere = self._found, self._session.hosts.everywhere
        losses = everywhere(files.would_be_lost, kept, found.home)
        for host, cause in [*everywhere(home.objection, found.home).items(), *losses.items()]:
            if cause:
                raise Refused(f"will not wipe the home on {host}: {cause}")
        for name in ("trqauthd", "pbs_server", "pbs_mom"):
            if not daemons.is_torques(f"{found.sbin}/{name}"):
                raise Refused(f"will not wipe: {found.sbin}/{name} is missing or is not Torque's")
        dead = daemons.troubles(found.home, found.sbin, ["pbs_server"])
        port = int(found.servers[0].partition(":")[2] or _SERVER_PORT)
        if dead.get("pbs_server") == "not running" and is_listened_on(port):
            raise Refused(f"the server would not start again: another program has its port, {port}")
        if not addresses(found.server_host):
            raise Refused(f"the daemons would not start again: {found.server_host} has no address")

    def describe(self) -> str:
        printed = "# The server did not answer.\n"
        with suppress(ResetFailed, OSError), self._session.deadline.limited(_DESCRIBE_SECONDS):
            self._server.attributes("server_state")
            qmgr, environment = self._found.program("bin/qmgr"), self._found.environment
            printed = self._session.command(qmgr, "-c", "print server", environment=environment).out
        texts = self._session.hosts.everywhere(home.describe, self._found.home)
        return printed + "".join(f"\n## {host}\n{text}" for host, text in texts.items())

    def stop(self) -> None:
        self._server.close()
        found, seconds = self._found, self._session.deadline.remaining()
        self._session.hosts.everywhere(
            daemons.stop, found.home, found.sbin, list(daemons.LOGS), seconds
        )

    def log_files(self) -> dict[str, dict[str, str]]:
        return self._session.hosts.everywhere(home.log_files, self._found.home)

    def rebuild(self) -> None:
        session, found, cluster = self._session, self._found, self._cluster
        cluster.nodes = cluster.nodes or {session.hosts.here: True}
        session.note("nodes", list(cluster.nodes))
        processors = session.hosts.everywhere(home.clear, found.home, found.sbin)
        self._create_server()
        # A node added to a running server is unusable for 15 s, unlike one in this file.
        lines = [
            f"{name} np={processors.get(session.hosts.here if is_here else name, 1)}\n"
            for name, is_here in cluster.nodes.items()
        ]
        home.write(f"{found.home}/server_priv/nodes", "".join(lines))

    def _create_server(self) -> None:
        found, deadline = self._found, self._session.deadline
        daemons.start(found.home, found.sbin, "trqauthd", [], deadline.remaining())
        create = ["-f", "-t", "create"]
        daemons.start(found.home, found.sbin, "pbs_server", create, deadline.remaining())
        self._cluster.await_server()
        self._server.create_queue("batch", _QUEUE)
        for name, value in _SERVER.items():
            self._server.assign(name, value)
        self._server.close()
        daemons.stop(found.home, found.sbin, ["pbs_server"], deadline.remaining())
