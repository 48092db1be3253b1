"""Sets up a private OpenPBS. Its home is a copy of a template, since habitat takes 12 seconds."""

from __future__ import annotations

import os
import shlex
import shutil
import socket
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pbsreset.plugin import PrivatePlace, Refused, SchedulerContext
from pbsreset.schedulers.openpbs import datastore, privacy, private_nodes
from pbsreset.schedulers.openpbs.cluster import PbsCluster
from pbsreset.schedulers.openpbs.onhost import conf, habitat
from pbsreset.schedulers.openpbs.onhost.layout import HOME
from pbsreset.schedulers.pbs_family.private import COMMANDS, VARIABLES, Access
from pbsreset.toolkit import locks, machine
from pbsreset.toolkit.onhost import daemon_control, files

_STANDARD_CONF, _STANDARD_HOME = Path("/etc/pbs.conf"), Path("/var/spool/pbs")
# Only up to 20.0.1 does pbs_sched listen.
_PORTS = [f"{name}_SERVICE_PORT" for name in ("BATCH", "DATA", "MOM", "MANAGER", "SCHEDULER")]
# At each start of the datastore, a script moves it into the cgroup of the machine's pbs.service:
# pbs_ds_systemd, or in 20.0.1 pbs_dataservice. Both begin by sourcing pbs.conf, so this line ends
# the one and hides systemd from the other. PBS's own parser skips a line without an equals sign.
_LEAVE_SYSTEMD_ALONE = (
    "case $0 in */pbs_ds_systemd) exit 0 ;; */pbs_dataservice) systemctl() { false; } ;; esac\n"
)

_POSTGRES_CHOOSER, _OLD_POSTGRES_CHOOSER = "libexec/pbs_db_env", "libexec/pbs_pgsql_env.sh"

_FORMAT = 1
_STANDARD_MOM_PORT = "15002"
# The datastore holds the scheduler's folders and the MoM's port. A value is "FLAGS.TEXT".
_MOVE = (
    "UPDATE pbs.scheduler SET attributes = "
    "replace(attributes::text, '.{old_home}/', '.{home}/')::hstore;"
    "UPDATE pbs.node SET attributes = "
    "replace(attributes::text, '.{old_port}\"', '.{port}\"')::hstore;\n"
)


class PrivateOpenPBS:
    needs_root = True
    has_standard_places = True
    variables = VARIABLES
    shape_options = ("cpus", "nodes")
    # 22.05.11 calls itself 20.0.0.
    known_releases: tuple[str, ...] = ("20.0.", "23.06.")
    commands: Sequence[str] = (
        *COMMANDS,
        *("pbs_ralter", "pbs_rdel", "pbs_release_nodes", "pbs_rstat", "pbs_rsub", "pbsfs"),
        *("printjob", "tracejob"),
    )

    def __init__(self, context: SchedulerContext) -> None:
        self._context = context
        named = [os.environ.get("PBS_EXEC", "")]
        with suppress(OSError):
            named.append(conf.load().exec_dir)
        self._exec = machine.prefix_of("OpenPBS", "sbin/pbs_server.bin", named, ["/opt/pbs"])

    def release(self) -> str:
        return conf.version_in(str(self._exec))

    def environment(self, place: PrivatePlace) -> dict[str, str]:
        found = {"PATH": machine.path_with(self._exec)}
        if not place.hosts:
            found["PBS_CONF_FILE"] = str(place.folder / "pbs.conf")
            # qsub hands its job to a background qsub, which it selects by this variable and not by
            # pbs.conf.
            found["PBS_BATCH_SERVICE_PORT"] = str(place.ports[0])
        return found

    def standard_files(self, place: PrivatePlace) -> dict[Path, Path]:
        return {} if place.hosts else {_STANDARD_CONF: place.folder / "pbs.conf"}

    def start(self, place: PrivatePlace) -> None:
        if place.nodes and place.hosts:
            raise Refused("an isolated OpenPBS gets its further nodes from --hosts, not --nodes")
        if place.nodes and _is_before_22_05(self._exec):
            raise Refused(
                f"OpenPBS {self.release()} cannot have --nodes, since its MoMs need host names "
                "of their own; use --isolate with --hosts"
            )
        (self._take_standard_places if place.hosts else self._write_own_conf)(place)
        cluster = PbsCluster(self._context)
        if obstacle := cluster.start_obstacle():
            raise Refused(f"{obstacle}, or use --isolate")
        if place.is_execution_host:
            habitat.rebuild(cluster.here, None, self._context.deadline.remaining())
            daemon_control.revive(cluster.here, self._context.deadline.remaining())
            return
        fill_home(cluster, place.templates)
        if place.nodes:
            private_nodes.set_up(place, cluster.here.home)
        privacy.adapt_new_home(cluster)
        cluster.revive()
        privacy.adapt_new_server(cluster)
        for host in place.hosts[1:]:
            cluster.server.create("node", host, {"Mom": host})
        cluster.disconnect()

    def set_cpus(self, count: int) -> None:
        setting = f"set node @default resources_available.ncpus = {count}"
        self._context.command(self._exec / "bin/qmgr", "-c", setting)

    def submission(self, script: Path) -> tuple[list[str], str]:
        return ["qsub", "-f", "-o", os.devnull, "-e", os.devnull, "--", "/bin/sh", str(script)], ""

    def clean_up(self, place: PrivatePlace) -> None:
        stored = place.folder / "pbs/datastore"
        if (stored / "postmaster.pid").exists():
            self._free_shared_memory(stored)
        for folder in ("/run/postgresql", "/tmp"):
            files.remove(*(f"{folder}/.s.PGSQL.{place.ports[1]}{end}" for end in ("", ".lock")))

    def _write_own_conf(self, place: PrivatePlace) -> None:
        host, scratch = socket.gethostname(), place.folder / "tmp"
        scratch.mkdir()
        scratch.chmod(0o1777)
        router = f"{host}:{place.ports[len(_PORTS)]}"
        self._write_conf(
            place.folder / "pbs.conf",
            True,
            HOME=place.folder / "pbs",
            TMPDIR=scratch,
            # A job's id ends in this name, and so differs from all of any other server's.
            SERVER=f"private{place.ports[0]}",
            SERVER_HOST_NAME=host,
            BATCH_SERVICE_PORT_DIS=place.ports[0],
            COMM_NAME=router,
            LEAF_ROUTERS=router,
            **dict(zip(_PORTS, place.ports)),
        )
        with open(place.folder / "pbs.conf", "a") as file:
            file.write(_LEAVE_SYSTEMD_ALONE)
        Access.save_for(place)

    def _take_standard_places(self, place: PrivatePlace) -> None:
        """Set up the standard paths. On an isolated host, the machine's files are not affected."""
        files.remove(*map(str, [_STANDARD_CONF, f"{_STANDARD_HOME}.pbsreset", "/etc/init.d/pbs"]))
        if _STANDARD_HOME.is_symlink():
            _STANDARD_HOME.unlink()
        _STANDARD_HOME.mkdir(exist_ok=True)
        files.empty(str(_STANDARD_HOME))
        os.makedirs("/etc/init.d", exist_ok=True)
        shutil.copy(self._exec / "libexec/pbs_init.d", "/etc/init.d/pbs")
        is_server = not place.is_execution_host
        # PTL would otherwise add the last setting itself, and restart every daemon for it.
        settings = {"HOME": _STANDARD_HOME, "SERVER": place.hosts[0], "LOG_HIGHRES_TIMESTAMP": 1}
        self._write_conf(_STANDARD_CONF, is_server, **settings)

    def _write_conf(self, file: Path, is_server: bool, **settings: object) -> None:
        settings |= {f"START_{name}": int(is_server) for name in ("SERVER", "SCHED", "COMM")}
        settings |= {"START_MOM": 1, "EXEC": self._exec, "CORE_LIMIT": "unlimited"}
        if scp := shutil.which("scp"):
            settings["SCP"] = scp
        for value in map(str, settings.values()):
            if shlex.quote(value) != value:
                raise Refused(f"OpenPBS cannot work in {value}: its scripts do not quote paths")
        file.write_text("".join(f"PBS_{key}={value}\n" for key, value in settings.items()))

    def _free_shared_memory(self, folder: Path) -> None:
        """PostgreSQL was killed. At its next start it removes what it left, so start it once."""
        (folder / "postmaster.pid").unlink()
        datastore.run(
            self._context,
            postgres(self._context),
            *("--single", "-D", folder, "-c", "fsync=off", "template1"),
            user=folder.owner(),
            check=False,
        )


def fill_home(cluster: PbsCluster, templates: Path) -> None:
    context, home = cluster.context, cluster.here.home
    port = cluster.here.conf.values.get("PBS_MOM_SERVICE_PORT", _STANDARD_MOM_PORT)
    program = postgres(context)
    template = templates / _template_name(program)
    os.makedirs(home, exist_ok=True)
    with locks.exclusive(templates / "openpbs.lock", create=True):
        if not template.exists():
            _build_template(cluster, template, f"{home} {port}")
    context.command("cp", "--archive", "--reflink=auto", "--", f"{template}/home/.", home)
    old_home, old_port = (template / "origin").read_text().split()
    datastore.run(
        context,
        *(program, "--single", "-D", f"{home}/datastore", "-c", "exit_on_error=on"),
        "pbs_datastore",
        stdin=_MOVE.format(old_home=old_home, home=home, old_port=old_port, port=port),
        user=Path(home, "datastore").owner(),
    )


def postgres(context: SchedulerContext) -> Path:
    """The PostgreSQL that OpenPBS's own scripts choose."""
    settings = conf.load()
    environment = {**settings.client_environment(), "PBS_EXEC": settings.exec_dir}
    is_old = _is_before_22_05(Path(settings.exec_dir))
    chooser = Path(settings.exec_dir, _OLD_POSTGRES_CHOOSER if is_old else _POSTGRES_CHOOSER)
    script = '. "$0"; echo "${PGSQL_BIN:?}"'
    said = context.command("bash", "-c", script, chooser, environment=environment).out
    return Path(said.strip(), "postgres")


def _is_before_22_05(programs: Path) -> bool:
    """The version string does not tell."""
    return (programs / _OLD_POSTGRES_CHOOSER).exists()


def _template_name(postgres_program: Path) -> str:
    """It changes with whatever habitat's result depends on."""
    programs = [Path(conf.load().exec_dir, "sbin/pbs_server.bin"), postgres_program]
    facts = [socket.gethostname(), *(f"{one} {one.stat().st_mtime}" for one in programs)]
    return f"openpbs-{_FORMAT}-{zlib.crc32(' '.join(facts).encode()):08x}"


def _build_template(cluster: PbsCluster, template: Path, origin: str) -> None:
    """Run pbs_habitat in the new home, and move the result away as the template."""
    layout, deadline = cluster.here, cluster.context.deadline
    habitat.rebuild(layout, None, deadline.remaining())
    daemon_control.stop(layout, None, deadline.remaining())
    for folder in files.matching(layout.home, HOME.log_folders):
        files.empty(folder)
    # Drop habitat's spare copy of PostgreSQL, which only an upgrade needs.
    files.remove(f"{layout.home}/pgsql.forupgrade")
    # No copy has to outlive a crash of the machine.
    with open(f"{layout.home}/datastore/postgresql.conf", "a") as settings:
        settings.write("fsync = off\n")
    draft = template.with_name("openpbs.draft")
    files.remove(str(draft))
    draft.mkdir()
    cluster.context.command("cp", "--archive", "--", layout.home, draft / "home")
    (draft / "origin").write_text(origin)
    draft.rename(template)
    files.empty(layout.home)
