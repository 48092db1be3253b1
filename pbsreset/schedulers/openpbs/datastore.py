"""The two things that are done to PostgreSQL behind the server's back, on tested versions only."""

import os
import shlex
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pbsreset.schedulers.openpbs.cluster import PbsCluster
from pbsreset.toolkit import cold_copy
from pbsreset.toolkit.onhost import files, supervisor

SECTION, SETTINGS_FILE = "datastore", "postgresql.auto.conf"

_FORGET_JOBS = (
    "DELETE FROM pbs.queue WHERE qu_name IN (SELECT ri_queue FROM pbs.resv);"
    "TRUNCATE pbs.job, pbs.job_scr, pbs.resv;\n"
)


def write_settings(cluster: PbsCluster, text: str) -> None:
    file = f"{cluster.here.home}/datastore/{SETTINGS_FILE}"
    status = os.stat(file)
    files.write(file, text.encode("latin-1"), 0o600, (status.st_uid, status.st_gid))
    supervisor.send(cluster.here, ["datastore"], signal.SIGHUP)


@contextmanager
def unsynced_commits(cluster: PbsCluster) -> Iterator[None]:
    """Within the block a commit does not wait for the disk, which is most of a delete's cost."""
    earlier = Path(cluster.here.home, "datastore", SETTINGS_FILE).read_text(encoding="latin-1")
    cluster.context.remember({SECTION: {SETTINGS_FILE: earlier}})
    write_settings(cluster, earlier + "\nsynchronous_commit = off\n")
    yield
    write_settings(cluster, earlier)


def copy_without_jobs(cluster: PbsCluster, parent: Path) -> None:
    """Make PARENT/datastore. PostgreSQL's own user must be able to reach that path."""
    source, copy = Path(cluster.here.home, "datastore"), parent / "datastore"
    run = cluster.context.command
    postgres = shlex.split((source / "postmaster.opts").read_text())[0]
    # Copy it while frozen. The files are then as after a crash, which PostgreSQL recovers from.
    with cold_copy.frozen(cluster, "datastore"):
        # Copy what links lead to, or the commands below would change the live files.
        run("cp", "--archive", "--dereference", "--", source, copy)
    files.remove(f"{copy}/postmaster.pid", f"{copy}/pbs_dblock")
    options = ["-c", "exit_on_error=on", "-c", "fsync=off", "pbs_datastore"]
    run(postgres, "--single", "-D", copy, *options, stdin=_FORGET_JOBS, user=copy.owner())
    # Drop the write-ahead log, which can reach a gigabyte and is not needed after a clean end.
    run(Path(postgres).with_name("pg_resetwal"), "-D", copy, user=copy.owner())
