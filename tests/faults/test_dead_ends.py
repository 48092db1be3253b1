"""States that would never end by themselves, however long a reset waited."""

import os
import shutil
import socket
import time
from pathlib import Path

import psutil
import pytest

from pbsreset.testing.contract.lab import is_alive, wait_until
from tests.faults.scene import ROUTES

LONG = pytest.mark.long
REAL = pytest.mark.real("openpbs")


def removed_output(scene):
    """The MoM's child that should clear this job away crashes."""
    scene.lab.pbs("qsub", "-Roe", "--", "/bin/true", user=scene.lab.user)


def node_deleted_behind_the_mom(scene):
    lab = scene.lab
    (job,) = lab.start()
    scene.kill("pbs_mom")
    lab.pbs("qdel", "-Wforce", job)
    lab.qmgr(f"delete node {lab.node}")
    lab.run(lab.bin.parent / "sbin/pbs_mom")


@REAL
@pytest.mark.parametrize(
    "cause", [removed_output, pytest.param(node_deleted_behind_the_mom, marks=LONG)]
)
def test_a_record_that_the_mom_would_keep_for_good_is_reported_and_dropped(scene, cause):
    lab = scene.lab
    lab.have_files_read()
    cause(scene)
    wait_until(lambda: lab.leftovers() and not lab.jobs(), "only the record to be left")
    status = lab.pbsreset("status")
    assert status.code == 1 and "job record" in status.out

    outcome = lab.pbsreset("--timeout", "40")

    if cause is node_deleted_behind_the_mom:
        left = lab.leftovers()
        lab.qmgr(f"create node {lab.node}")
        # The record has gone, though no job could run without a node.
        assert (left, outcome.code) == ([], 1) and "there is none" in outcome.err
        outcome = lab.pbsreset()
    assert outcome.code == 0, outcome
    scene.assert_reached()
    lab.assert_runs_a_job()


@REAL
@LONG
def test_a_record_that_needs_a_risky_restart_fails_at_once_with_the_way_out(scene):
    lab = scene.lab
    removed_output(scene)
    wait_until(lambda: lab.leftovers() and not lab.jobs(), "only the record to be left")
    lab.conf.touch()
    outcome = lab.pbsreset("--timeout", "3000")
    assert outcome.code == 1 and str(lab.conf) in outcome.err and "--strategy purge" in outcome.err
    lab.reset(*ROUTES["purge"])
    scene.assert_reached()


@REAL
def test_a_periodic_hook_with_no_script_is_put_back(scene):
    lab = scene.lab
    lab.qmgr("create hook bare event=periodic,freq=60", undo="delete hook bare")
    scene.expected = lab.configuration()
    lab.submit(state="held")
    lab.reset()
    scene.assert_reached()


@pytest.mark.thorough
def test_under_qdel_an_escaped_process_that_keeps_submitting_is_killed(scene):
    lab = scene.lab
    loop = lab.script(f"while :; do {lab.bin}/qsub -f -h -- /bin/true; done >/dev/null")
    lab.start(f"(setsid sh {loop} &); (setsid sh {loop} &); exec {lab.sleep}")
    wait_until(lambda: lab.count("held") >= 2, "it to submit")
    lab.reset("--strategy", "qdel", "--timeout", "120")
    scene.assert_reached()


@REAL
@LONG
def test_a_management_hook_that_hangs_gives_way_to_restore(scene):
    lab = scene.lab
    scene.prepare("restore")
    scene.load("restore")
    scene.keep_spare_home()
    armed = lab.scratch / "armed"
    code = f"import os, time\nif os.path.exists('{armed}'):\n    time.sleep(500)\n"
    lab.hook("slow", "management", code, alarm=600)
    armed.touch()
    report = lab.reset("--baseline", "saved", "--timeout", "60")
    assert report["strategy"] == "restore" and "no answer" in report["reason"]
    scene.assert_reached()


@REAL
def test_a_child_of_the_server_that_is_no_hook_survives(scene):
    """One that sends a mail is too quick to catch. One that moves a job is the same kind."""
    lab = scene.lab
    scene.prepare("qdel")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        (job,) = lab.submit(state="queued")
        destination = f"workq@localhost:{silent.getsockname()[1]}"
        mover = lab.spawn(lab.bin / "qmove", destination, job)
        lab.undo.callback(mover.wait)
        lab.undo.callback(mover.kill)
        (child,) = wait_until(psutil.Process(scene.pid("pbs_server")).children, "the child")
        wait_until(lambda: time.time() > child.create_time() + 2, "it to be no longer new")
        assert lab.reset("status")["job_processes"] == 0 and is_alive(child.pid)


@pytest.fixture
def small_home(scene):
    """The home and the state directory on one disk of 400 MB."""
    lab, disk = scene.lab, scene.lab.home.parent
    if not os.path.ismount(disk):
        pytest.skip("needs a home on a disk of its own")
    spare = lab.scratch / "home"

    def move(*mounting):
        lab.init_script("stop")
        lab.run("cp", "-a", lab.home, spare)
        lab.run(*mounting)
        if not lab.home.exists():
            lab.run("cp", "-a", spare, lab.home)
        shutil.rmtree(spare)
        lab.start_daemons()

    move("mount", "-t", "tmpfs", "-o", "size=400m,mode=755", "tmpfs", disk)
    lab.undo.callback(move, "umount", "--lazy", disk)
    scene.state = Path(f"{lab.home}.pbsreset")
    scene.archives = scene.state / "archives"
    lab.environment["PBSRESET_STATE_DIR"] = str(scene.state)
    return disk


@REAL
@LONG
@pytest.mark.parametrize("route", ROUTES)
def test_a_job_whose_output_fills_the_disk_is_removed(scene, small_home, route):
    lab = scene.lab
    scene.prepare(route)
    script = lab.script(f"cat /dev/zero; exec {lab.sleep}")
    lab.pbs("qsub", "-f", "--", "/bin/sh", script, user=lab.user)
    wait_until(lambda: not shutil.disk_usage(small_home).free, "the disk to fill")
    assert "no space is left" in lab.pbsreset("status").out
    report = lab.reset(*ROUTES[route])
    assert any("output was cut" in warning for warning in report["warnings"])
    scene.assert_reached()
    lab.assert_runs_a_job()
