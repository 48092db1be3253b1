"""The readers of /proc agree with what the kernel says through other calls."""

import os
import resource
import socket
import subprocess
from datetime import datetime, timezone

import psutil
import pytest

from pbsreset.toolkit import locks
from pbsreset.toolkit.onhost import logs, procfs


def test_limits_are_indexed_like_the_kernels():
    found = [(soft, hard) for _, soft, hard in procfs.limits(os.getpid())]
    assert found == [resource.getrlimit(kind) for kind in range(len(found))]
    assert procfs.lock_limit(os.getpid()) == resource.getrlimit(procfs.RLIMIT_LOCKS)[0]


def test_a_process_name_cannot_forge_a_field_of_its_status(tmp_path):
    program = tmp_path / "\nUid:\t4242\n"
    program.symlink_to("/bin/sh")
    with subprocess.Popen(
        ["sh", "-c", "read line"], executable=program, stdin=subprocess.PIPE
    ) as child:
        assert procfs.status(child.pid)["Uid"][0] == str(os.getuid())
    assert (procfs.status(child.pid), procfs.limits(child.pid)) == ({}, [])


def test_the_mounts_are_those_that_psutil_finds():
    theirs = {one.mountpoint for one in psutil.disk_partitions(all=True)}
    assert {"/", "/proc"} <= {one.point for one in procfs.mounts()} & theirs


def test_a_port_is_listened_on_only_after_listen():
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        port = server.getsockname()[1]
        assert not procfs.is_listened_on(port)
        server.listen()
        assert procfs.is_listened_on(port)


def test_a_lock_excludes_others_until_its_block_ends(tmp_path):
    path = tmp_path / "lock"
    with locks.exclusive(path, create=True), open(path) as other:
        assert not locks.try_lock(other.fileno())
    with open(path) as other:
        assert locks.try_lock(other.fileno())


@pytest.mark.parametrize(
    ("last_stamp", "zone"),
    [
        ("12:00:00", 0),
        ("21:00:01", -9 * 3600),
        ("08:29:58", 3 * 3600 + 1800),
        ("11:53:00", None),
    ],
)
def test_a_logs_time_zone_follows_from_its_last_line(last_stamp, zone):
    def as_utc(clock):
        moment = datetime.fromisoformat(f"2024-06-01T{clock}")
        return moment.replace(tzinfo=timezone.utc).timestamp()

    assert logs.time_zone(as_utc(last_stamp), modified=as_utc("12:00:00")) == zone
