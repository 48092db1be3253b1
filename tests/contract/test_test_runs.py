"""What a test run gets on every scheduler: the scope "own", and its jobs in words."""

import re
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
    # Slurm cannot forget only some finished jobs.
    left = [job for job in lab.jobs() if (lab.scheduler, job.state) != ("slurm", "finished")]
    assert sorted(job.id for job in left) == sorted(older)
    assert (lab.processes("job/older"), lab.processes("job/newer")) == (processes, [])


_SUITE = """
import sys

def test_fails(clean_pbs):
    print("begun", flush=True)
    sys.stdin.read()
    assert False
"""


@pytest.mark.thorough
def test_a_failed_test_shows_its_job_and_the_logs_and_the_leak_is_named(lab):
    (lab.scratch / "test_it.py").write_text(_SUITE)
    words = [sys.executable, "-m", "pytest", "-qs", f"-opbsreset_scheduler={lab.scheduler}"]
    with lab.spawn(*words, stdout=subprocess.PIPE) as run:
        assert run.stdout.readline() == b"begun\n"
        (job,) = lab.start()
        shown = run.communicate()[0].decode()
    failure, _, summary = shown.partition("test_it.py::test_fails left:")
    assert re.search(rf"- pbsreset: jobs -+\njob {re.escape(job)} \(.*running\)", failure)
    assert len(re.findall(r"- pbsreset: .* -+\n.", failure)) > 1
    assert re.match(rf"\n  job {re.escape(job)} .*{re.escape(lab.sleep)}", summary), shown
    lab.assert_empty()
