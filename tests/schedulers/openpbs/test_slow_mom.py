"""A MoM is slow to receive a job or to start it, though its process looks well."""

import ctypes
import os
import threading
import time

import psutil
import pytest

import pbsreset
from pbsreset.testing.contract.lab import wait_until

pytestmark = [pytest.mark.real("openpbs"), pytest.mark.long]

_PTRACE_SEIZE, _PTRACE_INTERRUPT = 0x4206, 0x4207
_STALL_SECONDS = 3


def stall_the_moms_network(lab):
    """For some seconds, stop each of its threads but the first, which a health check sees."""
    mom, results = psutil.Process(lab.daemon_pids()["pbs_mom"]), []

    def trace():
        threads = [one.id for one in mom.threads() if one.id != mom.pid]
        requests = [(kind, one) for one in threads for kind in (_PTRACE_SEIZE, _PTRACE_INTERRUPT)]
        results.append({ctypes.CDLL(None).ptrace(*request, None, None) for request in requests})
        # The threads are released when their tracer ends.
        time.sleep(_STALL_SECONDS)

    tracer = threading.Thread(target=trace)
    tracer.start()
    lab.undo.callback(tracer.join)
    assert wait_until(lambda: results, "the stall") == [{0}]


def job_files(lab):
    return {*lab.home.glob("aux/*"), *lab.home.glob("spool/*.[OE][UR]")}


@pytest.mark.parametrize("strategy", ["qdel", "fast-kill"])
def test_a_job_that_was_on_its_way_does_not_arrive_after_the_reset(lab, strategy):
    folder, before = lab.home / "mom_priv/jobs", job_files(lab)
    untouched = folder.stat().st_mtime_ns
    stall_the_moms_network(lab)
    lab.wait_for_state(lab.submit(), "running")

    pbsreset.reset(strategy, scheduler="openpbs")

    # The job has come and gone.
    assert folder.stat().st_mtime_ns != untouched
    lab.assert_empty()
    lab.assert_runs_a_job()
    wait_until(lambda: not lab.leftovers(), "the MoM to clear that job away")
    assert job_files(lab) == before


def test_a_job_that_was_being_started_leaves_no_files(lab):
    def forks():
        return [child for child in mom.children() if child.name() == "pbs_mom"]

    mom, before = psutil.Process(lab.daemon_pids()["pbs_mom"]), job_files(lab)
    (job,) = lab.submit(state="held")
    # The fork that starts a job first writes its node file. With a pipe there, it has to wait.
    os.mkfifo(pipe := lab.scratch / "nodes")
    (lab.home / "aux" / job).symlink_to(pipe)
    lab.pbs("qrls", job)
    wait_until(forks, "the MoM's fork")

    with lab.spawn("sh", "-c", f"sleep {_STALL_SECONDS}; timeout 30 cat {pipe}"):
        pbsreset.reset("fast-kill", scheduler="openpbs")

    wait_until(lambda: not forks(), "the fork to end")
    lab.assert_empty()
    assert job_files(lab) == before
