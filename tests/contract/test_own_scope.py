"""A test run with the scope "own" removes only the jobs that its user has submitted since."""

import subprocess
import sys

import pytest

_RUN = """
import sys
from pbsreset.testing import CleanPbs

with CleanPbs(sys.argv[2], scope="own", scheduler=sys.argv[1]):
    print("begun", flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize(
    "strategy", ["qdel", pytest.param("fast-kill", marks=pytest.mark.thorough)]
)
def test_older_jobs_and_other_users_jobs_go_on(lab, strategy):
    if lab.scheduler == "torque":
        lab.set_server("owner_purge", "True")
    older = lab.start(f"exec {lab.sleeper('job/older')}") + lab.submit(state="held")
    processes = lab.processes("job/older")
    words = [sys.executable, "-c", _RUN, lab.scheduler, strategy]
    with lab.spawn(*words, user=lab.user, stdout=subprocess.PIPE) as run:
        assert run.stdout.readline() == b"begun\n"
        lab.start(f"exec {lab.sleeper('job/newer')}")
        lab.submit(state="held")
        if "two_users" in lab.features:
            older += lab.submit(user=lab.other_user, state="held")
    assert run.returncode == 0
    assert sorted(job.id for job in lab.jobs()) == sorted(older)
    assert (lab.processes("job/older"), lab.processes("job/newer")) == (processes, [])
