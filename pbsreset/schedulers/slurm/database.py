"""A private Slurm's own accounting database: its start, its template, and its job history."""

from __future__ import annotations

import json
import os
import re
import signal
import socket
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Protocol

from pbsreset.plugin import ResetFailed, SchedulerContext, SchedulerError
from pbsreset.schedulers.slurm.commands import Commands
from pbsreset.schedulers.slurm.onhost.conf import Conf
from pbsreset.schedulers.slurm.onhost.layout import MARIADBD, MUNGED, SLURMDBD, SlurmLayout
from pbsreset.toolkit import locks
from pbsreset.toolkit.onhost import daemon_control, files, processes, procfs
from pbsreset.toolkit.onhost.census import Census, pid_in

SCHEMA = "slurm"
TEMPLATES_LINK = "templates"
"""In the database's folder. It leads to the folder that outlives the run."""
ACCOUNT = "tests"
"""The owner's account."""

_TEMPLATE_FORMAT = 1
# What follows the cluster's name in the tables of jobs, and of the usage that is summed from them.
_HISTORY = re.compile(r"(job|job_env|job_script|step|suspend|resv|\w*usage_(hour|day|month))_table")
# From MariaDB's client/server protocol.
_PROTOCOL_41, _SECURE_CONNECTION, _UTF8, _QUERY = 0x200, 0x8000, 33, b"\x03"
_OK, _END, _ERROR = 0x00, 0xFE, 0xFF


class DatabaseHost(Protocol):
    """The part of SlurmCluster that the database needs, to start and stop its daemons."""

    context: SchedulerContext
    conf: Conf
    commands: Commands
    start_seconds: float

    @property
    def here(self) -> SlurmLayout: ...

    def start_dead(self, hosts: Sequence[str], only: Sequence[str]) -> list[str]: ...

    def stop(self, names: Sequence[str], signals: Mapping[str, int] | None = None) -> None: ...


class OwnDatabase:
    def __init__(self, cluster: DatabaseHost, folder: Path) -> None:
        self._cluster, self._context, self._folder = cluster, cluster.context, folder
        self._prefix = f"{cluster.conf['ClusterName'].lower()}_"

    def start(self) -> list[str]:
        """Start or wake its daemons, and say what was done.

        Each must listen before the next starts: slurmdbd would sleep for 5 s, and slurmctld end.
        """
        return self._start_mariadb() + self._start_slurmdbd()

    def renew(self) -> None:
        """With all daemons stopped, replace the data with that of a cluster that has never run."""
        data, templates = self._folder / "data", (self._folder / TEMPLATES_LINK).resolve()
        template = templates / self._template_name()
        files.remove(str(data))
        with locks.exclusive(templates / "slurm.lock", create=True):
            if not template.exists():
                self._build_template(data, template)
        self._context.query("cp", "--archive", "--reflink=auto", "--", template, data)
        self._hand_over(data)

    def count_jobs(self) -> int:
        with self._connection() as connection:
            return int(connection.run(f"SELECT COUNT(*) FROM {SCHEMA}.{self._prefix}job_table")[0])

    def cached_answers(self, question: str, ask: Callable[[], list[str]]) -> list[str]:
        """The answers about accounts that `ask` gave last time, if sacctmgr has changed none since.

        slurmdbd logs each change in a table. A look at that is a hundred times quicker than asking.
        """
        # Keep the cache in the data folder, so that a new database starts without one.
        file = f"{self._folder}/data/.answers"
        with self._connection() as connection:
            (changes,) = connection.run(f"SELECT COUNT(*) FROM {SCHEMA}.txn_table")
        with suppress(ValueError):
            asked, after, answers = json.loads(files.text(file))
            if (asked, after) == (question, changes):
                return list(answers)
        answers = ask()
        # Ignore a failed write: this is only a cache, and the disk may be full.
        with suppress(OSError):
            files.write(file, json.dumps([question, changes, answers]).encode(), 0o600)
        return list(answers)

    def forget_jobs(self) -> None:
        """slurmctld must be stopped, or it would report the jobs that it remembers again."""
        self._start_mariadb()
        with self._connection() as connection:
            for table in connection.run(f"SHOW TABLES FROM {SCHEMA}"):
                if table.startswith(self._prefix) and _HISTORY.fullmatch(table, len(self._prefix)):
                    connection.run(f"DELETE FROM {SCHEMA}.{table}")

    def _connection(self) -> _Connection:
        # A frozen server takes the connection, and would never answer.
        server = processes.read(pid_in(f"{self._folder}/pid") or 0)
        if server and server.name == MARIADBD and server.state in "Tt":
            raise SchedulerError(f"no answer from the accounting database: {MARIADBD} is frozen")
        return _Connection(self._folder / "socket", self._context.deadline.remaining)

    def _start_mariadb(self) -> list[str]:
        def answers() -> bool:
            with suppress(SchedulerError), self._connection():
                return True
            return False

        return self._start([MUNGED, MARIADBD], answers)

    def _start_slurmdbd(self) -> list[str]:
        port = int(self._cluster.conf["AccountingStoragePort"])
        return self._start([SLURMDBD], lambda: procfs.is_listened_on(port))

    def _start(self, names: list[str], is_ready: Callable[[], bool]) -> list[str]:
        """Wait for the last of them, even if a reset that was killed has started it."""
        cluster, deadline, name = self._cluster, self._context.deadline, names[-1]
        done = cluster.start_dead([self._context.hosts.here], names)
        with deadline.limited(cluster.start_seconds):
            for waited in deadline.poll(f"{name} to answer"):
                if is_ready():
                    break
                # Allow a second, since the process gets its name only when the starting shell execs
                # it.
                if waited > 1 and not Census(cluster.here).members(name):
                    log = daemon_control.log_tail(cluster.here, name)
                    raise ResetFailed("\n    ".join([f"{name} ended while starting", *log]))
        return done

    def _template_name(self) -> str:
        """It changes with whatever the template's content depends on."""
        layout = self._cluster.here
        programs = [layout.daemon(name).program for name in (MARIADBD, SLURMDBD)]
        facts = [self._prefix, layout.conf["SlurmUser"]]
        facts += [f"{program} {os.path.getmtime(program)}" for program in programs]
        return f"slurm-{_TEMPLATE_FORMAT}-{zlib.crc32(os.fsencode(' '.join(facts))):08x}"

    def _build_template(self, data: Path, template: Path) -> None:
        """Create a new database in `data`, and move it away as the template."""
        cluster = self._cluster
        data.mkdir(0o700)
        self._hand_over(data)
        self._start_mariadb()
        with self._connection() as connection:
            for statement in ("CREATE DATABASE mysql", "USE mysql", self._table_of_procedures()):
                connection.run(statement)
            # With MariaDB 11.8's library, a slurmdbd that has to create it fails its first query.
            connection.run(f"CREATE DATABASE {SCHEMA}")
        self._start_slurmdbd()
        for words in (
            ("cluster", cluster.conf["ClusterName"]),
            ("account", ACCOUNT),
            ("user", cluster.conf["SlurmUser"], f"account={ACCOUNT}", f"defaultaccount={ACCOUNT}"),
        ):
            cluster.commands.run("sacctmgr", "--immediate", "add", *words)
        cluster.stop([SLURMDBD])
        with self._connection() as connection:
            # Otherwise each copy would sum up usage for every hour since the template was made.
            connection.run(f"DELETE FROM {SCHEMA}.{self._prefix}last_ran_table")
        cluster.stop([MARIADBD], {MARIADBD: signal.SIGTERM})
        draft = template.with_name("slurm.draft")
        files.remove(str(draft))
        self._context.query("cp", "--archive", "--no-preserve=ownership", "--", data, draft)
        draft.rename(template)
        files.remove(str(data))

    def _table_of_procedures(self) -> str:
        """The statement that makes mysql.proc, which slurmdbd needs. It differs by release.

        mariadb-install-db would take seconds over the other system tables, and needs more packages.
        """
        share = Path(self._cluster.here.daemon(MARIADBD).program).resolve().parents[1] / "share"
        scripts = ["m*/m*_system_tables.sql", "m*_system_tables.sql"]
        for script in files.matching(str(share), scripts):
            if found := re.search(r"^CREATE TABLE IF NOT EXISTS proc .*", files.text(script), re.M):
                return found[0]
        raise ResetFailed(
            f"MariaDB's system_tables.sql is not under {share}; install MariaDB again"
        )

    def _hand_over(self, data: Path) -> None:
        if os.geteuid() == 0:
            self._context.query("chown", "-R", "--", self._cluster.conf["SlurmUser"], data)


class _Connection:
    """Just enough of MariaDB's protocol for a server that asks for no password.

    The server's package has no client, and a client library would slow the start of every reset.
    """

    def __init__(self, path: Path, seconds_left: Callable[[], float]) -> None:
        self._path, self._seconds_left = path, seconds_left

    def __enter__(self) -> _Connection:
        self._socket = socket.socket(socket.AF_UNIX)
        self._answers: BinaryIO = self._socket.makefile("rb")
        try:
            if code := self._socket.connect_ex(str(self._path)):
                raise SchedulerError(f"no answer from the accounting database: {os.strerror(code)}")
            self._receive()
            flags = (_PROTOCOL_41 | _SECURE_CONNECTION).to_bytes(4, "little")
            self._send(1, flags + bytes(4) + bytes([_UTF8]) + bytes(23) + b"root\0\0")
            self._receive()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        # Say goodbye, or the server logs an aborted connection.
        with suppress(OSError):
            self._send(0, b"\x01")
        self._answers.close()
        self._socket.close()

    def run(self, statement: str) -> list[str]:
        """The first column of the rows, whose values must be shorter than 251 bytes."""
        self._send(0, _QUERY + statement.encode())
        if self._receive()[0] == _OK:
            return []
        self._receive_until_end()  # The columns' definitions.
        return [row[1 : 1 + row[0]].decode() for row in self._receive_until_end()]

    def _send(self, number: int, payload: bytes) -> None:
        self._socket.sendall(len(payload).to_bytes(3, "little") + bytes([number]) + payload)

    def _receive_until_end(self) -> list[bytes]:
        packets = []
        while (packet := self._receive())[0] != _END:
            packets.append(packet)
        return packets

    def _receive(self) -> bytes:
        try:
            self._socket.settimeout(max(self._seconds_left(), 0.001))
            packet = self._answers.read(int.from_bytes(self._answers.read(4)[:3], "little"))
        except OSError as error:
            raise SchedulerError(f"no answer from the accounting database: {error}") from None
        if not packet:
            raise SchedulerError("no answer from the accounting database: it has hung up")
        if packet[0] == _ERROR:
            # An error's text follows its number and its SQL state.
            raise SchedulerError(f"the accounting database says: {packet[9:].decode('latin-1')}")
        return packet
