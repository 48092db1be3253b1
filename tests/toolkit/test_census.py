"""Finding a daemon while it moves into the background."""

import os
import shutil
import signal
import subprocess

from pbsreset.testing.contract.lab import is_alive, wait_until
from pbsreset.toolkit.onhost import processes
from pbsreset.toolkit.onhost.census import Census
from pbsreset.toolkit.onhost.layout import Daemon, Layout


def test_a_daemon_that_forks_between_the_scan_and_its_identification_is_found(tmp_path):
    program = tmp_path / f"d{os.getpid()}"
    shutil.copy("/bin/sh", program)
    script = f"mkfifo {tmp_path}/never; echo; read go; (read never <{tmp_path}/never) & echo $!"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    children = []

    class Forking(Layout):
        process_names = (program.name,)

        def expected(self, everyone):
            return ["daemon"]

        def daemon(self, name):
            return Daemon()

        def identify(self, process):
            if not children:
                parent.stdin.close()
                children.append(int(parent.stdout.readline()))
                wait_until(lambda: not is_alive(parent.pid), "the parent to end")
            return "daemon" if "OURS" in (processes.environment(process.pid) or {}) else None

    with subprocess.Popen(
        [program, "-c", script], env={**os.environ, "OURS": ""}, **pipes
    ) as parent:
        parent.stdout.readline()
        try:
            census = Census(Forking())
        finally:
            for pid in children:
                os.kill(pid, signal.SIGKILL)

    assert [one.pid for one in census.members("daemon")] == children
