"""Slurm's daemons and folders on one host."""

import glob
import os
import re
from typing import Dict, List, Optional, Sequence

from pbsreset.schedulers.slurm.onhost.conf import Conf
from pbsreset.toolkit.onhost import files, private_tags, processes, short_pauses
from pbsreset.toolkit.onhost.census import pid_in
from pbsreset.toolkit.onhost.layout import Daemon, Home, Layout
from pbsreset.toolkit.onhost.processes import Process
from pbsreset.toolkit.onhost.service_managers import Invocation

CONTROLLER, SLURMD, MUNGED = "slurmctld", "slurmd", "munged"
SLURMDBD, MARIADBD = "slurmdbd", "mariadbd"
OWN_MUNGE_FOLDER = "munge"
"""Beside slurm.conf. Only a munged that has its socket there is Slurm's own, and ours to stop."""
OWN_DATABASE_FOLDER = "database"
"""Beside that folder in a private Slurm with accounting, whose slurmdbd and MariaDB are ours."""
OWN_HOSTS_FILE = "hosts"
"""Beside it too, if the daemons can have namespaces. It is the /etc/hosts of those that do."""
# A small server that never waits for the disk. It still survives being killed.
_MARIADB_OPTIONS = """
    --skip-grant-tables --skip-networking --skip-name-resolve --performance-schema=0
    --innodb-buffer-pool-size=16M --innodb-log-file-size=4M --innodb-log-buffer-size=2M
    --innodb-data-file-path=ibdata1:4M:autoextend --innodb-autoextend-increment=2
    --innodb-temp-data-file-path=ibtmp1:3M:autoextend --innodb-file-per-table=0
    --innodb-flush-log-at-trx-commit=2 --innodb-flush-method=nosync --debug-no-sync
    --innodb-doublewrite=0 --innodb-use-native-aio=0 --innodb-stats-persistent=0
    --innodb-buffer-pool-load-at-startup=0 --innodb-buffer-pool-dump-at-shutdown=0
    --table-open-cache=200 --table-open-cache-instances=1
    --loose-innodb-undo-tablespaces=0 --aria-pagecache-buffer-size=1M --key-buffer-size=64K
"""
_OF_A_STEP = re.compile(r"(?P<node>.+)_(?P<job>\d+)\.\d+(\.\d+|\.xml)?|job(?P<folder>\d{5,})")
# slurmd's options from 22.05 to 26.05, for getopt. Left out are -F, whose value is optional, and
# --systemd, which only a unit passes.
_SLURMD_OPTIONS = "bcd:Df:L:Mn:N:svZ"
_SLURMD_LONG_OPTIONS = [
    *("authinfo=", "ca-cert-file=", "conf=", "conf-server=", "extra=", "instance-id="),
    *("instance-type=", "parameters="),
]
_SAVED_STATE = [
    *(f"{kind}_state*" for kind in ("assoc_mgr", "fed_mgr", "front_end", "job", "node", "part")),
    *("resv_state*", "trigger_state*", "assoc_usage*", "qos_usage*", "clustername", "hash.[0-9]"),
    *("last_config_lite*", "last_tres*", "priority_last_decay_ran*", "dbd.messages"),
]


class SlurmLayout(Layout):
    """Where one host has several nodes, each has a daemon named 'slurmd NODE'."""

    process_names = (CONTROLLER, SLURMD, MUNGED, SLURMDBD, MARIADBD)
    job_supervisors = ("slurmstepd",)
    job_variable = "SLURM_JOB_ID"
    home_name = "Slurm's folder"

    def __init__(
        self,
        path: str,
        is_usual: bool,
        sbin: str,
        has_controller: bool,
        nodes: List[str],
        registrations: Optional[Dict[str, Optional[List[str]]]] = None,
    ) -> None:
        """`is_usual` says whether programs that are given no file read this one.

        `registrations` has, for each dynamic node, options with which a slurmd becomes that node.
        With None, that node's slurmd need not run, and is not started.
        """
        self._registrations = registrations or {}
        conf = self.conf = Conf(path)
        self._is_usual, self._sbin, self.nodes = is_usual, sbin, nodes
        self._slurmds = {f"{SLURMD} {node}" if nodes[1:] else SLURMD: node for node in nodes}
        self.state = conf["StateSaveLocation"] if has_controller else None
        self.spools = sorted({conf.for_node("SlurmdSpoolDir", node) for node in nodes})
        self.munge = os.path.join(conf.folder, OWN_MUNGE_FOLDER)
        self.has_munged = _has_munged(conf)
        self.database = own_database(conf) if has_controller else None
        hosts = os.path.join(conf.folder, OWN_HOSTS_FILE)
        self._hosts_file = hosts if self.has_munged and os.path.exists(hosts) else ""
        self._short_pauses = short_pauses.library_for(path)
        self._daemons = [MUNGED] * self.has_munged + [MARIADBD, SLURMDBD] * bool(self.database)
        self._daemons += [CONTROLLER] * has_controller + list(self._slurmds)
        daemons = [self.daemon(name) for name in self._daemons]
        self.programs = [one.program or one.command[0] for one in daemons]
        # A daemon dumps core beside its log. Treat that folder as Slurm's only if its name says so.
        beside_logs = {os.path.dirname(one.log) for one in daemons} - {self.database or ""}
        beside_logs = {one for one in beside_logs if "slurm" in one and os.path.isdir(one)}
        folders = dict.fromkeys([*filter(None, [self.state]), *self.spools, *sorted(beside_logs)])
        self.homes = [
            Home(one, can_be_made=True, core_files=["core*"], archive_prefix=_prefix(one))
            for one in folders
        ]
        if self.state:
            self.homes[0] = self.homes[0]._replace(set_aside=True, own_names=_SAVED_STATE)
        if self.database:
            self.homes.append(Home(self.database, set_aside=True, own_names=["data"]))
        self.user = None if conf["SlurmdUser"] == "root" else conf["SlurmdUser"]
        kept = os.environ.keys() & {"PATH", "LD_LIBRARY_PATH"}
        self.environment = {**{name: os.environ[name] for name in kept}, "SLURM_CONF": path}

    def expected(self, everyone: Dict[int, Process]) -> List[str]:
        optional = {node for node, options in self._registrations.items() if options is None}
        return [name for name in self._daemons if self._slurmds.get(name) not in optional]

    def daemon(self, name: str) -> Daemon:
        conf = self.conf
        if name == MUNGED:
            parts = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
            options = [f"--{option}={self.munge}/{file}" for option, file in parts.items()]
            log = f"{self.munge}/munged.log"
            # Without --force it objects to a socket that other users cannot reach.
            command = [self._program(MUNGED), "--force", f"--log-file={log}", *options]
            return Daemon(command, log=log, pid_file=f"{self.munge}/pid", is_model=False)
        if name == MARIADBD:
            return self._mariadbd()
        if name == SLURMDBD:
            # It has no setting for the database's socket, but its client library reads this.
            socket = f"MYSQL_UNIX_PORT={self.database}/socket"
            return Daemon(
                [*self._preloading(name), "/usr/bin/env", socket, self._program(SLURMDBD)],
                log=f"{conf.folder}/log/slurmdbd.log",
                pid_file=f"{conf.folder}/slurmdbd.pid",
                program=self._program(SLURMDBD),
                changes_user=True,
                is_model=False,
                host_name="localhost",
                hosts_file=self._hosts_file,
            )
        if name == CONTROLLER:
            # With -R it also takes back the partitions and nodes as scontrol had left them.
            return Daemon(
                [*self._preloading(name), self._program(CONTROLLER), "-R"],
                program=self._program(CONTROLLER),
                log=conf["SlurmctldLogFile"],
                pid_file=conf["SlurmctldPidFile"],
                options="cdDf:iL:n:rRsv",
                one_time_options="cDirR",
                recovery_options=["-R"],
                changes_user=True,
            )
        node = self._slurmds.get(name, "")
        registration = self._registrations.get(node) or []
        # With -F, slurmctld gives the name.
        naming = [] if "-F" in registration else ["-N", node]
        return Daemon(
            [self._program(SLURMD), *naming, *([] if name in self.startups else registration)],
            log=conf.for_node("SlurmdLogFile", node),
            pid_file=conf.for_node("SlurmdPidFile", node),
            options=_SLURMD_OPTIONS,
            long_options=_SLURMD_LONG_OPTIONS,
            one_time_options="bcD",
            host_name="" if node == os.uname().nodename.partition(".")[0] else node,
            hosts_file=self._hosts_file,
        )

    def _mariadbd(self) -> Daemon:
        folder, server = self.database, self._program(MARIADBD)
        places = {
            "datadir": "data",
            "socket": "socket",
            "pid-file": "pid",
            "log-error": "mariadbd.log",
        }
        options = [f"--{option}={folder}/{file}" for option, file in places.items()]
        options += [f"--tmpdir={folder}", f"--user={self.conf['SlurmUser']}"]
        # It cannot put itself in the background.
        in_background = ["/bin/sh", "-c", '"$@" &', "sh"]
        return Daemon(
            [*in_background, server, "--no-defaults", *options, *_MARIADB_OPTIONS.split()],
            log=f"{folder}/mariadbd.log",
            pid_file=f"{folder}/pid",
            stale_files=[f"{folder}/socket"],
            program=server,
            is_model=False,
            changes_user=True,
        )

    def options_again(self, name: str, options: Sequence[str]) -> List[str]:
        future = [word for word in options if name.startswith(SLURMD) and word.startswith("-F")]
        return future + super().options_again(name, [one for one in options if one not in future])

    def _preloading(self, name: str) -> List[str]:
        return short_pauses.prefix(self._short_pauses, self.startups.get(name))

    def _program(self, name: str) -> str:
        return program(self._sbin, name)

    def unreadable_name(self, process: Process) -> Optional[str]:
        name = process.name
        if name == SLURMD and self.nodes[1:]:
            name += " " + options_of(process).get("-N", os.uname().nodename)
        return name if name in self._daemons else None

    def identify(self, process: Process) -> Optional[str]:
        name, pid = self.unreadable_name(process), process.pid
        if name is None or name in (MUNGED, MARIADBD):
            folder = self.munge if name == MUNGED else self.database
            return name if f"--socket={folder}/socket" in processes.arguments(pid) else None
        return name if self.uses_our_file(process, self.daemon(name).pid_file) else None

    def uses_our_file(self, daemon: Process, pid_file: str) -> bool:
        pid, environment = daemon.pid, processes.raw_environment(daemon.pid)
        named = processes.option(pid, "-f") or processes.variable(environment, "SLURM_CONF")
        if named and os.path.isabs(named):
            return self.is_our_file(named)
        is_by_default = not named and self._is_usual and not processes.is_unreadable(pid)
        return is_by_default or pid_in(pid_file) == pid

    def is_chosen_by(self, environment: Dict[str, str]) -> bool:
        return self.is_our_file(environment.get("SLURM_CONF"))

    def is_started_by(self, name: str, invocation: Invocation) -> bool:
        program = name.partition(" ")[0]
        if program not in (CONTROLLER, SLURMD):
            # The machine's munged, slurmdbd or database is not that of a private Slurm.
            return any(self.conf.folder in word for word in invocation.arguments)
        user = self.conf["SlurmUser" if name == CONTROLLER else "SlurmdUser"]
        return (
            self.is_our_file(invocation.option("-f") or invocation.environment.get("SLURM_CONF"))
            and invocation.user in ("", "root", user)
            and name in (program, f"{SLURMD} {invocation.option('-N')}")
        )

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

    def users_of_folders(self) -> Dict[str, str]:
        return {self.state: self.conf["SlurmUser"]} if self.state else {}

    def munge_socket(self) -> Optional[str]:
        if self.has_munged or self.conf["AuthType"].lower() not in ("", "auth/munge"):
            return None
        # AuthInfo is socket=PATH, or in its older form the bare path.
        named = re.search(r"(?:^|socket=)(/[^,]*)", self.conf["AuthInfo"])
        return named.group(1) if named else ""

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


def program(sbin: str, name: str) -> str:
    """Where a daemon's program is, or else where it should be."""
    folders = (sbin, "/usr/sbin", "/usr/local/sbin", "/usr/libexec")
    places = [f"{folder}/{name}" for folder in folders]
    return next(filter(os.path.exists, places), places[0])


def _has_munged(conf: Conf) -> bool:
    return f"socket={conf.folder}/{OWN_MUNGE_FOLDER}/socket" in conf["AuthInfo"].split(",")


def own_database(conf: Conf) -> Optional[str]:
    """The folder of a private Slurm's database. No other database is ever ours to touch."""
    folder = os.path.join(conf.folder, OWN_DATABASE_FOLDER)
    is_private = _has_munged(conf) and private_tags.tag_of(folder)
    return folder if is_private and os.path.isdir(folder) else None


def options_of(slurmd: Process) -> Dict[str, str]:
    """Empty if they cannot be understood."""
    import getopt  # Imported late: a host with one node that slurm.conf lists does not need it.

    words = [word for word in processes.arguments(slurmd.pid)[1:] if not word.startswith("-F")]
    try:
        pairs, _ = getopt.gnu_getopt(words, _SLURMD_OPTIONS, [*_SLURMD_LONG_OPTIONS, "systemd"])
    except getopt.GetoptError:
        return {}
    return dict(pairs)


def _prefix(folder: str) -> str:
    return os.path.basename(folder.rstrip("/")) + "/"


def slurmds(layout: SlurmLayout) -> List[str]:
    return [name for name in layout.expected({}) if name.startswith(SLURMD)]
