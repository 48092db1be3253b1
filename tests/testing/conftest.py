import os

import pytest

# What the inner suites use to leave things behind, and to see whether any are there.
_HELPERS = """
import os, re, subprocess, time
from pathlib import Path

def pbs(*words, **options):
    return subprocess.run(words, text=True, capture_output=True, check=True, **options).stdout

def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)

def submit(*flags):
    words = ["qsub", "-f", "-o", "/dev/null", "-e", "/dev/null", "-l", "ncpus=0", *flags]
    user = USER if os.geteuid() == 0 else None
    return pbs(*words, input="exec " + SLEEP, user=user, cwd=SCRATCH).strip()

def start():
    job = submit()
    wait_for(lambda: job in pbs("qselect", "-s", "R").split())
    return job

def jobs():
    return pbs("qselect").split()

def queues():
    return sorted(re.findall(r"create queue (\\w+)", pbs("qmgr", "-c", "print server")))

def set_comment(text):
    pbs("qmgr", "-c", f"set server comment={text}")

def comment():
    return pbs("qmgr", "-c", "print server").partition(" comment = ")[2].partition("\\n")[0]
"""


@pytest.fixture
def suite(lab, pytester, monkeypatch):
    """A pytester whose tests can `from pbs_helpers import *`. The server's comment is "site"."""
    monkeypatch.setenv("PATH", f"{lab.bin}:{os.environ['PATH']}")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p pbsreset.testing.pytest.plugin -p no:cacheprovider")
    constants = f"USER, SLEEP, SCRATCH = {(lab.user, lab.sleep, str(lab.scratch))!r}"
    pytester.makepyfile(pbs_helpers=f"{_HELPERS}\n{constants}\n")
    lab.set_server("comment", "site")
    return pytester
