"""The ways to reach a real supervisord."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from pbsreset.testing.contract.lab import is_alive, wait_until
from pbsreset.toolkit.onhost.processes import user_name
from pbsreset.toolkit.onhost.supervisord import Supervisord

pytestmark = pytest.mark.skipif(not shutil.which("supervisord"), reason="needs supervisord")

_FILE = """
[supervisord]
nodaemon = true
logfile = %(here)s/log
pidfile = %(here)s/pid
childlogdir = %(here)s
[rpcinterface:supervisor]
supervisor.rpcinterface_factory = supervisor.rpcinterface:make_main_rpcinterface
[group:all]
programs = sleeper
[program:sleeper]
command = sleep 600 ; a comment
{server}
username = me
password = 100%% secret
[supervisorctl]
serverurl = {url}
username = me
password = 100%% secret
"""


@pytest.fixture(params=["unix", "inet"])
def file(request, monkeypatch):
    monkeypatch.setenv("SOCKET_NAME", "socket")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    path = "%(here)s/%(ENV_SOCKET_NAME)s"
    server, url = {
        "unix": (f"[unix_http_server]\nfile = {path}", f"unix://{path}"),
        "inet": (f"[inet_http_server]\nport = {address}", f"http://{address}"),
    }[request.param]
    # The path of a socket must be short.
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "supervisord.conf")
        file.write_text(_FILE.format(server=server, url=url))
        with subprocess.Popen(["supervisord", "-c", file], stdout=subprocess.DEVNULL) as process:
            try:
                yield file
            finally:
                process.terminate()


def test_a_program_is_stopped_and_started_by_those_who_may(file):
    me, name = user_name(os.geteuid()), "all:sleeper"
    boss = Supervisord(str(file), me)

    def pid():
        with suppress(OSError):
            return boss.statuses()[name].pid

    first = wait_until(pid, "the program")
    for _ in range(2):
        boss.order_stop(name)
        wait_until(lambda: boss.state(name) == "STOPPED", "its end")
    assert not is_alive(first)
    for _ in range(2):
        boss.order_start(name)
    assert is_alive(pid())
    assert [one.command for one in boss.programs()] == [["sleep", "600"]]

    with pytest.raises(OSError, match="BAD_NAME"):
        boss.state("absent")
    if "unix" in file.read_text():
        with pytest.raises(OSError, match="is not served by somebody-else"):
            Supervisord(str(file), "somebody-else").statuses()
    file.write_text(file.read_text().replace("secret", "guess"))
    with pytest.raises(OSError, match="401"):
        Supervisord(str(file), me).statuses()
