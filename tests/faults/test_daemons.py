"""Daemons that are dead or frozen before a reset, or die during it."""

import os
import shutil
import subprocess
from itertools import product

import psutil
import pytest

import pbsreset
from pbsreset.schedulers.openpbs.onhost.layout import PbsLayout
from pbsreset.testing.contract.lab import wait_until
from pbsreset.toolkit.onhost.census import Census
from tests.faults.scene import DAEMONS, PID_FILES, ROUTES

LONG = pytest.mark.long
QUICK = [
    ("pbs_server", "freeze", "qdel"),
    ("pbs_mom", "kill", "qdel"),
    ("pbs_sched", "freeze", "fast-kill"),
    ("datastore", "kill", "fast-kill"),
]


@pytest.mark.parametrize(
    ("daemon", "fault", "route"),
    [
        pytest.param(*case, marks=[] if case in QUICK else [LONG])
        for case in product(DAEMONS, ["kill", "freeze"], ROUTES)
    ],
)
def test_a_dead_or_frozen_daemon_is_brought_back(scene, daemon, fault, route):
    scene.prepare(route)
    scene.load(route)
    getattr(scene, fault)(daemon)
    report = scene.lab.reset(*ROUTES[route], "--timeout", "120")
    if report["archive"] is None:
        assert any(daemon in line for line in report["repaired"])
    scene.assert_reached()
    scene.lab.assert_runs_a_job()


@pytest.mark.real("openpbs")
def test_a_server_that_is_still_starting_is_waited_for(scene):
    lab = scene.lab
    scene.prepare("qdel")
    lab.submit(state="held")
    scene.kill("pbs_server", "datastore")
    pid_file = lab.home / PID_FILES["datastore"]
    pid_file.unlink()
    lab.run("sh", "-c", '"$0" >/dev/null 2>&1 &', lab.bin.parent / "sbin/pbs_server")
    wait_until(pid_file.exists, "the server to start its datastore")
    # Use the library, since the server may be up by the time that the command has loaded.
    pbsreset.reset(scheduler="openpbs")
    scene.assert_reached()


def test_a_server_between_two_locks_is_recognised_and_a_namesake_is_not(scene, tmp_path):
    lab, program = scene.lab, tmp_path / "pbs_server.bin"
    program.symlink_to(shutil.which("sleep"))
    with open(lab.home / PID_FILES["pbs_server"]) as lock:
        forking, namesake = (lab.spawn(program, "60", stdin=one) for one in (lock, None))
    wait_until(lambda: psutil.Process(namesake.pid).name() == program.name, "them to start")
    found = {one.pid for one in Census(PbsLayout()).members("pbs_server")}
    for process in (forking, namesake):
        process.kill()
        process.wait()
    assert forking.pid in found and namesake.pid not in found


def test_lock_files_with_recycled_pids_get_nobody_killed_and_block_nothing(scene):
    scene.prepare("qdel")
    scene.load()
    scene.kill(*DAEMONS[:-1], "datastore")
    for name in PID_FILES.values():
        file = scene.lab.home / name
        rest = file.read_text().partition("\n")[2] if file.exists() else ""
        file.write_text(f"{scene.bystander.pid}\n{rest}")
    report = scene.lab.reset()
    assert len(report["repaired"]) == len(DAEMONS)
    scene.assert_reached()
    scene.lab.assert_runs_a_job()


@pytest.mark.parametrize("route", ["qdel", pytest.param("fast-kill", marks=LONG)])
def test_jobs_that_were_force_deleted_while_their_mom_was_down_are_killed(scene, route):
    lab = scene.lab
    scene.prepare(route)
    scene.load()
    scene.kill("pbs_mom")
    for job in lab.jobs():
        lab.pbs("qdel", "-Wforce", job.id)
    assert lab.processes()
    lab.reset(*ROUTES[route], "--timeout", "60")
    scene.assert_reached()


@pytest.mark.real("openpbs")
def test_a_session_id_that_was_recycled_while_the_mom_was_down_is_spared(scene):
    if not os.access("/proc/sys/kernel/ns_last_pid", os.W_OK):
        pytest.skip("needs to choose the next pid")
    lab = scene.lab
    lab.start()
    (session,) = lab.processes()
    scene.kill("pbs_mom")
    lab.kill_processes(lab.tag)
    for _ in range(20):
        with open("/proc/sys/kernel/ns_last_pid", "w") as last:
            last.write(str(session - 1))
        if (heir := lab.bystander()).pid == session:
            break
    else:
        pytest.skip("another process took the pid")
    lab.reset("--strategy", "fast-kill")
    assert heir.poll() is None
    scene.assert_reached()


@pytest.mark.parametrize("route", [pytest.param("qdel", marks=LONG), "fast-kill"])
def test_a_server_that_dies_during_the_deletes_is_restarted(scene, route):
    lab = scene.lab
    scene.prepare(route)
    scene.load()
    lab.submit(state="held", count=210 if lab.real else 5)
    die = f"""if True:
        import os, pbsreset
        victims = [{scene.pid("pbs_server")}]
        def progress(text):
            if text.startswith("deleting") and victims:
                os.kill(victims.pop(), 9)
        print(*pbsreset.reset({route!r}, scheduler="openpbs", progress=progress).repaired)"""
    assert "pbs_server" in lab.run(lab.command()[0], "-c", die).out
    scene.assert_reached()


@pytest.mark.real("openpbs")
@pytest.mark.parametrize("kind", ["epilogue", "execjob_epilogue", "execjob_end"])
def test_a_job_stuck_behind_what_runs_at_its_end_goes(scene, kind):
    lab = scene.lab
    stuck = lab.sleeper("job/stuck")
    if kind == "epilogue":
        epilogue = lab.home / "mom_priv/epilogue"
        epilogue.write_text(f"#!/bin/sh\n{stuck}\n")
        epilogue.chmod(0o755)
        lab.undo.callback(epilogue.unlink)
    else:
        code = f"import subprocess\nsubprocess.run({stuck.split()!r})\n"
        lab.hook("stuck", kind, code, alarm=600)
    scene.expected = lab.configuration()
    lab.submit("true")
    wait_until(lambda: lab.processes("job/stuck"), f"the {kind} to hang")
    # A second job hangs the same way, but only once the reset has ended it.
    lab.start()
    lab.reset("--timeout", "60")
    scene.assert_reached()


@pytest.mark.real("openpbs")
def test_qdel_alone_names_the_job_that_will_not_go_and_resumes_scheduling(scene):
    lab = scene.lab
    lab.set_kill_delay(500)
    scene.prepare("qdel")
    lab.start(f"trap '' TERM; {lab.sleep}")
    with lab.spawn(
        *lab.command("--strategy", "qdel", "--timeout", "10"), stderr=subprocess.PIPE, text=True
    ) as reset:
        assert "timed out waiting for 1 job (1 running) to go" in reset.communicate()[1]
    assert reset.returncode == 1
    assert lab.configuration() == scene.expected
