"""What is done to PostgreSQL behind the server's back, where it has what that needs."""

from __future__ import annotations

import os
import re
import shlex
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pbsreset.plugin import SchedulerContext
from pbsreset.schedulers.openpbs.cluster import PbsCluster
from pbsreset.toolkit import cold_copy
from pbsreset.toolkit.onhost import daemon_control, files, paths

SECTION, SETTINGS_FILE = "datastore", "postgresql.auto.conf"

# The bit in a node's state that a job under admin-suspend sets, and only that job's end clears.
_MAINTENANCE = 0x20000
# PostgreSQL 10 renamed this program.
_RESET_LOG = ("pg_resetwal", "pg_resetxlog")
_CHANGED_TABLES = {"job", "job_scr", "resv", "queue", "node"}
_OTHER_TABLES = {"info", "server", "scheduler", "mominfo_time"}
_FORGET_JOBS = (
    f"UPDATE pbs.node SET nd_state = nd_state & ~{_MAINTENANCE};"
    "DELETE FROM pbs.queue WHERE qu_name IN (SELECT ri_queue FROM pbs.resv);"
    # Cascade, since release 18 keeps the attributes in tables of their own.
    "TRUNCATE pbs.job, pbs.job_scr, pbs.resv CASCADE;\n"
)


def run(
    context: SchedulerContext, *words: str | Path, user: str, stdin: str = "", check: bool = True
) -> None:
    """Run a program of PostgreSQL's without the caller's PG variables, which it would obey."""
    dropped = dict.fromkeys(name for name in os.environ if name.startswith("PG"))
    context.command(*words, stdin=stdin, user=user, environment=dropped, check=check)


def write_settings(cluster: PbsCluster, text: str) -> None:
    file = f"{cluster.here.home}/datastore/{SETTINGS_FILE}"
    status = os.stat(os.path.dirname(file))
    files.write(file, text.encode("latin-1"), 0o600, (status.st_uid, status.st_gid))
    daemon_control.send(cluster.here, ["datastore"], signal.SIGHUP)


@contextmanager
def unsynced_commits(cluster: PbsCluster) -> Iterator[None]:
    """Within the block a commit does not wait for the disk, which is most of a delete's cost."""
    file = Path(cluster.here.home, "datastore", SETTINGS_FILE)
    # There is none before PostgreSQL 9.4, or with the datastore on another host.
    if not file.is_file():
        yield
        return
    earlier = os.fsencode(files.text(str(file))).decode("latin-1")
    cluster.context.remember({SECTION: {SETTINGS_FILE: earlier}})
    write_settings(cluster, earlier + "\nsynchronous_commit = off\n")
    yield
    write_settings(cluster, earlier)


def program(cluster: PbsCluster) -> str:
    """The PostgreSQL that last ran the datastore. Empty if that cannot be told or run."""
    words = shlex.split(files.text(f"{cluster.here.home}/datastore/postmaster.opts"))
    return words[0] if words and os.access(words[0], os.X_OK) else ""


def obstacle(cluster: PbsCluster) -> str | None:
    """Why `forget_jobs` might fail here, or leave a part of a job behind."""
    if not program(cluster):
        return "the datastore names no PostgreSQL program that this host has"
    schemas = files.matching(cluster.here.conf.exec_dir, ["*/pbs_db_schema.sql"])
    tables = set(re.findall(r"(?i)create table pbs\.(\w+)", "".join(map(files.text, schemas))))
    if missing := _CHANGED_TABLES - tables:
        return f"PBS_EXEC has no pbs_db_schema.sql with the table {min(missing)}"
    if unknown := {one.removesuffix("_attr") for one in tables} - _CHANGED_TABLES - _OTHER_TABLES:
        return f"the datastore has a table {min(unknown)}, of which pbsreset knows nothing"
    return None


def forget_jobs(cluster: PbsCluster, folder: Path, *settings: str) -> None:
    """In one transaction, on a datastore that does not run."""
    files.remove(f"{folder}/postmaster.pid", f"{folder}/pbs_dblock")
    options = [word for one in ("exit_on_error=on", *settings) for word in ("-c", one)]
    command = [program(cluster), "--single", "-D", str(folder), *options, "pbs_datastore"]
    run(cluster.context, *command, stdin=_FORGET_JOBS, user=folder.owner())


def copy_without_jobs(cluster: PbsCluster, parent: Path) -> None:
    """Make PARENT/datastore. PostgreSQL's own user must be able to reach that path."""
    source, copy = Path(cluster.here.home, "datastore"), parent / "datastore"
    context, postgres = cluster.context, program(cluster)
    # Copy it while frozen. The files are then as after a crash, which PostgreSQL recovers from.
    with cold_copy.frozen(cluster, "datastore"):
        for link in filter(Path.is_symlink, source.rglob("*")):
            paths.resolve(str(link))  # Raises if PostgreSQL's user has linked what is not theirs.
        # Copy what links lead to, or the commands below would change the live files.
        context.command("cp", "--archive", "--dereference", "--", source, copy)
    forget_jobs(cluster, copy, "fsync=off")
    # Drop the write-ahead log, which can reach a gigabyte and is not needed after a clean end.
    for name in _RESET_LOG:
        if (reset_log := Path(postgres).with_name(name)).exists():
            run(context, reset_log, copy, user=copy.owner())
            break
