"""Every way that a job can end, on a private Slurm."""

import os
import subprocess
import sys
import time

import pytest

import pbsreset
from pbsreset import Refused, UsageError
from pbsreset.plugin.model import ISOLATION_MARKER
from pbsreset.schedulers.slurm.ending import Ending
from pbsreset.testing import CleanPbs, PrivateScheduler
from pbsreset.testing.contract.lab import wait_until

STATES = {
    "timeout": "TIMEOUT",
    "node-fail": "NODE_FAIL",
    "preempted": "PREEMPTED",
    "out-of-memory": "OUT_OF_MEMORY",
}
# It notes SIGTERM, and goes on.
STUBBORN = "trap ': > asked' TERM; echo $$ > pid; while :; do sleep 0.1 & wait; done"
real = pytest.mark.real("slurm")


def run(*words):
    return subprocess.check_output(words, text=True).strip()


def state(job):
    return run("squeue", "-htall", "-j", job, "-o%T")


def submit(*options, script="sleep 600"):
    return run("sbatch", "--parsable", "-o/dev/null", *options, "--wrap", script)


@pytest.fixture(scope="module")
def shared():
    with PrivateScheduler("slurm", nodes=2, set_environment=False) as private:
        yield private


@pytest.fixture
def private(shared, monkeypatch, tmp_path):
    for name, value in shared.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    yield shared
    run("scancel", "--me")
    wait_until(lambda: not run("squeue", "-h"), "the jobs to go")


@real
@pytest.mark.parametrize("how", STATES)
def test_the_job_ends_so_and_all_else_goes_on(private, tmp_path, how):
    bystanders = [submit("-w", "node2" if how == "node-fail" else "node1") for _ in range(2)]
    job = submit("-w", "node1", script=STUBBORN)
    follower = submit("-N2", f"--dependency=afternotok:{job}", script="true")
    wait_until(lambda: (tmp_path / "pid").exists(), "the job to begin")
    wait_until(lambda: {*map(state, bystanders)} == {"RUNNING"}, "the others to begin")
    settings = run("scontrol", "-a", "show", "partition")

    run(sys.executable, "-m", "pbsreset", "end", job, "--as", how)

    assert state(job) == STATES[how]
    if (private.folder / "slurm/database").exists():
        assert run("sacct", "-nXPj", job, "-o", "state") == STATES[how]
    assert not run("sh", "-c", "ps -o stat= -p $(cat pid) | grep -v Z || :")
    assert (tmp_path / "asked").exists() or how in ("node-fail", "out-of-memory")
    assert [*map(state, bystanders)] == ["RUNNING"] * 2
    assert run("scontrol", "-a", "show", "partition") == settings
    wait_until(lambda: state(follower) == "COMPLETED", "a job that needs both nodes")


@real
@pytest.mark.parametrize("how", STATES)
def test_steps_and_detached_processes_end_with_their_job(private, tmp_path, how):
    script = "echo $$ >> pids; exec sleep 600"
    # Slurm may send SIGTERM to a step before its script. One task holds the step open meanwhile.
    holding = '[ $SLURM_PROCID = 0 ] || trap "" TERM; ' * (how in ("timeout", "preempted"))
    step = f"srun sh -c '{holding}{script}'"
    job = submit("-N2", script=f"(setsid sh -c '{script}' &); {step}; : > went-on")
    pids = tmp_path / "pids"
    wait_until(lambda: pids.exists() and len(pids.read_text().split()) == 3, "the job to begin")

    run(sys.executable, "-m", "pbsreset", "end", job, "--as", how)

    assert state(job) == STATES[how] and not (tmp_path / "went-on").exists()
    assert not run("sh", "-c", 'ps -o stat= -p "$(paste -sd, pids)" | grep -v Z || :')


@real
@pytest.mark.long
@pytest.mark.parametrize("how", ["node-fail", "out-of-memory"])
def test_a_script_gets_no_further_however_late_it_is_killed(private, tmp_path, monkeypatch, how):
    step = "srun sh -c 'echo >> begun; exec sleep 600'"
    job = submit("-N2", script=f"trap ': > asked' TERM; {step}; : > went-on")
    begun, kill = tmp_path / "begun", Ending._kill_tasks
    wait_until(lambda: begun.exists() and begun.stat().st_size == 2, "the job to begin")

    def kill_late(*arguments):
        time.sleep(2)
        kill(*arguments)

    monkeypatch.setattr(Ending, "_kill_tasks", kill_late)

    pbsreset.end_job(job, how)

    assert (state(job), os.listdir(tmp_path)) == (STATES[how], ["begun"])


@real
def test_one_task_of_an_array_ends_from_a_test(private):
    with CleanPbs(scope="own") as clean:
        array = submit("--array=1-2", "--time=5")
        with pytest.raises(Refused, match="has 2 parts"):
            clean.end(array, "timeout")
        wait_until(lambda: state(f"{array}_1") == "RUNNING", "the first task")
        clean.end(f"{array}_2", "timeout")
        assert [state(f"{array}_{task}") for task in (1, 2)] == ["RUNNING", "TIMEOUT"]
        assert run("squeue", "-hj", f"{array}_1", "-o%l") == "5:00"


@real
@pytest.mark.parametrize(
    ("how", "ended", "options"),
    [("preempted", 1, "--nodelist=node1"), ("node-fail", 2, "--exclusive")],
)
def test_an_arrays_other_task_goes_on_as_it_was(private, how, ended, options):
    array = submit("--array=1-2", options)
    other = f"{array}_{3 - ended}"
    wait_until(lambda: state(f"{array}_1") == state(f"{array}_2") == "RUNNING", "both tasks")

    pbsreset.end_job(f"{array}_{ended}", how)

    assert (state(f"{array}_{ended}"), state(other)) == (STATES[how], "RUNNING")
    assert "Requeue=1" in run("scontrol", "show", "job", other)


@real
def test_what_cannot_be_done_is_refused_and_changes_nothing(private):
    held, jobs = submit("--hold"), [submit("-w", "node1") for _ in range(2)]
    wait_until(lambda: {*map(state, jobs)} == {"RUNNING"}, "the jobs to begin")
    reasons = {
        held: "is PENDING .JobHeldUser",
        jobs[0]: f"would end other jobs too .{jobs[1]}",
        "7": "there is no job 7",
        "1,2": "is no job's id",
    }
    for job, reason in reasons.items():
        with pytest.raises(Refused, match=reason):
            pbsreset.end_job(job, "node-fail")
    assert [*map(state, [held, *jobs])] == ["PENDING", "RUNNING", "RUNNING"]


def test_an_unknown_end_is_a_usage_error():
    with pytest.raises(UsageError, match="did you mean timeout"):
        pbsreset.end_job(1, "time-out")


@pytest.mark.skipif(os.path.exists(ISOLATION_MARKER), reason="all is private here")
def test_the_machines_own_slurm_is_refused(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    for name in ("scontrol", "sinfo"):
        (tmp_path / "bin" / name).write_text("#!/bin/sh\necho slurm 22.05.8\n")
        (tmp_path / "bin" / name).chmod(0o755)
    (tmp_path / "slurm.conf").write_text(f"SlurmctldHost=localhost\nStateSaveLocation={tmp_path}")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))

    with pytest.raises(Refused, match="only on a private scheduler"):
        pbsreset.end_job(1, "timeout", scheduler="slurm", server="localhost")
