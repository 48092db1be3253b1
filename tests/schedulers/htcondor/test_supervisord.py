"""A master that supervisord runs in the foreground, as in HTCondor's own container image."""

import shutil

import psutil
import pytest

from pbsreset.testing.contract.lab import wait_until
from tests.labs.supervisord import Supervisord

pytestmark = pytest.mark.real("htcondor")


def test_a_wipe_goes_through_supervisord(lab):
    lab.pool.stop()
    boss = Supervisord(lab, {"condor": f"{shutil.which('condor_master')} -f"})
    wait_until(lambda: lab.pbsreset("status").code == 0, "the pool")
    lab.start()

    lab.reset("--strategy", "wipe")

    lab.assert_empty()
    assert psutil.Process(lab.daemon_pids()["master"]).ppid() == boss.pid
    assert boss.starts("condor") == 2
    lab.assert_runs_a_job()
