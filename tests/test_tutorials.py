"""Follows each tutorial on a real scheduler: saves its files, runs its commands, checks its output.

Only the section Install is left out, since it needs the network.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from pbsreset import Refused
from pbsreset.plugin import SchedulerContext
from pbsreset.plugin.model import Request
from pbsreset.private import choice
from pbsreset.ptl.installation import Ptl
from pbsreset.testing import IsolatedHost

pytestmark = [pytest.mark.isolation, pytest.mark.long]

DOCS = Path(__file__).parents[1] / "docs"
_BLOCK = re.compile(r"(?ms)(.*?)^```(\w+)\n(.*?)^```")
_OUTPUT = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 600}


@pytest.fixture(autouse=True)
def _readers_shell(tmp_path, monkeypatch):
    """An empty folder, pbsreset on PATH, and no other setting of this test run's."""
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin:/sbin"
    for name in os.environ.keys() - {"HOME", "LD_LIBRARY_PATH"}:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", path)
    monkeypatch.chdir(tmp_path)


def follow(page, run):
    """`run` takes a command's words. In the output that a page shows, ... stands for any text."""
    text = re.sub(r"(?ms)^## Install$.*?(?=^## )", "", (DOCS / page).read_text())
    blocks, output = _BLOCK.findall(text), ""
    assert {"sh", "text"} <= {language for _, language, _ in blocks}
    for introduction, language, content in blocks:
        if language == "sh":
            done = run(["sh", "-exc", content], stdin=subprocess.DEVNULL, **_OUTPUT)
            output = done.stdout
            assert done.returncode == 0, output
        elif language == "text":
            for line in content.splitlines():
                assert re.search(".*".join(map(re.escape, line.split("..."))), output), output
        else:
            (name,) = re.findall(r"Save this as `(.+?)`", introduction)
            Path(name).write_text(content)


def require(scheduler):
    if scheduler not in choice.installed(SchedulerContext(Request()))[0]:
        pytest.skip(f"{scheduler} is not installed")


def test_pytest_on_a_private_slurm_as_an_ordinary_user():
    require("slurm")
    needed = [Path.cwd(), DOCS, Path(sys.executable), Path(sys.executable).resolve()]
    with IsolatedHost() as host:
        host.run(["useradd", "reader"], check=True)
        host.run(["chown", "reader", "."], check=True)
        host.run(["chmod", "o+x", *{one for path in needed for one in path.parents}], check=True)
        as_reader = ["setpriv", "--reuid=reader", "--regid=reader", "--clear-groups"]
        follow("tutorial-slurm.md", lambda words, **how: host.run([*as_reader, *words], **how))


def test_a_pbs_test_host():
    require("openpbs")
    with IsolatedHost() as host:
        host.start_scheduler("openpbs")
        follow("tutorial-pbs.md", host.run)


def test_openpbss_own_tests():
    try:
        Ptl()
    except Refused as reason:
        pytest.skip(str(reason))
    follow("tutorial-ptl.md", subprocess.run)
