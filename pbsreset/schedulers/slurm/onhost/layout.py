"""Slurm's daemons and folders on one host."""

import glob
import os
import re
from typing import Dict, List, Optional

from pbsreset.schedulers.slurm.onhost.conf import Conf
from pbsreset.toolkit.onhost import files, processes
from pbsreset.toolkit.onhost.census import pid_in
from pbsreset.toolkit.onhost.layout import Daemon, Home, Layout
from pbsreset.toolkit.onhost.processes import Process

CONTROLLER, SLURMD, MUNGED = "slurmctld", "slurmd", "munged"
OWN_MUNGE_FOLDER = "munge"
"""Beside slurm.conf. Only a munged that has its socket there is Slurm's own, and ours to stop."""
_OF_A_STEP = re.compile(r"(?P<node>.+)_(?P<job>\d+)\.\d+(\.\d+|\.xml)?|job(?P<folder>\d{5,})")
_SAVED_STATE = [
    *(f"{kind}_state*" for kind in ("assoc_mgr", "fed_mgr", "front_end", "job", "node", "part")),
    *("resv_state*", "trigger_state*", "assoc_usage*", "qos_usage*", "clustername", "hash.[0-9]"),
    *("last_config_lite*", "last_tres*", "priority_last_decay_ran*"),
]


class SlurmLayout(Layout):
    """Where one host has several nodes, each has a daemon named 'slurmd NODE'."""

    process_names = (CONTROLLER, SLURMD, MUNGED)
    job_supervisors = ("slurmstepd",)
    job_variable = "SLURM_JOB_ID"
    home_name = "Slurm's folder"

    def __init__(
        self, path: str, is_usual: bool, sbin: str, has_controller: bool, nodes: List[str]
    ) -> None:
        """`is_usual` says whether programs that are given no file read this one."""
        conf = self.conf = Conf(path)
        self._is_usual, self._sbin, self.nodes = is_usual, sbin, nodes
        self._slurmds = {f"{SLURMD} {node}" if nodes[1:] else SLURMD: node for node in nodes}
        self.state = conf["StateSaveLocation"] if has_controller else None
        self.spools = sorted({conf.for_node("SlurmdSpoolDir", node) for node in nodes})
        self.munge = os.path.join(conf.folder, OWN_MUNGE_FOLDER)
        self.has_munged = f"socket={self.munge}/socket" in conf["AuthInfo"].split(",")
        self._daemons = [MUNGED] * self.has_munged + [CONTROLLER] * has_controller
        self._daemons += self._slurmds
        self.programs = [self.daemon(name).command[0] for name in self._daemons]
        # A daemon dumps core beside its log. Treat that folder as Slurm's only if its name says so.
        beside_logs = {os.path.dirname(self.daemon(name).log) for name in self._daemons}
        beside_logs = {one for one in beside_logs if "slurm" in one and os.path.isdir(one)}
        folders = dict.fromkeys([*filter(None, [self.state]), *self.spools, *sorted(beside_logs)])
        self.homes = [
            Home(one, can_be_made=True, core_files=["core*"], archive_prefix=_prefix(one))
            for one in folders
        ]
        if self.state:
            self.homes[0] = self.homes[0]._replace(set_aside=True, own_names=_SAVED_STATE)
        self.user = None if conf["SlurmdUser"] == "root" else conf["SlurmdUser"]
        kept = os.environ.keys() & {"PATH", "LD_LIBRARY_PATH"}
        self.environment = {**{name: os.environ[name] for name in kept}, "SLURM_CONF": path}

    def expected(self, everyone: Dict[int, Process]) -> List[str]:
        return self._daemons

    def daemon(self, name: str) -> Daemon:
        conf = self.conf
        if name == MUNGED:
            parts = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
            options = [f"--{option}={self.munge}/{file}" for option, file in parts.items()]
            log = f"{self.munge}/munged.log"
            # Without --force it objects to a socket that other users cannot reach.
            command = [self._program(MUNGED), "--force", f"--log-file={log}", *options]
            return Daemon(command, log=log, pid_file=f"{self.munge}/pid")
        if name == CONTROLLER:
            # With -R it also takes back the partitions and nodes as scontrol had left them.
            return Daemon(
                [self._program(CONTROLLER), "-R"],
                log=conf["SlurmctldLogFile"],
                pid_file=conf["SlurmctldPidFile"],
                options="cdDf:iL:n:rRsv",
                one_time_options="cDirR",
                changes_user=True,
            )
        node = self._slurmds.get(name, "")
        return Daemon(
            [self._program(SLURMD), "-N", node],
            log=conf.for_node("SlurmdLogFile", node),
            pid_file=conf.for_node("SlurmdPidFile", node),
            options="bcd:Df:L:Mn:N:sv",
            one_time_options="bcD",
        )

    def _program(self, name: str) -> str:
        places = [f"{folder}/{name}" for folder in (self._sbin, "/usr/sbin", "/usr/local/sbin")]
        return next(filter(os.path.exists, places), places[0])

    def unreadable_name(self, process: Process) -> Optional[str]:
        name = process.name
        if name == SLURMD and self.nodes[1:]:
            name += f" {processes.option(process.pid, '-N')}"
        return name if name in self._daemons else None

    def identify(self, process: Process) -> Optional[str]:
        name, pid = self.unreadable_name(process), process.pid
        if name is None or name == MUNGED:
            return name if f"--socket={self.munge}/socket" in processes.arguments(pid) else None
        environment = processes.raw_environment(pid)
        named = processes.option(pid, "-f") or processes.variable(environment, "SLURM_CONF")
        if named and os.path.isabs(named):
            is_ours = self.is_our_file(named)
        else:
            is_ours = pid_in(self.daemon(name).pid_file) == pid
            is_ours = is_ours or (not named and self._is_usual and not processes.is_unreadable(pid))
        return name if is_ours else None

    def is_chosen_by(self, environment: Dict[str, str]) -> bool:
        return self.is_our_file(environment.get("SLURM_CONF"))

    def environment_again(self, earlier: Dict[str, str]) -> Dict[str, str]:
        # Since 23.11 a reconfigured daemon is handed its sockets through such variables.
        handed_over = ("SLURMCTLD_RECONF", "SLURMD_RECONF")
        kept = {name: value for name, value in earlier.items() if not name.startswith(handed_over)}
        return kept if self.is_chosen_by(kept) else {**kept, "SLURM_CONF": self.conf.path}

    def is_our_file(self, named: Optional[str]) -> bool:
        """Whether a program that was given this slurm.conf, or none, uses this cluster."""
        if not named:
            return self._is_usual
        return named == self.conf.path or os.path.realpath(named) == os.path.realpath(
            self.conf.path
        )

    def job_of_file(self, name: str) -> Optional[str]:
        """The job whose step has a socket, script folder or topology of this name in the spool."""
        found = _OF_A_STEP.fullmatch(name)
        if not found or found.group("node") not in (None, "hwloc_topo", *self.nodes):
            return None
        return found.group("job") or found.group("folder").lstrip("0")

    def configuration_files(self) -> List[str]:
        inside = re.escape(os.path.join(self.conf.folder, ""))
        return [re.sub(f"^{inside}", "", path) for path in self.conf.all_files()]

    def path_of(self, name: str) -> str:
        return os.path.join(self.conf.folder, name)

    def other_logs(self) -> Dict[str, str]:
        paths = [self.daemon(name).log for name in self._daemons]
        if self.state:
            paths.append(self.conf["SlurmSchedLogFile"])
            if self.conf["JobCompType"].endswith("filetxt"):
                paths.append(self.conf["JobCompLoc"])
        # The star also finds rotated logs, and those that an interrupted reset was moving.
        found = [
            one
            for folder, name in map(os.path.split, filter(os.path.isabs, paths))
            for one in files.matching(folder, [glob.escape(name), f"{glob.escape(name)}.*"])
            if os.path.isfile(one) and not os.path.islink(one)
        ]
        return {path: _prefix(os.path.dirname(path)) + os.path.basename(path) for path in found}


def _prefix(folder: str) -> str:
    return os.path.basename(folder.rstrip("/")) + "/"


def slurmds(layout: SlurmLayout) -> List[str]:
    return [name for name in layout.expected({}) if name.startswith(SLURMD)]
