"""A client library in a process of its own. `client.py` takes the library's place."""

import importlib
import os
import pwd
import subprocess
import sys
from contextlib import closing

import pytest

from pbsreset.plugin import Refused, SchedulerContext, SchedulerError, TimedOut
from pbsreset.plugin.model import Request
from pbsreset.testing.contract.lab import is_alive, wait_until
from pbsreset.toolkit.worker import Rejected, Worker

CLIENT = """
import os, resource, time

class Client:
    def __init__(self, library):
        os.stat(library)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    def connect(self):
        os.write(1, b"a library that prints")
    def ids(self):
        return os.getpid(), os.getuid()
    def refuse(self):
        raise OSError(15001, "no such job")
    def crash(self):
        os.abort()
    def hang(self, kills_parent=False):
        if kills_parent:
            os.kill(os.getppid(), 9)
        time.sleep(600)
"""


@pytest.fixture
def context():
    return SchedulerContext(Request())


@pytest.fixture
def make(tmp_path, monkeypatch, context):
    (tmp_path / "vendor").mkdir()
    (tmp_path / "vendor/client.py").write_text(CLIENT)
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("vendor")
    yield lambda library="/", user=None: closing(
        Worker(context, "vendor.client:Client", [library], dict, lambda: None, user)
    )
    del sys.modules["vendor"]


def test_a_refusal_keeps_the_connection_and_a_crash_gets_a_new_one(make):
    with make() as worker:
        first = worker.request("answer", "ids")
        with pytest.raises(Rejected, match="would not delete: no such job"):
            worker.request("delete", "refuse")
        assert worker.request("answer", "ids") == first
        with pytest.raises(SchedulerError, match="the client library crashed"):
            worker.request("list", "crash")
        assert worker.request("answer", "ids") != first


def test_one_that_hangs_is_killed_at_the_deadline(make, context):
    with make() as worker:
        pid, _ = worker.request("answer", "ids")
        with context.deadline.limited(0.1), pytest.raises(TimedOut, match="the server to list"):
            worker.request("list", "hang")
        assert not is_alive(pid)


def test_a_library_that_does_not_load_is_a_refusal(make):
    with make("/no/such.so") as worker, pytest.raises(Refused, match="/no/such"):
        worker.request("answer", "ids")


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_it_acts_as_the_given_user(make):
    nobody = pwd.getpwnam("nobody")
    with make(user=nobody) as worker:
        assert worker.request("answer", "ids")[1] == nobody.pw_uid


def test_it_dies_with_its_owner_even_inside_the_library(make, tmp_path):
    code = """
import vendor
from pbsreset.plugin.context import Request, SchedulerContext
from pbsreset.toolkit.worker import Worker
worker = Worker(SchedulerContext(Request()), "vendor.client:Client", ["/"], dict, lambda: None)
print(worker.request("answer", "ids")[0], flush=True)
worker.request("list", "hang", True)
"""
    owner = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    wait_until(lambda: not is_alive(int(owner.stdout)), "the worker to die")
