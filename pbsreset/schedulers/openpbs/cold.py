"""Replaces the homes of all hosts, with new ones or from a saved copy."""

import tempfile
from contextlib import suppress
from pathlib import Path

from pbsreset.plugin import Refused, Session
from pbsreset.schedulers.openpbs import datastore
from pbsreset.schedulers.openpbs.cluster import Cluster
from pbsreset.schedulers.openpbs.onhost import conf, home
from pbsreset.schedulers.openpbs.server import Server

_NOT_COPIED = [
    *(f"{folder}/*" for folder in home.LOG_FOLDERS),
    *(f"{folder}/*" for folder in ("aux", "checkpoint", "spool", "undelivered")),
    "*_priv/jobs/*",
    "*_priv/hooks/tmp/*",
    *home.LOG_FILES,
]


class ColdRoutes:
    def __init__(self, session: Session, server: Server, cluster: Cluster) -> None:
        self._session = session
        self._server = server
        self._cluster = cluster

    def check(self, kept: list[str]) -> None:
        if not conf.load().starts("SERVER"):
            raise Refused("the server would not start again, since PBS_START_SERVER is 0")
        objections = self._session.hosts.everywhere(home.objection, kept)
        for host, objection in objections.items():
            if objection:
                raise Refused(f"will not replace the home on {host}: {objection}")
        if cause := self._cluster.address_problem():
            raise Refused(f"the daemons would not start again: {cause}")

    def stop(self) -> None:
        self._server.close()
        self._session.hosts.everywhere(home.stop_everything, self._session.deadline.remaining())

    def rebuild(self) -> None:
        session = self._session
        with suppress(FileNotFoundError):
            user = Path(conf.load().home, "server_priv", "db_user").read_text().strip()
            session.note("datastore user", session.noted("datastore user") or user)
        nodes = {host: {"Mom": host} for host in session.hosts.others}
        session.note("nodes", session.noted("nodes") or self._cluster.other_nodes or nodes)
        session.hosts.everywhere(
            home.rebuild, session.noted("datastore user"), session.deadline.remaining()
        )

    def create_nodes_again(self) -> list[str]:
        """Habitat creates only this host's."""
        wanted = self._session.noted("nodes")
        missing = sorted(wanted.keys() - self._cluster.nodes().keys()) if wanted else []
        for name in missing:
            changes = [(key, "=", value) for key, value in wanted[name].items()]
            self._server.manage("create", "node", name, changes)
        return [f"created node {name} again" for name in missing]

    def can_copy(self) -> bool:
        """Not if a part of the home, other than logs, lies behind a link."""
        folder = Path(conf.load().home)
        links = {path for path in folder.iterdir() if path.is_symlink() and path.is_dir()}
        logs = {path for pattern in home.LOG_FOLDERS for path in folder.glob(pattern)}
        return links <= logs and not home.objection([])

    def save_copy(self, file: Path) -> None:
        excluded = [f"--exclude=./{pattern}" for pattern in _NOT_COPIED]
        tar = ["tar", "--anchored", "--no-wildcards-match-slash", *excluded, "--file", str(file)]
        with tempfile.TemporaryDirectory(prefix="pbsreset-") as folder:
            Path(folder).chmod(0o711)
            datastore.copy_without_jobs(self._session, Path(folder))
            self._session.command(*tar, "--create", "-C", folder, "./datastore")
        # It exits with 1 when a daemon wrote to a folder meanwhile, which does no harm.
        rest = ["--append", "--exclude=./datastore", "-C", conf.load().home, "."]
        if (result := self._session.command(*tar, *rest, check=False)).code not in (0, 1):
            raise OSError(f"could not copy the home: {result.err.strip()}")

    def restore_copy(self, file: Path) -> None:
        session, settings = self._session, conf.load()
        session.note("nodes", None)
        home.clear()
        session.command(
            "tar", "--extract", "--same-permissions", "--file", file, "-C", settings.home
        )
        home.furnish_mom_home(session.deadline.remaining())
        # The other hosts hold nothing but files that the baseline has, so they start afresh.
        others = session.hosts.reachable()[1:]
        session.hosts.each(
            home.rebuild, dict.fromkeys(others, (None, session.deadline.remaining()))
        )
