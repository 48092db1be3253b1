"""The two things that are done to PostgreSQL behind the server's back, on tested versions only."""

import os
import pwd
import shlex
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pbsreset.onhost import processes
from pbsreset.plugin import SchedulerError, Session
from pbsreset.schedulers.openpbs.onhost import conf, daemons
from pbsreset.schedulers.openpbs.onhost.census import Census

SECTION, SETTINGS_FILE = "datastore", "postgresql.auto.conf"

_FORGET_JOBS = (
    "DELETE FROM pbs.queue WHERE qu_name IN (SELECT ri_queue FROM pbs.resv);"
    "TRUNCATE pbs.job, pbs.job_scr, pbs.resv;\n"
)


def _folder() -> Path:
    return Path(conf.load().home, "datastore")


def write_settings(text: str) -> None:
    file = _folder() / SETTINGS_FILE
    draft, status = file.with_suffix(".pbsreset"), file.stat()
    draft.unlink(missing_ok=True)
    # The folder is another user's, so nothing that is in it already may be followed.
    with open(draft, "x", encoding="latin-1") as out:
        os.fchmod(out.fileno(), 0o600)
        os.fchown(out.fileno(), status.st_uid, status.st_gid)
        out.write(text)
    draft.replace(file)
    daemons.send(["datastore"], signal.SIGHUP)


@contextmanager
def unsynced_commits(session: Session) -> Iterator[None]:
    """Each delete is a commit, and waiting for the disk is most of its cost."""
    earlier = (_folder() / SETTINGS_FILE).read_text(encoding="latin-1")
    session.remember({SECTION: {SETTINGS_FILE: earlier}})
    write_settings(earlier + "\nsynchronous_commit = off\n")
    yield
    write_settings(earlier)


def copy_without_jobs(session: Session, parent: Path) -> None:
    """Make PARENT/datastore. PostgreSQL's own user must be able to reach that path."""
    source, copy = _folder(), parent / "datastore"
    postgres = Path(shlex.split((source / "postmaster.opts").read_text())[0])
    # With every process stopped, the files are as after a crash, which PostgreSQL recovers from.
    with _frozen(session):
        # A link that was copied as a link would lead what follows to the live files.
        session.command("cp", "--archive", "--dereference", "--", source, copy)
    for name in ("postmaster.pid", "pbs_dblock"):
        (copy / name).unlink(missing_ok=True)
    user = pwd.getpwuid(copy.stat().st_uid).pw_name
    options = ["-c", "exit_on_error=on", "-c", "fsync=off"]
    session.command(
        postgres, "--single", "-D", copy, *options, "pbs_datastore", stdin=_FORGET_JOBS, user=user
    )
    # After a clean end the write-ahead log, which can reach a gigabyte, is not needed.
    session.command(postgres.with_name("pg_resetwal"), "-D", copy, user=user)


@contextmanager
def _frozen(session: Session) -> Iterator[None]:
    members: list[processes.Process] = []
    try:
        for _ in session.deadline.poll("the datastore to pause"):
            members = Census(conf.load()).members("datastore")
            if not members:
                raise SchedulerError("the datastore is not running")
            if all(member.state == "T" for member in members):
                break
            for member in members:
                processes.send(member, signal.SIGSTOP)
        yield
    finally:
        for member in members:
            processes.send(member, signal.SIGCONT)
