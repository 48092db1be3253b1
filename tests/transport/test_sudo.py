"""The process that sudo starts. This sudo drops the environment as the real one does, no more."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import pytest

import pbsreset
from pbsreset.testing.contract.lab import is_alive, wait_until
from pbsreset.toolkit.worker import Rejected
from pbsreset.transport.sudo import RootRunner


@pytest.fixture
def install_sudo(tmp_path, monkeypatch):
    def install(script='shift 2; exec env -i HOME=/home-of-root "$@"'):
        (tmp_path / "sudo").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "sudo").chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return install


def reject():
    raise Rejected(15001, "the server said no")


def test_one_process_serves_every_call_with_the_callers_settings(install_sudo, monkeypatch):
    install_sudo()
    with closing(RootRunner()) as root:
        pid = root.call(os.getpid)
        monkeypatch.setenv("PBS_CONF_FILE", "/set/later")
        assert root.call(os.getenv, "PBS_CONF_FILE") == "/set/later"
        assert root.call(os.getenv, "HOME") == "/home-of-root"
        with pytest.raises(pbsreset.SchedulerError, match="the server said no"):
            root.call(reject)
        with root.entered(tempfile.TemporaryDirectory) as folder:
            assert os.path.isdir(folder)
        assert not os.path.exists(folder)
        earlier = signal.signal(signal.SIGALRM, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            root.call(time.sleep, 0.2)
            time.sleep(60)
        signal.signal(signal.SIGALRM, earlier)
        assert root.call(os.getpid) == pid != os.getpid()
    wait_until(lambda: not is_alive(pid), "the process to end")


def test_a_deleted_current_folder_does_not_end_it(install_sudo, monkeypatch):
    install_sudo()
    with closing(RootRunner()) as root:
        with tempfile.TemporaryDirectory() as folder:
            monkeypatch.chdir(folder)
        assert root.call(os.getcwd) == "/"


def test_it_tidies_up_and_ends_when_the_caller_is_killed(install_sudo):
    install_sudo()
    code = (
        "import os, tempfile; from pbsreset.transport.sudo import RootRunner; root = RootRunner()\n"
        "with root.entered(tempfile.TemporaryDirectory) as folder:\n"
        "    print(root.call(os.getpid), folder, flush=True); os.killpg(0, 9)"
    )
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, start_new_session=True)
    pid, folder = run.stdout.decode().split()
    wait_until(lambda: not is_alive(int(pid)), "the process to end")
    assert not Path(folder).exists()


def test_a_sudo_that_wants_a_password_is_a_refusal(install_sudo):
    install_sudo("echo 'sudo: a password is required' >&2; exit 1")
    with pytest.raises(pbsreset.Refused, match="`sudo -n` would not run"):
        RootRunner()
