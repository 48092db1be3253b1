"""Which daemons a container depends on, and which folders a user can reach."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from pbsreset.testing.contract.lab import wait_until
from pbsreset.toolkit.onhost.prerequisites import closed_folder

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")

CONTAINER = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
ASK = """
from pbsreset.toolkit.onhost import census, layout, prerequisites
class One(layout.Layout):
    process_names = ("served",)
    expected = lambda self, everyone: []
    identify = lambda self, process: "served"
found = census.Census(One())
print(prerequisites.keeps_container_alive(found.members("served")[0], found) or "", end="")
"""
# An entrypoint, and whether its container ends with the daemon `served`.
ENTRYPOINTS = {
    "first": ("exec served 60", True),
    "tini": ("exec tini -- served 60", True),
    "tini-and-script": ("exec tini -- sh -c 'served 60; true'", True),
    "script": ("sleep 60 & served 60; true", True),
    "wait": ("served 60 & main=$!; setsid -f sleep 60; wait $main", True),
    "wait-beside-tail": ("served 60 & main=$!; sleep 60 & wait $main", True),
    "background": ("served 60 & sleep 60; true", False),
    "background-then-exec": ("served 60 & exec sleep 60", False),
    "adopted": ("exec tini -- sh -c 'setsid -f served 60; exec sleep 60'", False),
    "detached": ("setsid -f served 60; sleep 60 & wait", False),
}


@pytest.mark.parametrize(("script", "ends"), ENTRYPOINTS.values(), ids=ENTRYPOINTS)
def test_whether_a_container_would_end_with_a_daemon(tmp_path, script, ends):
    if "tini" in script and not shutil.which("tini"):
        pytest.skip("needs tini")
    if subprocess.run([*CONTAINER, "true"], capture_output=True).returncode:
        pytest.skip("needs namespaces")
    shutil.copy(shutil.which("sleep"), tmp_path / "served")

    def inside(name):
        return [one for one in container.children(recursive=True) if one.name() == name]

    with psutil.Popen(
        [*CONTAINER, "bash", "-c", script],
        env={**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as container:
        try:
            wait_until(lambda: inside("served"), "the daemon")
            wait_until(lambda: "sleep" not in script or inside("sleep"), "the rest")
            enter = ["nsenter", f"--target={container.children()[0].pid}", "--pid", "--mount"]
            said = subprocess.check_output([*enter, sys.executable, "-c", ASK], text=True)
            assert ("the container would end" in said) == ends
            if ends:
                inside("served")[0].kill()
                container.wait(30)
        finally:
            with suppress(psutil.NoSuchProcess):
                container.kill()


def test_a_closed_folder_is_named_unless_the_user_may_enter_it():
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        home = Path(name, "open/home")
        home.mkdir(parents=True)

        assert f"user nobody cannot enter {name}," in closed_folder({str(home): "nobody"})
        assert "there is no user no-such-user" in closed_folder({str(home): "no-such-user"})
        shutil.chown(name, "nobody")
        assert closed_folder({str(home): "nobody"}) is None
