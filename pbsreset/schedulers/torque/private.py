"""Sets up a private Torque, and the trqauthd that all private Torques may have to share."""

from __future__ import annotations

import json
import os
import re
import resource
import shlex
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

from pbsreset.plugin import PrivatePlace, Refused, SchedulerContext
from pbsreset.schedulers.pbs_family.private import COMMANDS, VARIABLES, Access
from pbsreset.schedulers.torque.configuration import TorqueConfigurator
from pbsreset.schedulers.torque.daemons import TorqueCluster
from pbsreset.schedulers.torque.onhost.layout import LAUNCHERS, NODE_PORTS, OWN_SCHEDULER
from pbsreset.toolkit import locks, machine
from pbsreset.toolkit.onhost import daemon_control, files, killing, processes, procfs
from pbsreset.toolkit.onhost.marks import Mark

# A lower bound on the memory that pbs_mom locks.
_LOCKED_BYTES = 16 << 20
# Torque has no program that makes a home. These are the folders of a new one, by their modes.
_FOLDERS = {
    0o755: "aux job_logs mom_logs sched_logs server_logs",
    0o751: "mom_priv mom_priv/jobs",
    0o750: "sched_priv sched_priv/accounting server_priv "
    + " ".join(
        f"server_priv/{name}"
        for name in (
            *("accounting", "acl_groups", "acl_hosts", "acl_svr", "acl_users", "arrays"),
            *("credentials", "disallowed_types", "hostlist", "jobs", "queues"),
            *(f"{kind}/{digit}" for kind in ("arrays", "jobs") for digit in range(10)),
        )
    ),
    0o1777: "checkpoint spool undelivered",
}

_AUTHD_SOCKET = "/tmp/trqauthd-unix"
# This variable in a trqauthd's environment shows that pbsreset started it.
_AUTHD_TAG = ("PBSRESET_SHARED", "trqauthd")
_AUTHD_SECONDS = 30.0


class _Torque(Protocol):
    """What the set-up needs of the plugin's own class, which imports this module."""

    cluster: TorqueCluster

    def rebuild(self) -> None: ...
    def start(self) -> None: ...
    def close(self) -> None: ...


class PrivateTorque:
    needs_root = True
    has_standard_places = True
    variables = VARIABLES
    commands: Sequence[str] = (*COMMANDS, "qchkpt")
    shared_processes = ("trqauthd",)

    def __init__(
        self, context: SchedulerContext, open_torque: Callable[[SchedulerContext], _Torque]
    ) -> None:
        self._context, self._open_torque = context, open_torque
        usual = ["/usr/local", "/usr", "/opt/torque"]
        self._prefix = machine.prefix_of("Torque", "sbin/trqauthd", [], usual)

    def environment(self, place: PrivatePlace) -> dict[str, str]:
        path = machine.path_with(self._prefix)
        if place.hosts:
            return {"PATH": path, "PBS_SERVER_HOME": str(self._built_in_home())}
        home = place.folder / "torque"
        return {
            "PATH": f"{home}{LAUNCHERS}{os.pathsep}{path}",
            "PBS_SERVER_HOME": str(home),
            "PBS_DEFAULT": f"{socket.gethostname()}:{place.ports[0]}",
        }

    def standard_files(self, place: PrivatePlace) -> dict[Path, Path]:
        own = place.folder / "torque/server_name"
        return {} if place.hosts else {self._built_in_home() / "server_name": own}

    def start(self, place: PrivatePlace) -> None:
        _check_memory_can_be_locked()
        home = Path(os.environ["PBS_SERVER_HOME"])
        if place.hosts:
            # This is the isolated host's own copy.
            files.remove(f"{home}.pbsreset", *([str(home)] if home.is_symlink() else []))
        else:
            self._write_launchers(home, place.ports)
            Access.save_for(place)
            _join_shared_authd(self._context, self._prefix, self._built_in_home(), place)
        server = place.hosts[0] if place.hosts else os.environ["PBS_DEFAULT"]
        _make_home(home, server)
        if place.is_execution_host:
            # The server's host starts this one's MoM, along with its own daemons.
            return
        with closing(self._open_torque(self._context)) as torque:
            self._await_other_homes(home, place)
            torque.cluster.replace_nodes(list(place.hosts))
            torque.rebuild()
            torque.start()
            if not place.hosts:
                numbering = {"next_job_number": str(place.first_job_number)}
                torque.cluster.server.assign("server", numbering)

    def _await_other_homes(self, home: Path, place: PrivatePlace) -> None:
        hosts, ours = self._context.hosts, files.text(f"{home}/pbs_environment")
        hosts.include(place.hosts[1:])
        for _ in self._context.deadline.poll("the other hosts' homes"):
            if {*hosts.everywhere(files.text, f"{home}/pbs_environment").values()} == {ours}:
                return

    def set_cpus(self, count: int) -> None:
        with closing(self._open_torque(self._context)) as torque:
            for node in torque.cluster.server.status("node", attributes=["state"]):
                torque.cluster.server.assign(f"node {node}", {"np": str(count)})
            configurator = TorqueConfigurator(torque.cluster)
            configurator.save_nodes(configurator.objects())

    def submission(self, script: Path) -> tuple[list[str], str]:
        words = ["qsub", "-S", "/bin/sh", "-o", os.devnull, "-e", os.devnull]
        return words, shlex.join(["exec", "/bin/sh", str(script)]) + "\n"

    def clean_up(self, place: PrivatePlace) -> None:
        if not place.hosts:
            _leave_shared_authd(place)

    def _built_in_home(self) -> Path:
        said = self._context.query(self._prefix / "bin/qstat", "--about", check=False)
        if not (found := re.search(r"HomeDir:\s+(/\S+)", said.out + said.err)):
            raise Refused(f"{self._prefix}/bin/qstat does not run: {said.err.strip()}")
        return Path(found[1])

    def _write_launchers(self, home: Path, ports: tuple[int, ...]) -> None:
        """They come first on PATH, so that a test which runs one reaches this Torque too."""
        server, scheduler, mom, manager = ports[:4]
        settings = (
            f"PBS_BATCH_SERVICE_PORT={server} PBS_SCHEDULER_SERVICE_PORT={scheduler} "
            f"PBS_MOM_SERVICE_PORT={mom} PBS_MANAGER_SERVICE_PORT={manager} "
            f"PBS_DEFAULT={shlex.quote(os.environ['PBS_DEFAULT'])}"
        )
        options: dict[str, list[object]] = {
            "pbs_server": ["-d", home],
            "pbs_mom": ["-d", home],
            "pbs_sched": ["-d", home, "-S", scheduler, "-R", manager],
            "momctl": ["-p", manager],
        }
        folder = Path(f"{home}{LAUNCHERS}")
        folder.mkdir()
        for name, words in options.items():
            program, first = self._prefix / "sbin" / name, ""
            if name == "pbs_sched":
                program = self._relocated(program, folder / OWN_SCHEDULER)
                first = f"cd {shlex.quote(f'{home}/sched_priv')} || exit\n"
            command = shlex.join(map(str, [program, *words]))
            (folder / name).write_text(f'#!/bin/sh\n{first}{settings} exec {command} "$@"\n')
            (folder / name).chmod(0o755)
        (folder / NODE_PORTS).write_text(f"{mom} {manager}\n")

    def _relocated(self, scheduler: Path, copy: Path) -> Path:
        """Copy pbs_sched, with the path of pbs_environment made relative.

        It drops its environment for that file's, and would then schedule the machine's server.
        """
        built_in = os.fsencode(f"{self._built_in_home()}/pbs_environment\0")
        relative, content = b"../pbs_environment\0", scheduler.read_bytes()
        if built_in not in content or len(built_in) < len(relative):
            raise Refused(f"{scheduler} cannot be pointed at a private server; use --isolate")
        copy.parent.mkdir()
        copy.write_bytes(content.replace(built_in, relative.ljust(len(built_in), b"\0")))
        copy.chmod(0o755)
        return copy


def _check_memory_can_be_locked() -> None:
    """Refuse if pbs_mom could not lock its memory. It would exit, and not log why."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    if not procfs.has_capability(procfs.CAP_IPC_LOCK) and 0 <= limit < _LOCKED_BYTES:
        raise Refused(
            "Torque's pbs_mom must be able to lock its memory; give Docker --cap-add IPC_LOCK"
        )


def _make_home(home: Path, server: str) -> None:
    home.mkdir(parents=True, exist_ok=True)
    files.empty(str(home))
    for mode, names in _FOLDERS.items():
        for name in names.split():
            (home / name).mkdir()
            (home / name).chmod(mode)
    (home / "server_name").write_text(f"{server}\n")
    # A job that calls qsub or qstat must reach its own server.
    (home / "pbs_environment").write_text(f"PATH=/bin:/usr/bin\nPBS_DEFAULT={server}\n")


@contextmanager
def _authd_ledger(place: PrivatePlace) -> Iterator[dict[str, Any]]:
    """Which private Torques use it, and which folder was made for it. Locked for the block."""
    path = place.templates / "trqauthd-1.json"
    with locks.exclusive(path, create=True), open(path, "a+") as file:
        file.seek(0)
        ledger = json.loads(file.read() or '{"users": [], "made": []}')
        ledger["users"] = [folder for folder in ledger["users"] if os.path.exists(folder)]
        try:
            yield ledger
        finally:
            file.truncate(0)
            json.dump(ledger, file)


def _join_shared_authd(
    context: SchedulerContext, prefix: Path, built_in_home: Path, place: PrivatePlace
) -> None:
    with _authd_ledger(place) as ledger:
        ledger["users"].append(str(place.folder))
        # It does not start unless it can change to that folder.
        if not built_in_home.exists():
            ledger["made"].append(str(built_in_home))
    with _authd_ledger(place):
        if _authd_answers():
            return
        built_in_home.mkdir(parents=True, exist_ok=True)
        environment = dict([_AUTHD_TAG])
        # Give trqauthd the machine's name as its default server. It passes that on to clients that
        # name none, so it must not be a private one.
        if not (built_in_home / "server_name").exists():
            environment["PBS_DEFAULT"] = socket.gethostname()
        if libraries := os.environ.get("LD_LIBRARY_PATH"):
            environment["LD_LIBRARY_PATH"] = libraries
        files.remove(_AUTHD_SOCKET)
        without_log = {"trqauthd": [f"{prefix}/sbin/trqauthd", "-n"]}
        daemon_control.launch(without_log, environment, context.deadline.remaining())
        processes.wait_for(_authd_answers, _AUTHD_SECONDS, lambda: "trqauthd to listen")


def _leave_shared_authd(place: PrivatePlace) -> None:
    with _authd_ledger(place) as ledger:
        ledger["users"] = [folder for folder in ledger["users"] if folder != str(place.folder)]
        if ledger["users"]:
            return
        if killing.kill_jobs([Mark("trqauthd", "", ["=".join(_AUTHD_TAG)])], _AUTHD_SECONDS):
            files.remove(_AUTHD_SOCKET)
        while ledger["made"]:
            with suppress(OSError):
                os.rmdir(ledger["made"].pop())


def _authd_answers() -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(_AUTHD_SOCKET) == 0
