"""Makes a new home by copying a template, which spares each start habitat's 12 seconds."""

import fcntl
import os
import socket
import zlib
from pathlib import Path

from pbsreset.plugin import SchedulerContext
from pbsreset.schedulers.openpbs import datastore
from pbsreset.schedulers.openpbs.cluster import PbsCluster
from pbsreset.schedulers.openpbs.onhost import conf, habitat
from pbsreset.schedulers.openpbs.onhost.layout import HOME
from pbsreset.toolkit.onhost import daemon_control, files

_FORMAT = 1
_STANDARD_MOM_PORT = "15002"
# The datastore holds the scheduler's folders and the MoM's port. A value is "FLAGS.TEXT".
_MOVE = (
    "UPDATE pbs.scheduler SET attributes = "
    "replace(attributes::text, '.{old_home}/', '.{home}/')::hstore;"
    "UPDATE pbs.node SET attributes = "
    "replace(attributes::text, '.{old_port}\"', '.{port}\"')::hstore;\n"
)


def fill_home(cluster: PbsCluster, templates: Path) -> None:
    context, home = cluster.context, cluster.here.home
    port = cluster.here.conf.values.get("PBS_MOM_SERVICE_PORT", _STANDARD_MOM_PORT)
    program = postgres(context)
    template = templates / _name(program)
    os.makedirs(home, exist_ok=True)
    with open(templates / "openpbs.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not template.exists():
            _build(cluster, template, f"{home} {port}")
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
    script = '. "$PBS_EXEC/libexec/pbs_db_env" && echo "$PGSQL_BIN"'
    said = context.command("bash", "-c", script, environment=environment).out
    return Path(said.strip(), "postgres")


def _name(postgres_program: Path) -> str:
    """It changes with whatever habitat's result depends on."""
    programs = [Path(conf.load().exec_dir, "sbin/pbs_server.bin"), postgres_program]
    facts = [socket.gethostname(), *(f"{one} {one.stat().st_mtime}" for one in programs)]
    return f"openpbs-{_FORMAT}-{zlib.crc32(' '.join(facts).encode()):08x}"


def _build(cluster: PbsCluster, template: Path, origin: str) -> None:
    """In the new home, which is then moved away."""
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
