"""A cold route that fails leaves the old home, running."""

import signal
import sys
from pathlib import Path

import pytest

from tests.faults.scene import ROUTES
from tests.faults.test_interruptions import SIGNAL_AT_STEP, interrupt_at

LONG = pytest.mark.long

# The real command, with a new home that gets the fault in argv[1] just before its daemons start.
# With argv[2], the process is killed once the old home is partly back.
SPOILING = """
import contextlib, os, sys
from pbsreset.cli import main, terminal
from pbsreset.toolkit.onhost import files, old_home
spoiled, killed, *words = sys.argv[1:]
def progress(text):
    if text == "start the daemons":
        files.remove(spoiled)
        open(spoiled, "w").close()
        if killed:
            link, pids = os.link, iter([None, None, os.getpid()])
            os.link = lambda *a, **k: os.kill(pid, 9) if (pid := next(pids)) else link(*a, **k)
terminal.progress_line = lambda: contextlib.nullcontext(progress)
sys.exit(main.main(words))
"""


def spoil(scene, route, killed=""):
    python, _, _, *words = scene.lab.command(*ROUTES[route])
    datastore = scene.lab.home / "datastore"
    return scene.lab.run(python, "-c", SPOILING, datastore, killed, *words, check=False)


def old_homes(lab):
    return list(lab.home.glob(".pbsreset-old-*"))


@pytest.fixture
def changed(scene):
    """Saved, then changed and loaded."""
    scene.prepare("restore")
    scene.load("restore")
    scene.keep_spare_home()
    return scene.lab.configuration()


@pytest.mark.parametrize("route", ["restore", pytest.param("wipe", marks=LONG)])
def test_a_new_home_that_does_not_start_gives_way_to_the_old_one(scene, changed, route):
    lab = scene.lab
    outcome = spoil(scene, route)
    assert outcome.code == 1 and "went back to the old home" in outcome.err, outcome
    assert lab.count("held") == 1 and not old_homes(lab)
    scene.expected = changed
    lab.reset()
    scene.assert_reached()
    lab.assert_runs_a_job()


@LONG
def test_a_kill_while_going_back_and_a_lost_baseline_still_leave_the_old_home(scene, changed):
    lab = scene.lab
    assert spoil(scene, "restore", killed="yes").code == -signal.SIGKILL
    lab.reset("baseline", "delete", "saved")
    assert "go back to the old home" in lab.reset()["steps"]
    scene.expected = changed
    scene.assert_reached()
    assert not old_homes(lab)


@LONG
def test_sigterm_in_the_midst_of_a_restore_goes_back(scene, changed):
    interrupt_at(scene, "restore", signal.SIGTERM, "start the daemons")
    scene.lab.reset("wait")
    assert scene.lab.count("held") == 1 and not old_homes(scene.lab)


@pytest.mark.parametrize(
    ("route", "path"),
    [
        ("restore", []),
        pytest.param("restore", ["PATH=/nowhere"], marks=LONG),
        pytest.param("wipe", ["PATH=/nowhere"], marks=LONG),
    ],
)
@pytest.mark.thorough
def test_a_cold_route_needs_no_path(scene, route, path):
    lab = scene.lab
    scene.prepare(route)
    scene.load(route)
    kept = {**lab.environment, "PBSRESET_STATE_DIR": scene.state}
    kept.pop("PATH", None)
    lab.run(
        "env", "-i", *path, *(f"{k}={v}" for k, v in kept.items()), *lab.command(*ROUTES[route])
    )
    scene.assert_reached()
    assert not old_homes(lab)


@LONG
def test_a_missing_program_is_found_out_before_anything_changes(scene, changed):
    lab, daemons = scene.lab, scene.lab.daemon_pids()
    code = "import os, pbsreset.cli.main as m; os.defpath = ''; raise SystemExit(m.main())"
    words = lab.command(*ROUTES["restore"])[3:]
    outcome = lab.run(sys.executable, "-c", code, *words, environment={"PATH": "/no"}, check=False)
    assert outcome.code == 3 and "which is not installed" in outcome.err
    assert (lab.daemon_pids(), lab.configuration()) == (daemons, changed)


@pytest.fixture
def own_files(scene):
    """Since the baseline, one was edited, one removed and one added. Gives what each holds."""
    lab = scene.lab
    edited, removed = lab.home / "mom_priv/edited.sh", lab.home / "sched_priv/removed.sh"
    added = lab.home / "site/added.sh"
    lab.undo.callback(lab.run, "rm", "-rf", edited, removed, added.parent)
    edited.write_text("before"), removed.write_text("before")
    scene.prepare("restore")
    scene.load("restore")
    edited.write_text("after"), removed.unlink(), added.parent.mkdir(), added.write_text("after")
    return lambda: [path.exists() and path.read_text() for path in (edited, removed, added)]


@pytest.mark.parametrize("route", ["restore", pytest.param("live", marks=LONG)])
def test_auto_leaves_the_sites_own_files_as_it_finds_them(scene, own_files, route):
    if route == "restore":
        scene.kill("pbs_server")
    report = scene.lab.reset(*ROUTES["to-baseline"])
    scene.assert_reached()
    assert (report["strategy"] == "restore") == (route == "restore")
    assert own_files() == ["after", False, "after"] and not old_homes(scene.lab)


def test_so_does_a_run_that_finishes_autos_restore(scene, own_files):
    lab = scene.lab
    scene.kill("pbs_server")
    python, _, _, *words = lab.command(*ROUTES["to-baseline"])
    killed = (python, "-c", SIGNAL_AT_STEP, int(signal.SIGKILL), "start the daemons", *words)
    assert lab.run(*killed, check=False).code == -signal.SIGKILL
    assert "finishing an interrupted restore" in lab.reset(*ROUTES["qdel"])["warnings"][0]
    assert own_files() == ["after", False, "after"]


def test_a_restore_that_was_asked_for_undoes_changes_to_the_sites_own_files(scene, own_files):
    scene.lab.reset(*ROUTES["restore"])
    scene.assert_reached()
    assert own_files() == ["before", "before", False] and not old_homes(scene.lab)


@pytest.mark.real("openpbs")
@LONG
def test_a_restore_keeps_the_sites_own_file_in_a_separate_mom_home(scene):
    lab, mom_home = scene.lab, scene.lab.home.with_name("mom")
    lab.init_script("stop")
    lab.undo.callback(lab.start_daemons)
    lab.undo.callback(lab.run, "rm", "-rf", mom_home)
    lab.undo.callback(lab.conf.write_text, lab.conf.read_text())
    lab.undo.callback(lab.init_script, "stop")
    lab.remove_jobs = lambda: None
    lab.conf.write_text(f"{lab.conf.read_text()}PBS_MOM_HOME={mom_home}\n")
    lab.reset("--strategy", "wipe")
    (mom_home / "mom_priv/own.sh").write_text("ours")
    lab.reset("baseline", "save", "saved")
    scene.kill("pbs_server")
    assert lab.reset(*ROUTES["to-baseline"])["strategy"] == "restore"
    assert (mom_home / "mom_priv/own.sh").read_text() == "ours"

    archive = Path(lab.reset(*ROUTES["restore"])["archive"])

    assert [file.read_text() for file in archive.rglob("own.sh")] == ["ours"]
    lab.assert_runs_a_job()
