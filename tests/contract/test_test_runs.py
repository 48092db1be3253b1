"""What a test run gets on every scheduler: only its own jobs go, and they are put into words."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from unittest import mock

import pytest

from pbsreset.testing.contract.lab import is_alive, wait_until

# The scheduler of an isolated host counts as private, and these tests are about the others.
_AS_IF_SHARED = """
from pbsreset.core.enclosing import Enclosing
from pbsreset.plugin import SiteFacts
SiteFacts.is_private, Enclosing.check = False, lambda *_: None
"""
_SUBMITTING = f"""
import json, os, sys
{_AS_IF_SHARED}
AT_IMPORT = dict(os.environ)

def test_it(clean_pbs):
    print(json.dumps(AT_IMPORT if "PBSRESET_TAG" in AT_IMPORT else dict(os.environ)), flush=True)
    sys.stdin.read()

def test_next(clean_pbs):
    pass
"""


class Pytest:
    """A run whose first test waits, while the lab submits jobs in its place or beside it."""

    def __init__(self, lab, *settings, user=None):
        (lab.scratch / "test_it.py").write_text(_SUBMITTING)
        settings = [f"-opbsreset_{one}" for one in (*settings, f"scheduler={lab.scheduler}")]
        words = [sys.executable, "-m", "pytest", "-qs", "-pno:cacheprovider", *settings]
        self._lab, self.process = lab, lab.spawn(*words, user=user, stdout=subprocess.PIPE)
        lab.undo.enter_context(self.process)
        lab.undo.callback(self.process.kill)

    @contextmanager
    def as_its_test(self):
        environment = json.loads(self.process.stdout.readline())
        with mock.patch.dict(self._lab.environment, environment):
            yield

    def output(self):
        return self.process.communicate()[0].decode()


def unfinished(lab):
    return sorted(job.id for job in lab.jobs() if job.state != "finished")


@pytest.fixture
def may_purge(lab):
    if lab.scheduler == "torque":
        lab.set_server("owner_purge", "True")


@pytest.mark.parametrize(
    "strategy", ["qdel", pytest.param("fast-kill", marks=pytest.mark.thorough)]
)
def test_the_own_scope_removes_the_tests_jobs_and_no_other(lab, strategy, may_purge):
    others = lab.start(f"exec {lab.sleeper('job/other')}") + lab.submit(state="held")
    run = Pytest(lab, "scope=own", f"strategy={strategy}", user=lab.user)
    with run.as_its_test():
        tests = lab.start(f"exec {lab.sleeper('job/test')}") + lab.submit(state="held")
        if "two_users" in lab.features:
            others += lab.submit(user=lab.other_user, state="held")
    (meanwhile,) = lab.start(f"exec {lab.sleeper('job/other')}")
    processes = lab.processes("job/other")

    mentioned, _, leaks = run.output().partition("test_it.py::test_it left:\n")

    assert run.process.returncode == 0, mentioned
    assert unfinished(lab) == sorted([*others, meanwhile])
    assert (lab.processes("job/other"), lab.processes("job/test")) == (processes, [])
    assert re.findall(r"left alone.*: job (\S+)", mentioned) == [meanwhile]
    named = re.findall(r"(?m)^  (\S+ \S+)", "\n".join(lab.own(leaks.splitlines())))
    assert sorted(named) == sorted(f"job {one}" for one in tests)


def leave_an_orphan(lab):
    """The job waits until the orphan has left its session, or it would end along with the job."""
    ready = lab.scratch / "ready"
    detached = f"setsid sh -c ': >{ready}; exec {lab.sleep}' </dev/null >/dev/null 2>&1"
    lab.submit(f"{detached} & until [ -e {ready} ]; do sleep 0.1; done")
    wait_until(lambda: ready.exists() and not unfinished(lab), "the job to end")


@pytest.mark.thorough
def test_the_own_scope_removes_an_array_and_what_an_ended_job_left(lab, may_purge):
    lab.require("arrays", "survivors")
    run = Pytest(lab, "scope=own", user=lab.user)
    with run.as_its_test():
        leave_an_orphan(lab)
        lab.start(array=2)
    assert "which has ended" in run.output()
    assert (unfinished(lab), lab.processes()) == ([], [])


@pytest.mark.long
@pytest.mark.real("openpbs")
def test_the_own_scope_removes_an_orphan_after_the_daemons_were_started_by_hand(lab):
    lab.undo.callback(lab.init_script, "stop")
    lab.init_script("restart", with_tag=False)
    lab.reset()
    run = Pytest(lab, "scope=own", user=lab.user)
    with run.as_its_test():
        leave_an_orphan(lab)
        mocked = {"PBS_JOBID": "77.x", "PBS_JOBCOOKIE": "0" * 32}
        lab.run("setsid", "-f", *lab.sleeper("helper").split(), user=lab.user, environment=mocked)
        (helper,) = wait_until(lambda: lab.processes("helper"), "the test's own helper")
    assert "which has ended" in run.output()
    assert lab.processes() == [] and is_alive(helper)


@pytest.mark.standin
@pytest.mark.parametrize("setting", ["scope=own", "session_jobs=pilot"])
def test_an_orphan_in_doubt_fails_a_reset_that_spares_other_jobs(lab, setting):
    job = {"PBS_JOBID": "77.x", "PBS_JOBCOOKIE": "0" * 32, "PBS_NODEFILE": f"{lab.home}/aux/77.x"}
    run = Pytest(lab, setting)
    with run.as_its_test():
        lab.run("setsid", "-f", *lab.sleeper("unknown").split(), environment=job)
        (pid,) = wait_until(lambda: lab.processes("unknown"), "the orphan")
    assert "no log says when that job ran" in run.output()
    assert run.process.returncode != 0 and is_alive(pid)


@pytest.mark.parametrize("scope", ["own", "all"])
def test_the_next_run_removes_a_killed_runs_job_and_not_one_submitted_since(lab, scope, may_purge):
    user = lab.user if scope == "own" else None
    killed = Pytest(lab, f"scope={scope}", user=user)
    with killed.as_its_test():
        (left,) = lab.submit(state="held")
    killed.process.kill()
    killed.process.wait()
    since = lab.submit(state="held") if scope == "own" else []

    output = Pytest(lab, f"scope={scope}", user=user).output()

    assert "2 passed" in output and f"removed: job {left} " in output, output
    assert unfinished(lab) == since


@pytest.mark.thorough
@pytest.mark.parametrize("scope", ["own", "all", "named"])
def test_a_killed_runs_job_goes_at_once_though_its_name_would_keep_it(lab, scope, may_purge):
    reach = f"server={lab.reset()['server']}" if scope == "named" else f"scope={scope}"
    user, settings = lab.user if scope == "own" else None, (reach, "session_jobs=*")
    killed = Pytest(lab, *settings, user=user)
    with killed.as_its_test():
        lab.submit(state="held")
    killed.process.kill()
    killed.process.wait()

    with Pytest(lab, *settings, user=user).as_its_test():
        assert unfinished(lab) == []


_LAYER = """
import pytest, sys

@pytest.fixture(scope="session", autouse=True)
def layer(clean_pbs_session):
    print(flush=True)
    sys.stdin.readline()
"""


@pytest.mark.thorough
@pytest.mark.real("slurm", "openpbs")
@pytest.mark.parametrize("kept_by", ["name", "layer"])
def test_a_server_that_a_test_ended_is_repaired_while_jobs_are_kept(lab, kept_by):
    if kept_by == "layer":
        (lab.scratch / "conftest.py").write_text(_LAYER)
        run = Pytest(lab)
        run.process.stdout.readline()
        lab.submit(state="held")
        run.process.stdin.write(b"\n")
        run.process.stdin.flush()
    else:
        run = Pytest(lab, "session_jobs=pilot")
    with run.as_its_test():
        lab.start()
        pid = lab.pid("slurmctld") if lab.scheduler == "slurm" else lab.daemon_pids()["pbs_server"]
        os.kill(pid, signal.SIGTERM)
        wait_until(lambda: not is_alive(pid), "the server to end")

    output = run.output()

    assert run.process.returncode == 0 and "has gone" not in output, output
    assert (unfinished(lab), lab.processes()) == ([], [])


_TRIGGERING = """
import subprocess

def test_leaves_a_pilot_and_a_trigger(clean_pbs):
    subprocess.check_call("sbatch --hold --job-name=pilot --wrap true".split())
    subprocess.check_call("strigger --set --node --down --program=/bin/true".split(), user={user!r})

def test_next(clean_pbs):
    assert subprocess.getoutput("squeue -ho %j; strigger --get --noheader") == "pilot"
"""


@pytest.mark.real("slurm")
def test_a_tests_trigger_goes_while_a_job_is_kept(lab):
    user = lab.setting("SlurmUser") if os.geteuid() == 0 else None
    (lab.scratch / "test_it.py").write_text(_TRIGGERING.format(user=user))
    settings = "-opbsreset_scheduler=slurm", "-opbsreset_session_jobs=pilot"
    assert "2 passed" in lab.run(sys.executable, "-m", "pytest", *settings).out


def test_a_run_stops_at_older_jobs_until_the_server_is_named(lab):
    (job,) = lab.start(user=lab.other_user)
    processes = lab.processes()

    refusal = Pytest(lab).output()

    assert "2 errors" in refusal and f"\n  job {job} " in refusal, refusal
    assert (unfinished(lab), lab.processes()) == ([job], processes)
    assert "set pbsreset_scope = own" in refusal
    server = re.search(r"set pbsreset_server = (\S+)", refusal)[1]

    output = Pytest(lab, f"server={server}").output()

    assert "2 passed" in output and f"removed: job {job} " in output, output
    lab.assert_empty()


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


@pytest.mark.real("slurm")
def test_the_next_run_removes_a_killed_runs_reservation_which_can_have_no_tag(lab):
    killed = Pytest(lab)
    with killed.as_its_test():
        words = ["starttime=now+600", "duration=5", "nodes=ALL", "users=root"]
        lab.slurm("scontrol", "create", "reservation", "reservationname=left", *words)
    killed.process.kill()
    killed.process.wait()
    assert "removed: reservation left" in Pytest(lab).output()
    lab.assert_empty()
