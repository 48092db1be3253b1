"""Isolated hosts. These mount file systems, so they run only with --isolation."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from pbsreset import UsageError
from pbsreset.private import folders
from pbsreset.testing import IsolatedHost
from pbsreset.testing.contract.lab import is_alive, wait_until

pytestmark = pytest.mark.isolation
ISOLATE = [sys.executable, "-m", "pbsreset", "private", "--isolate", "--scheduler", "none"]


@pytest.fixture
def places(tmp_path, monkeypatch):
    found = [tmp_path / name for name in ("here", "shared, too", "elsewhere")]
    for folder in found:
        folder.mkdir(mode=0o755)
        (folder / "old").touch()
    monkeypatch.chdir(found[0])
    return found


def test_only_the_current_and_the_shared_folders_change_for_real(places):
    script = 'for f; do rm "$f/old" && touch "$f/new" && chmod 700 "$f" || exit; done; exit 7'
    words = [*ISOLATE, "--share", places[1], "--", "sh", "-c", script, "sh", *places]
    assert subprocess.run(words).returncode == 7
    seen = [(os.listdir(folder), folder.stat().st_mode & 0o777) for folder in places]
    assert seen == [(["new"], 0o700), (["new"], 0o700), (["old"], 0o755)]


def test_it_has_its_own_processes_ports_name_and_users(places):
    accounts = Path("/etc/passwd").read_text()
    with socket.create_server(("127.0.0.1", 0)) as taken, IsolatedHost() as host:
        bind = f"import socket; socket.create_server({taken.getsockname()})"
        host.run([sys.executable, "-c", bind], check=True)
        host.run(["/usr/sbin/useradd", "only-inside"], check=True)
        assert "only-inside" in host.path("/etc/passwd").read_text()
        assert host.run(["hostname"], capture_output=True).stdout == b"isolated\n"
        assert len(list(host.path("/proc").glob("[0-9]*"))) == 1
        assert not [path for path in host.path("/dev").iterdir() if path.is_block_device()]
        assert host.run(["test", "-w", "/proc/sys/kernel/panic"]).returncode == 1
    assert Path("/etc/passwd").read_text() == accounts


def test_a_privileged_port_can_be_used_again_at_once(places):
    setting = Path("/proc/sys/net/ipv4/tcp_max_tw_buckets")
    before = setting.read_text()
    again_and_again = """
import socket
server = socket.create_server(("127.0.0.1", 0))
for _ in range(20):
    client = socket.create_connection(server.getsockname(), source_address=("", 600))
    client.close()
    server.accept()[0].close()
"""
    with IsolatedHost() as host:
        host.run([sys.executable, "-c", again_and_again], check=True)
    assert setting.read_text() == before


@pytest.mark.skipif(not os.path.exists("/usr/sbin/sshd"), reason="needs OpenSSH's server")
def test_an_ordinary_user_copies_between_hosts(places):
    with IsolatedHost(hosts=2) as host:
        for name in host.names:
            host.run(["/usr/sbin/useradd", "-m", "copier"], on=name, check=True)
        copy = ["/usr/sbin/runuser", "-u", "copier", "--", "scp", "/etc/hostname", "isolated2:got"]
        host.run(copy, on="isolated1", check=True)
        assert host.path("/home/copier/got", on="isolated2").read_text() == "isolated1\n"
        assert not host.path("/home/copier/got").exists()


@pytest.mark.skipif(not os.path.exists("/usr/sbin/sshd"), reason="needs OpenSSH's server")
def test_ssh_runs_none_of_roots_login_scripts(places):
    with IsolatedHost(hosts=1) as host:
        host.run(["mkdir", "-p", "/root/.ssh"], on="isolated1", check=True)
        for name in (".bashrc", ".profile", ".ssh/rc"):
            script = host.path(f"/root/{name}", on="isolated1")
            # It may be a link to a file of the machine's.
            script.unlink(missing_ok=True)
            script.write_text(f"echo {name}\n")
        said = host.run(["ssh", "isolated1", "hostname"], capture_output=True, text=True)
        assert (said.stdout, said.stderr) == ("isolated1\n", "")


def test_it_ends_with_its_owner(places):
    words = [*ISOLATE, "--", "sh", "-c", "setsid sleep 600 & echo; exec sleep 600"]
    with psutil.Popen(words, stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        inside = owner.children(recursive=True)
        owner.kill()
    assert len(inside) > 3

    def is_gone(process):
        return not (process.is_running() and is_alive(process.pid))

    wait_until(lambda: all(map(is_gone, inside)), "the host's processes to end")
    subprocess.run([*ISOLATE, "--", "true"], check=True)
    assert owner.pid not in [entry["owner"] for entry in folders.listing()]


@pytest.mark.parametrize("folder", ["/", "/etc", "/var", "/no/such/folder"])
def test_what_the_host_needs_for_itself_cannot_be_shared(folder):
    with pytest.raises(UsageError, match="cannot share"):
        IsolatedHost(share=[folder])


def test_a_missing_capability_is_named():
    words = ["setpriv", "--bounding-set=-sys_admin", *ISOLATE, "--", "true"]
    done = subprocess.run(words, capture_output=True, text=True)
    assert (done.returncode, "lacks CAP_SYS_ADMIN" in done.stderr) == (3, True)
