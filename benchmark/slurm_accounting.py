"""The cases for a private Slurm with several nodes and accounting, and its hand-written rival."""

from __future__ import annotations

import re
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from benchmark import shell, timing
from benchmark.results import Notes
from benchmark.slurm_cluster import HandMadeSlurm, free_port
from benchmark.timing import Case, Contender
from pbsreset.testing import PrivateScheduler

OURS, BY_HAND, ONE_NODE, MANY_NODES = (
    "pbsreset",
    "by hand",
    "pbsreset, 1 node",
    "pbsreset, 32 nodes",
)

MOST_MEGABYTES = 150
_PRIVATE = [sys.executable, "-m", "pbsreset", "private", "--scheduler", "slurm"]
_WAIT_SECONDS = 120
_SLURMDBD_CONF = """\
DbdHost=localhost
DbdPort={port}
SlurmUser={user}
AuthInfo=socket={root}/auth/socket
LogFile={root}/slurmdbd.log
PidFile={root}/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=localhost
"""
_ACCOUNTING = """\
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePort={port}
AccountingStoragePass={root}/auth/socket
JobAcctGatherType=jobacct_gather/linux
"""
# As small and as careless of the disk as a private Slurm's, so that neither has the advantage.
_MARIADB_OPTIONS = """
    --skip-grant-tables --skip-networking --innodb-buffer-pool-size=16M --innodb-log-file-size=4M
    --innodb-data-file-path=ibdata1:4M:autoextend --innodb-autoextend-increment=2
    --innodb-temp-data-file-path=ibtmp1:3M:autoextend --innodb-file-per-table=0
    --innodb-flush-log-at-trx-commit=2 --innodb-flush-method=nosync --debug-no-sync
    --innodb-doublewrite=0 --loose-innodb-undo-tablespaces=0
"""


class HandMadeCluster(HandMadeSlurm):
    """Three nodes, and a database that starts from a copy of the first one made."""

    nodes = ("node1", "node2", "node3")

    def __init__(self) -> None:
        super().__init__(cpus=8)
        self._values = {"root": self.root, "user": self.user, "port": free_port()}

    def more_settings(self) -> str:
        return _ACCOUNTING.format(**self._values)

    def start_accounting(self) -> None:
        template, data = self.root / "template", self.root / "data"
        if not template.exists():
            self._build(template)
        shutil.rmtree(data, ignore_errors=True)
        shell.run("cp", "-a", template, data)
        self._start_daemons(data)

    def _build(self, template: Path) -> None:
        (self.root / "slurmdbd.conf").touch(0o600)
        (self.root / "slurmdbd.conf").write_text(_SLURMDBD_CONF.format(**self._values))
        script = next(Path("/usr/share").glob("m*/m*_system_tables.sql")).read_text()
        table = re.findall(r"^CREATE TABLE IF NOT EXISTS proc .*\n", script, re.M)[0]
        (self.root / "first.sql").write_text(f"CREATE DATABASE mysql;\nUSE mysql;\n{table}")
        template.mkdir()
        server = self._start_daemons(template, f"--init-file={self.root}/first.sql")
        for words in ("cluster benchmark", "account tests", f"user {self.user} account=tests"):
            shell.run("sacctmgr", "-i", "add", *words.split())
        slurmdbd = psutil.Process(int((self.root / "slurmdbd.pid").read_text()))
        slurmdbd.kill()
        server.terminate()
        server.wait(_WAIT_SECONDS)

    def _start_daemons(self, data: Path, *options: str) -> subprocess.Popen[bytes]:
        path = self.root / "auth/database"
        words = ["mariadbd", "--no-defaults", f"--datadir={data}", f"--socket={path}"]
        words += [f"--user={self.user}", *_MARIADB_OPTIONS.split(), *options]
        server = subprocess.Popen(words, cwd=self.root, stderr=subprocess.DEVNULL)
        timing.wait_until(lambda: _refuses(socket.AF_UNIX, str(path)), _WAIT_SECONDS)
        shell.run("env", f"MYSQL_UNIX_PORT={path}", "slurmdbd")
        address = ("127.0.0.1", self._values["port"])
        timing.wait_until(lambda: _refuses(socket.AF_INET, address), _WAIT_SECONDS)
        return server


def _refuses(family: int, address: str | tuple[str, object]) -> str | None:
    with socket.socket(family) as probe:
        return f"nothing listens on {address}" if probe.connect_ex(address) else None


def _first_job(nodes: int) -> list[str]:
    """A command that prints the time at which sacct shows a finished job that had all nodes."""
    script = f"""job=$(sbatch --parsable -N{nodes} -o /dev/null --wrap true)
        until sacct -nXj $job -o state | grep -q COMPLETED; do sleep .02; done; date +%s.%N"""
    return ["sh", "-ec", script]


def _until_accounted(*prefix: str, nodes: int, start: Callable[[], None] = lambda: None) -> Notes:
    began = time.time()
    start()
    return {"own_seconds": float(shell.run(*prefix, *_first_job(nodes))) - began}


def _ours(name: str, nodes: int) -> Contender:
    prefix = [*_PRIVATE, "--nodes", str(nodes), "--"]

    def make_template() -> None:
        shell.run(*_PRIVATE, "--", "true")

    return Contender(name, lambda: _until_accounted(*prefix, nodes=nodes), prepare=make_template)


def cases(cluster: HandMadeCluster) -> Iterator[Case]:
    def make_template() -> None:
        if not (cluster.root / "template").exists():
            cluster.start()

    by_hand = Contender(
        BY_HAND, lambda: _until_accounted(nodes=3, start=cluster.start), prepare=make_template
    )
    until = "until sacct shows a first finished job"
    for name, title, contenders in [
        ("slurm-accounting", f"3 nodes with accounting, {until}", [_ours(OURS, 3), by_hand]),
        ("slurm-nodes", f"32 nodes and one, {until}", [_ours(MANY_NODES, 32), _ours(ONE_NODE, 1)]),
    ]:
        yield Case(name, f"Slurm: {title}", cluster.stop, lambda: None, contenders, 5, True)


def megabytes() -> tuple[float, float]:
    """As PSS and as RSS: the daemons after a job, their keeper, and this process as their owner."""
    with PrivateScheduler("slurm", nodes=3):
        shell.run(*_first_job(3))
        sizes = []
        for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                sizes.append(process.memory_full_info())
    return sum(one.pss for one in sizes) / 1e6, sum(one.rss for one in sizes) / 1e6


def memory_verdict() -> tuple[str, bool]:
    shared_once, resident = megabytes()
    return (
        f"Slurm: memory of 3 nodes with accounting: {shared_once:.0f} MB as PSS, "
        f"{resident:.0f} MB as the sum of RSS, target under {MOST_MEGABYTES} as PSS"
    ), shared_once < MOST_MEGABYTES
