"""A damaged home, a full disk, and a host that cannot find itself."""

import shutil
import socket
from pathlib import Path

import pytest

from pbsreset.testing.contract.witness import everything, files_under
from tests.faults.scene import DAEMONS, ROUTES

LONG = pytest.mark.long
COLD = ["restore", pytest.param("wipe", marks=LONG)]


def corrupt_datastore(scene):
    scene.kill("pbs_server", "datastore")
    for file in files_under(scene.lab.home / "datastore"):
        if file.parent.name != "log" and file.suffix != ".conf":
            file.write_bytes(b"garbage\n")


def half_made_datastore(scene):
    scene.kill("pbs_server", "datastore")
    for entry in (scene.lab.home / "datastore").iterdir():
        if entry.name not in ("PG_VERSION", "log"):
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()


def missing_home(scene):
    scene.kill(*DAEMONS[:-1], "datastore")
    # The job files go with the home, and with them all that ties a process to a job.
    scene.lab.kill_processes(scene.lab.tag)
    # The datastore's monitor removes its own lock file meanwhile.
    shutil.rmtree(scene.lab.home, ignore_errors=True)
    scene.planted, scene.earlier_lines = [], set()


@pytest.mark.parametrize("route", COLD)
@pytest.mark.parametrize(
    "ruin",
    [
        corrupt_datastore,
        *(pytest.param(one, marks=LONG) for one in (half_made_datastore, missing_home)),
    ],
)
def test_a_ruined_home_is_kept_unless_the_user_gives_it_up(scene, ruin, route):
    lab = scene.lab
    scene.prepare(route)
    scene.load(route)
    scene.keep_spare_home()
    ruin(scene)
    kept = {file for file in files_under(lab.home) if file.suffix not in (".pid", ".lock")}
    kept = {file for file in kept if "_priv/jobs" not in str(file) and file.name != "pbs_dblock"}

    outcome = lab.pbsreset("--timeout", "15")
    assert outcome.code == 1
    assert ("is missing" if ruin is missing_home else "server") in outcome.err
    assert kept <= set(files_under(lab.home))

    report = lab.reset(
        *(["--baseline", "saved"] if route == "restore" else ["--no-preserve-state"])
    )
    assert report["strategy"] == route
    scene.assert_reached()
    lab.assert_runs_a_job()


@LONG
def test_daemons_whose_home_was_deleted_under_them_are_replaced(scene):
    scene.prepare("restore")
    scene.keep_spare_home()
    before = scene.lab.daemon_pids()
    shutil.rmtree(scene.lab.home)
    scene.lab.reset("--baseline", "saved")
    scene.assert_reached()
    assert not any(Path(f"/proc/{pid}/cwd").exists() for pid in before.values())
    scene.lab.assert_runs_a_job()


@pytest.mark.parametrize("route", COLD)
def test_an_archive_on_another_file_system_gets_every_line(scene, route):
    scene.prepare(route)
    scene.load(route)
    modes = {file.parent.name: file.stat().st_mode for file in scene.lab.log_files()}
    report = scene.lab.reset(*ROUTES[route], *scene.archive_elsewhere())
    scene.assert_reached()
    archived = {file.parent.name: file.stat().st_mode for file in files_under(report["archive"])}
    assert modes.items() <= archived.items()


@pytest.fixture
def small_disk(scene):
    lab, place = scene.lab, scene.lab.scratch / "small"
    place.mkdir()
    lab.run("mount", "-t", "tmpfs", "-o", "size=512m", "tmpfs", place)
    lab.undo.callback(lab.run, "umount", place)
    scene.archives = place / "archives"
    return place


@pytest.mark.real("openpbs")
def test_a_full_disk_at_the_archive_is_refused(scene, small_disk):
    lab = scene.lab
    scene.load()
    lab.run("fallocate", "-l", "512M", small_disk / "filler")
    before = everything(lab)
    outcome = lab.pbsreset("--strategy", "wipe", "--archive-dir", scene.archives)
    assert outcome.code == 3 and "no space" in outcome.err
    assert everything(lab) == before


@pytest.mark.real("openpbs")
def test_a_disk_that_fills_during_the_archiving_loses_nothing(scene, small_disk):
    lab = scene.lab
    scene.prepare("restore")
    scene.load("restore")
    (lab.home / "server_logs/20010101").write_bytes(b"an old line\n" * 100_000)
    changed = lab.configuration()
    fill = f"""if True:
        import shutil, subprocess, pbsreset
        def progress(text):
            if text == "archive the logs":
                size = shutil.disk_usage("{small_disk}").free - 500_000
                subprocess.run(["fallocate", "-l", str(size), "{small_disk}/filler"], check=True)
        pbsreset.reset(
            "wipe", scheduler="openpbs", archive_dir="{scene.archives}", progress=progress
        )"""
    outcome = lab.run(lab.command()[0], "-c", fill, check=False)
    assert "ResetFailed" in outcome.err and "No space left" in outcome.err
    lab.reset("wait")
    assert lab.configuration() == changed
    scene.assert_logs_whole()

    (small_disk / "filler").unlink()
    lab.reset(*ROUTES["restore"], "--archive-dir", scene.archives)
    scene.assert_reached()
    (old,) = scene.archives.rglob("20010101*")
    assert old.read_bytes() == b"an old line\n" * 100_000


@pytest.mark.real("openpbs")
def test_a_host_name_that_resolves_only_to_loopback_is_named_as_the_cause(scene):
    lab, hosts = scene.lab, Path("/etc/hosts")
    scene.prepare("qdel")
    scene.load()
    scene.kill("pbs_server", "pbs_mom", "pbs_comm")
    original = hosts.read_text()
    try:
        hosts.write_text(f"127.0.0.1 localhost {socket.gethostname()}\n")
        wipe = lab.pbsreset("--strategy", "wipe")
        empty = lab.pbsreset("--timeout", "20")
    finally:
        hosts.write_text(original)
    assert wipe.code == 3 and "only to loopback" in wipe.err
    assert empty.code == 1 and "only to loopback" in empty.err
    lab.reset()
    scene.assert_reached()


def test_saving_a_baseline_leaves_a_datastore_behind_a_link_alone(scene):
    lab = scene.lab
    datastore, elsewhere = lab.home / "datastore", lab.home.with_name("datastore-elsewhere")
    (held,) = lab.submit(state="held")
    datastore.rename(elsewhere)
    datastore.symlink_to(elsewhere)
    try:
        lab.reset("baseline", "save", "linked")
        refusal = lab.pbsreset("--strategy", "restore", "--baseline", "linked")
    finally:
        datastore.unlink()
        elsewhere.rename(datastore)
    assert refusal.code == 3 and "no cold copy" in refusal.err
    assert (datastore / "postmaster.pid").exists()
    assert [job.id for job in lab.jobs()] == [held]


@pytest.mark.standin
def test_a_wipe_outlasts_one_failure_to_create_the_datastore(scene):
    scene.prepare("wipe")
    scene.load("wipe")
    habitat = scene.lab.bin.parent / "libexec/pbs_habitat"
    working = habitat.rename(habitat.with_name("working"))
    habitat.write_text(f"#!/bin/sh\nmv {working} {habitat}\nexit 1\n")
    habitat.chmod(0o755)

    scene.lab.reset("--strategy", "wipe")

    assert not working.exists()
    scene.assert_reached()
