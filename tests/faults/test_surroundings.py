"""What a restart needs besides the installation is checked before anything is stopped."""

import os
import signal
import socket
from pathlib import Path

import pytest

from pbsreset.plugin.model import ISOLATION_MARKER
from pbsreset.testing.contract.lab import wait_until
from pbsreset.testing.contract.witness import everything

pytestmark = [
    pytest.mark.real,
    pytest.mark.skipif(not os.path.exists(ISOLATION_MARKER), reason="changes the host"),
]


def close(lab, folder):
    lab.undo.callback(folder.chmod, folder.stat().st_mode)
    folder.chmod(0o700)


@pytest.mark.real("openpbs")
@pytest.mark.parametrize("strategy", ["wipe", "purge"])
def test_a_folder_that_the_datastores_user_cannot_enter(lab, strategy):
    lab.submit(state="held")
    before = everything(lab)
    close(lab, lab.home.parent)

    outcome = lab.pbsreset("--strategy", strategy)

    assert outcome.code == 3 and f"cannot enter {lab.home.parent}," in outcome.err
    lab.undo.close()
    assert everything(lab) == before


@pytest.mark.real("slurm")
def test_a_munged_that_is_not_slurms_own_and_has_died(lab):
    lab.write(lab.conf.name, lab.conf.read_text() + "AuthInfo=socket=/run/no-munged\n")
    pids = lab.running()

    outcome = lab.pbsreset("--strategy", "wipe")

    assert outcome.code == 3 and "munged does not answer" in outcome.err
    assert lab.running() == pids


@pytest.mark.long
@pytest.mark.real("openpbs", "torque")
def test_a_host_that_came_back_under_another_name_can_be_wiped(lab):
    old, named_in = socket.gethostname(), [Path("/etc/hosts"), lab.home / "pbs_environment"]
    named_in.append(lab.conf if lab.scheduler == "openpbs" else lab.home / "server_name")

    def come_back(was, name):
        for pid in lab.daemon_pids().values():
            os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not lab.daemon_pids(), "the daemons to die")
        for file in named_in:
            file.write_text(file.read_text().replace(was, name))
        socket.sethostname(name)
        lab.node = name

    come_back(old, "renamed")
    try:
        outcome = lab.pbsreset()
        assert outcome.code == 1 and "node" in outcome.err
        lab.reset("--no-preserve-state")
        lab.open()
        lab.assert_runs_a_job()
    finally:
        come_back("renamed", old)
        lab.reset("--no-preserve-state")
