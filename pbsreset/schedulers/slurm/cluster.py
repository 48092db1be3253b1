"""The hosts and nodes of a Slurm cluster, and what slurmctld says of their health."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from pbsreset.plugin import (
    Costs,
    Problem,
    ProblemKind,
    Refused,
    ResetFailed,
    SchedulerContext,
    SchedulerError,
    SiteFacts,
)
from pbsreset.schedulers.slurm import runtime
from pbsreset.schedulers.slurm.commands import Commands
from pbsreset.schedulers.slurm.database import OwnDatabase
from pbsreset.schedulers.slurm.onhost import registration
from pbsreset.schedulers.slurm.onhost.conf import USUAL_FILES, Conf, Node, conf_file
from pbsreset.schedulers.slurm.onhost.layout import (
    CONTROLLER,
    MUNGED,
    OWN_MUNGE_FOLDER,
    SLURMD,
    SlurmLayout,
    own_database,
)
from pbsreset.schedulers.slurm.unlisted import UnlistedNodes
from pbsreset.toolkit import machine
from pbsreset.toolkit.cluster import Cluster
from pbsreset.toolkit.onhost import processes, procfs
from pbsreset.toolkit.onhost.census import Census, pid_in
from pbsreset.toolkit.onhost.processes import user_name

if TYPE_CHECKING:
    from pbsreset.schedulers.slurm.accounts.slurmdbd import Slurmdbd
    from pbsreset.toolkit.worker import Worker

_COSTS = Costs(
    cancel_running=0.04,
    cancel_queued=0.002,
    force_running=0.02,
    force_queued=0.002,
    restore=0.8,
    rebuild=0.8,
    fixed=0.1,
    purge=0.8,
)
# A cluster with more nodes is no test bed, and looking up all their names would take minutes.
_MOST_LOOKUPS = 64
_SCRIPTS = ("Epilog", "EpilogSlurmctld", "Prolog", "PrologSlurmctld")


class SlurmCluster(Cluster[SlurmLayout]):
    layout = SlurmLayout
    server_daemons = (CONTROLLER, MUNGED)
    # A slurmd whose first report fails waits a second before the next.
    server_starts_first = True

    def __init__(self, context: SchedulerContext) -> None:
        super().__init__(context)
        try:
            conf = self.conf = Conf(conf_file())
        except OSError as error:
            raise Refused(str(error)) from None
        # Without these, it is not known which cluster this is, nor where its baselines are.
        if conf.missing() and not (conf.controllers and conf.sets("StateSaveLocation")):
            raise Refused(f"{conf.missing()}; put it back")
        if not conf.controllers:
            raise Refused(f"{conf.path} names no SlurmctldHost")
        self.commands = Commands(context, conf)
        self.powered_down: set[str] = set()
        """The nodes that this run has seen powered down on request."""
        self._unused_nodes: dict[str, runtime.Values] | None = None
        self.unlisted = UnlistedNodes(self, context)
        server, address = conf.controller
        server_is_here = machine.is_this_host(address)
        if not server_is_here and machine.is_this_host(server):
            # Judge by the address. Otherwise --server with this host's name would allow resetting
            # another cluster.
            server = address
        folder = own_database(conf) if server_is_here else None
        self.own_database = OwnDatabase(self, Path(folder)) if folder else None
        """A private Slurm's, whose job history a reset empties."""
        me = user_name(os.geteuid())
        self.site = SiteFacts(
            version=self.commands.version(),
            server=server,
            home=Path(conf["StateSaveLocation"]),
            server_is_here=server_is_here,
            privileged=os.geteuid() == 0 or me == conf["SlurmUser"] == conf["SlurmdUser"],
            job_variable=SlurmLayout.job_variable,
            failover=len(conf.controllers) > 1,
            # With no estimate, auto never picks purge, which slurmdbd makes as slow as a cancel.
            costs=replace(_COSTS, purge=0.0) if self.keeps_history else _COSTS,
            wipe_keeps_files=True,
        )

    @property
    def has_database(self) -> bool:
        return self.conf["AccountingStorageType"].endswith("slurmdbd")

    @property
    def keeps_history(self) -> bool:
        """Whether it has a database whose job history is not ours to remove."""
        return self.has_database and not self.own_database

    @cached_property
    def slurmdbd(self) -> Slurmdbd:
        from pbsreset.schedulers.slurm.accounts.slurmdbd import Slurmdbd

        return Slurmdbd(self)

    @property
    def scripts(self) -> list[str]:
        """The settings that name a program for which a job has to wait."""
        return [f"{key}={self.conf[key]}" for key in _SCRIPTS if self.conf[key]]

    def ask(self, name: str, *words: str, check: bool = True) -> str:
        """Run a command that needs slurmctld and munged. Without one, it would try for seconds."""
        if self.site.server_is_here:
            pids = {CONTROLLER: pid_in(self.conf["SlurmctldPidFile"]) or 0}
            if own_munged := pid_in(f"{self.conf.folder}/{OWN_MUNGE_FOLDER}/pid"):
                pids[MUNGED] = own_munged
            if not all(map(_is_awake, pids, pids.values())) and (problem := self.server_problem()):
                raise SchedulerError(f"no answer from the server: {problem}")
        return self.commands.run(name, *words, check=check)

    def scontrol(self, *words: str) -> str:
        return self.ask("scontrol", "--all", "--local", *words)

    def library(self) -> closing[Worker]:
        """A worker that has begun to load Slurm's client library."""
        from pbsreset.toolkit.worker import Worker

        plugins = runtime.controller(self).get("PluginDir", "").split(":")
        places = [Path(folder, "libslurmfull.so") for folder in plugins]
        path = next(filter(Path.exists, places), self.commands.prefix / "lib/libslurm.so")
        merged = {**os.environ, **self.commands.environment}
        worker = Worker(
            self.context,
            "pbsreset.schedulers.slurm.libslurm:Client",
            [str(path), self.site.version],
            lambda: {name: value for name, value in merged.items() if value is not None},
            self.server_problem,
        )
        worker.open()
        return closing(worker)

    def nodes(self) -> dict[str, runtime.Values]:
        """Without the FUTURE ones. The answer that `other_hosts` got is used once more."""
        listed, self._unused_nodes = self._unused_nodes, None
        listed = listed or self._all_nodes()
        return {name: node for name, node in listed.items() if "FUTURE" not in runtime.flags(node)}

    def _all_nodes(self) -> dict[str, runtime.Values]:
        self.unlisted.listed = runtime.parse_nodes(self.scontrol("--future", "show", "node"))
        return self.unlisted.listed

    @cached_property
    def _nodes_by_host(self) -> dict[str, list[str]]:
        in_file = self.conf.nodes()
        names = {node.name for node in in_file}
        unlisted = [one.node for name, one in self.unlisted.awake.items() if name not in names]
        return self._by_host(in_file + unlisted)

    def _by_host(self, nodes: list[Node]) -> dict[str, list[str]]:
        here, found = self.context.hosts.here, dict[str, list[str]]()
        for node in nodes:
            is_here = node.host in (here, here.partition(".")[0], "localhost")
            is_here = is_here or node.address == "127.0.0.1"
            is_here = is_here or (
                len(nodes) <= _MOST_LOOKUPS and machine.is_this_host(node.address)
            )
            found.setdefault(here if is_here else node.host, []).append(node.name)
        return found

    def read_conf_again(self) -> None:
        self.conf = Conf(self.conf.path)
        self.commands = Commands(self.context, self.conf)
        self.unlisted.drop_those_cut_from_the_file()
        vars(self).pop("_nodes_by_host", None)

    def other_hosts(self) -> list[str]:
        self._unused_nodes = None
        try:
            self._unused_nodes = self._all_nodes()
            self.unlisted.take_in_listed()
        except ResetFailed:
            self.unlisted.take_in_saved()
        vars(self).pop("_nodes_by_host", None)
        return sorted(self._nodes_by_host.keys() - {self.context.hosts.here})

    def dormant_hosts(self) -> list[str]:
        return sorted(self._by_host(self.unlisted.dormant()).keys() - {self.context.hosts.here})

    def check_restart(self, names: Sequence[str] | None = None) -> None:
        if names is None and self.conf["MaxNodeCount"]:
            self.unlisted.take_in_running(self.everywhere(registration.running))
            vars(self).pop("_nodes_by_host", None)
        super().check_restart(names)

    def stop_on(
        self, names: Mapping[str, Sequence[str] | None], signals: Mapping[str, int] | None = None
    ) -> None:
        for host, chosen in names.items():
            if chosen is None or any(name.startswith(SLURMD) for name in chosen):
                self.unlisted.note_stopped(self._nodes_by_host.get(host, []))
        super().stop_on(names, signals)

    def layout_arguments(self, host: str) -> Sequence[object]:
        is_usual = self.conf.path in (*USUAL_FILES, f"{self.commands.prefix}/etc/slurm.conf")
        has_controller = host == self.context.hosts.here and self.site.server_is_here
        sbin, nodes = f"{self.commands.prefix}/sbin", self._nodes_by_host.get(host, [])
        options = self.unlisted.slurmd_options(nodes)
        return self.conf.path, is_usual, sbin, has_controller, nodes, options

    def revive(self) -> list[str]:
        done = self.own_database.start() if self.own_database else []
        done += self.slurmdbd.repair() if self.keeps_history else []
        done += super().revive()
        self.unlisted.await_registration()
        return done

    def health(self) -> list[Problem]:
        # An ordinary user can do nothing about slurmdbd, and may not be able to reach it.
        is_asked = self.keeps_history and self.site.privileged
        return [*(self.slurmdbd.problems() if is_asked else ()), *super().health()]

    def ping(self) -> None:
        self.commands.run("scontrol", "ping")

    def problems_seen_by_server(self) -> Iterator[Problem]:
        nodes = self.nodes()
        for name in self.unlisted.missing(nodes):
            yield self.passing(f"node {name}", "its slurmd has not registered again", CONTROLLER)
        for name, node in nodes.items():
            if runtime.is_lost(node) or runtime.has_not_reported(node):
                why = node.get("Reason", "its slurmd has not reported")
                daemon = SLURMD if self.here.nodes == [name] else CONTROLLER
                yield self.passing(f"node {name}", f"{node['State']} ({why})", daemon)
        # One user's reset on a shared cluster leaves such nodes to the site, while any other works.
        is_any_up = runtime.UP in map(runtime.use_of, nodes.values())
        for name, node in () if is_any_up and self.context.request.user else nodes.items():
            if _is_rejected(node):
                advice = "make its line in slurm.conf match `slurmd -C`, and restart the daemons"
            elif runtime.is_out_for_a_fault(node):
                advice = "Slurm took it out of use, and a reset of all jobs undrains it"
            else:
                continue
            message = f"{node['State']} ({node.get('Reason')}); {advice}"
            yield Problem(f"node {name}", message, kind=ProblemKind.NO_NODE)
        # slurmctld may not list the cloud nodes that it can power up.
        if not (nodes or self.conf["ResumeProgram"]):
            message = "there is none, so no job can run; start a slurmd, or add one to slurm.conf"
            yield Problem("nodes", message, passing=True, kind=ProblemKind.NO_NODE)

    def resume_node(self, name: str) -> None:
        """Put a node that is down back into use."""
        try:
            self.scontrol("update", f"nodename={name}", "State=RESUME")
        except SchedulerError:
            # Its slurmd may have reported meanwhile, which with ReturnToService also puts it back.
            if "DOWN" in runtime.flags(self.nodes()[name]):
                raise

    def undrain_nodes(self) -> list[str]:
        """Those that Slurm itself has drained, as after a failed Epilog. Says what was done."""
        done = []
        for name, node in () if self.context.request.user else self.nodes().items():
            # Skip a node that was drained during this reset: `resume` undrains it, with a warning.
            if f"node {name}" in self.context.journal.settings:
                continue
            if runtime.is_out_for_a_fault(node) and not _is_rejected(node):
                change = "State=UNDRAIN" if runtime.use_of(node) == "DRAIN" else "State=RESUME"
                self.scontrol("update", f"nodename={name}", change)
                done.append(f"undrained node {name}, which Slurm had drained ({node['Reason']})")
        return done

    def has_controller(self) -> bool:
        """Whether slurmctld lives on this host, even if frozen."""
        return bool(Census(self.here).main(CONTROLLER))

    def start_obstacle(self) -> str | None:
        port = self.conf["SlurmctldPort"].partition("-")[0]
        is_dead = self.site.server_is_here and not self.has_controller()
        if is_dead and port.isdecimal() and procfs.is_listened_on(int(port)):
            return f"another program has slurmctld's port, {port}"
        return None


def _is_awake(daemon: str, pid: int) -> bool:
    process = processes.read(pid)
    return process is not None and process.name == daemon and process.state not in "Tt"


def _is_rejected(node: runtime.Values) -> bool:
    """Whether its slurmd has reported less than slurm.conf says, and nobody has set it down."""
    return "INVALID_REG" in runtime.flags(node) and "DOWN" not in runtime.flags(node)
