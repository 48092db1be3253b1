"""Torque's programs, hosts and nodes, and what its server says of their health.

PBS has programs of the same names, so none is run until it is known to be Torque's.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pbsreset.plugin import Problem, Refused, ResetFailed, SchedulerContext, SiteFacts
from pbsreset.schedulers.pbs_family.server import (
    NO_NODE,
    Server,
    former_node,
    is_former_name,
    is_retired,
    is_unusable,
)
from pbsreset.schedulers.torque.onhost.layout import LAUNCHERS, TorqueLayout, is_torques
from pbsreset.toolkit import machine
from pbsreset.toolkit.cluster import Cluster
from pbsreset.toolkit.onhost import files, procfs
from pbsreset.toolkit.onhost.census import Census

_USUAL_FOLDERS = ["/usr/local/bin", "/usr/bin", "/opt/torque/bin"]
_LIBRARY = "libtorque.so.2"

_NO_SUCH_JOB, _NO_NODES = 15001, 15066
_SERVER_PORT = 15001
_MOM_SECONDS = 5.0
# Several times as many as the largest clusters have.
_MOST_NODES = 200_000


@dataclass(frozen=True)
class Programs:
    home: str
    prefix: Path
    version: str
    servers: list[str]
    """HOST or HOST:PORT. More than one make a failover pair."""

    @property
    def server_host(self) -> str:
        return self.servers[0].partition(":")[0]

    @property
    def library(self) -> str:
        """Its path beside the programs, or else its bare name for the loader to look up."""
        beside = [self.prefix / folder / _LIBRARY for folder in ("lib64", "lib")]
        return next((str(path) for path in beside if path.exists()), _LIBRARY)

    @property
    def environment(self) -> dict[str, str]:
        """Overrides the caller's PBS_DEFAULT, which must not steer a reset to another server."""
        return {"PBS_DEFAULT": ",".join(self.servers)}

    def program(self, name: str) -> str:
        """NAME is relative to the prefix, as in bin/qsub."""
        if not is_torques(str(self.prefix / name)):
            raise OSError(f"{self.prefix / name} is missing or is not Torque's")
        launcher = Path(self.home + LAUNCHERS, Path(name).name)
        return str(launcher if launcher.exists() else self.prefix / name)


def parse_server_name(text: str) -> list[str]:
    return re.findall(r"[^\s,]+", text.removeprefix("\ufeff"))


def _is_same(one: str, other: str) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)


def find_programs(context: SchedulerContext, home: str) -> Programs:
    name_file = Path(home, "server_name")
    try:
        servers = parse_server_name(name_file.read_text(errors="replace"))
    except OSError as error:
        raise Refused(
            f"cannot read {name_file} ({error.strerror}); "
            "if Torque's home is elsewhere, name it in PBS_SERVER_HOME"
        ) from None
    if not servers or not all(re.fullmatch(r"\w[\w.-]*(:\d+)?", one) for one in servers):
        raise Refused(f"{name_file} must hold the host name of Torque's server, and nothing else")
    folders = [folder for folder in os.get_exec_path() + _USUAL_FOLDERS if os.path.isabs(folder)]
    strangers = []
    for qstat in dict.fromkeys(Path(folder, "qstat").resolve() for folder in folders):
        if not is_torques(str(qstat)):
            strangers += [f"{qstat} is not Torque's"] if qstat.exists() else []
            continue
        said = context.query(qstat, "--about", check=False)
        about = dict(re.findall(r"(HomeDir|Version):\s+(\S+)", said.out + said.err))
        if "Version" not in about or "HomeDir" not in about:
            strangers.append(f"{qstat} does not run: {said.err.strip()}")
        elif not (os.path.isdir(home + LAUNCHERS) or _is_same(about["HomeDir"], home)):
            strangers.append(f"{qstat} is built for {about['HomeDir']}")
        else:
            return Programs(os.path.realpath(home), qstat.parents[1], about["Version"], servers)
    raise Refused(
        "; ".join([f"found no commands of the Torque in {home}", *strangers])
        + "; put their folder on PATH"
    )


def parse_nodes(text: str) -> list[str]:
    """The host names in server_priv/nodes, where node[1-3] stands for three."""
    names: list[str] = []
    for word in re.findall(r"^[ \t]*(\w[\w.\[\]-]*)", text.removeprefix("\ufeff"), re.M):
        if span := re.fullmatch(r"(.{0,255})\[(\d{1,18})-(\d{1,18})\](.{0,255})", word):
            head, first, last, tail = span.groups()
            numbers = range(int(first), int(last) + 1)
            if len(names) + len(numbers) > _MOST_NODES:
                raise Refused(f"server_priv/nodes names more than {_MOST_NODES:,} nodes")
            names += [f"{head}{number:0{len(first)}}{tail}" for number in numbers]
        else:
            names.append(word)
    return names


class TorqueCluster(Cluster[TorqueLayout]):
    layout = TorqueLayout
    server_daemons = ("pbs_server", "trqauthd")
    # A MoM whose first report fails is slow to try again.
    server_starts_first = True

    def __init__(self, context: SchedulerContext, site: SiteFacts, programs: Programs) -> None:
        super().__init__(context)
        self.site, self.programs, self._sbin = site, programs, f"{programs.prefix}/sbin"
        self.server = Server(
            context,
            f"{__package__}.libtorque:Library",
            [programs.library, ",".join(programs.servers)],
            lambda: os.environ | programs.environment,
            self.server_problem,
        )
        self.server.none_found = (_NO_SUCH_JOB, _NO_NODES)
        self.nodes: dict[str, bool] = {}
        """Each node that is in use, and whether it is this host. `other_hosts` fills it in."""

    def other_hosts(self) -> list[str]:
        # Prefer the journal's list, since a wipe that was interrupted has emptied the server's.
        names = self.context.fact("nodes", list[str]) or self.nodes or self._listed_nodes()
        names = [self.context.hosts.here if self._is_former_name(one) else one for one in names]
        self.nodes = {name: machine.is_this_host(name) for name in names}
        return sorted(name for name, is_here in self.nodes.items() if not is_here)

    def _is_former_name(self, host: str) -> bool:
        """Our MoM logs only its server's name, which is this host's if the server is here."""
        mom_logs = f"{self.programs.home}/mom_logs"
        return self.site.server_is_here and is_former_name(host, mom_logs, "mom_server_add;server ")

    def _listed_nodes(self) -> list[str]:
        with suppress(ResetFailed):
            listed = self.server.status("node", attributes=["state", "jobs"])
            return [name for name, node in listed.items() if not is_retired(node)]
        with suppress(OSError):
            return parse_nodes(files.text(f"{self.programs.home}/server_priv/nodes"))
        return []

    def replace_nodes(self, names: list[str]) -> None:
        """Take these for the nodes from now on, since their file has been rewritten."""
        self.nodes = {name: machine.is_this_host(name) for name in names}
        self.context.keep_fact("nodes", None)

    def layout_arguments(self, host: str) -> Sequence[object]:
        is_here, roles = host == self.context.hosts.here, ["trqauthd"]
        roles += ["pbs_server", "pbs_sched"] if is_here and self.site.server_is_here else []
        roles += ["pbs_mom"] if not is_here or any(self.nodes.values()) else []
        return self.programs.home, self._sbin, roles

    def ping(self) -> None:
        self.server.attribute("server_state")

    def disconnect(self) -> None:
        self.server.close()

    def problems_seen_by_server(self) -> Iterator[Problem]:
        nodes = self.server.status("node", attributes=["state", "note"])
        if not nodes:
            yield NO_NODE
        for name, node in nodes.items():
            if is_unusable(node) and self._is_former_name(name):
                yield former_node(name)
            elif is_unusable(node):
                message = f"{node['state']} ({node.get('note', 'its pbs_mom has not reported')})"
                daemon = "pbs_mom" if self.nodes.get(name) else "pbs_server"
                yield self.passing(f"node {name}", message, daemon)
            elif self.nodes.get(name) and self.site.privileged:
                yield from self._ask_mom(name)

    def _ask_mom(self, node: str) -> Iterator[Problem]:
        """Ask a running MoM directly, since the server takes minutes to miss one that hangs."""
        try:
            if "pbs_mom" not in Census(self.here).problems():
                with self.context.deadline.limited(_MOM_SECONDS):
                    momctl = self.programs.program("sbin/momctl")
                    self.context.query(momctl, "-h", node, "-q", "version")
        except ResetFailed as error:
            yield self.passing("pbs_mom", f"no answer: {error}")

    def start_obstacle(self) -> str | None:
        host, _, port = self.programs.servers[0].partition(":")
        is_dead = self.site.server_is_here and not Census(self.here).main("pbs_server")
        if is_dead and procfs.is_listened_on(int(port or _SERVER_PORT)):
            return f"another program has the server's port, {port or _SERVER_PORT}"
        return None if machine.addresses(host) else f"{host} has no address"
