"""Resets that are ended by a signal. The next run finishes the work."""

import random
import signal
import subprocess
import time

import pytest

from tests.faults.scene import ROUTES

LONG = pytest.mark.long
SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGKILL]

# The real command, with a signal sent to it as the given step begins.
SIGNAL_AT_STEP = """
import contextlib, os, sys
from pbsreset.cli import main, terminal
number, step, *words = sys.argv[1:]
def progress(text):
    if text == step:
        os.kill(os.getpid(), int(number))
terminal.progress_line = lambda: contextlib.nullcontext(progress)
sys.exit(main.main(words))
"""


def interrupt_at(scene, route, number, step):
    lab = scene.lab
    python, _, _, *words = lab.command(*ROUTES[route])
    outcome = lab.run(python, "-c", SIGNAL_AT_STEP, int(number), step, *words, check=False)
    assert outcome.code == (-9 if number == signal.SIGKILL else 1), (step, outcome)
    assert "Traceback" not in outcome.err


@pytest.mark.parametrize(
    ("route", "number"),
    [
        pytest.param(route, number, id=f"{route}-{number.name}", marks=[] if quick else [LONG])
        for route in ROUTES
        for number in SIGNALS
        for quick in [(route, number) == ("fast-kill", signal.SIGKILL)]
    ],
)
def test_a_signal_at_every_step(scene, route, number):
    lab = scene.lab
    scene.prepare(route)
    scene.load(route)
    steps = lab.reset(*ROUTES[route], "--dry-run")["steps"]
    for step in steps:
        if step != steps[0]:
            scene.load(route)
        interrupt_at(scene, route, number, step)
        if number != signal.SIGKILL and route in ("qdel", "fast-kill"):
            assert lab.configuration() == scene.expected, step
        scene.assert_logs_whole()
        lab.reset(*ROUTES[route])
        scene.assert_reached()
    lab.assert_runs_a_job()


def kill_while_replacing(scene):
    """Leaves the home as empty as it is in the middle of a restore."""
    kill = """if True:
        import os, pbsreset
        from pbsreset.toolkit.onhost import home
        clear = home.clear
        home.clear = lambda layout: (clear(layout), os.kill(os.getpid(), 9))
        pbsreset.reset("restore", baseline="saved", scheduler="openpbs")"""
    scene.lab.run(scene.lab.command()[0], "-c", kill, check=False)
    assert [one for one in scene.lab.home.iterdir() if ".pbsreset-old-" not in one.name] == []


@pytest.mark.standin
def test_a_home_that_is_whole_again_is_not_replaced_by_a_run_that_preserves_state(scene):
    lab = scene.lab
    scene.prepare("restore")
    interrupt_at(scene, "restore", signal.SIGKILL, "verify that no job or process is left")
    lab.change_configuration()
    scene.expected = lab.configuration()
    assert lab.reset()["archive"] is None
    scene.assert_reached()


def test_a_half_replaced_home_is_finished_even_by_a_run_that_preserves_state(scene):
    scene.prepare("restore")
    scene.load("restore")
    kill_while_replacing(scene)
    report = scene.lab.reset()
    assert "finishing an interrupted restore" in report["warnings"][0]
    scene.assert_reached()


def test_sigterm_puts_scheduling_and_hooks_back_at_once(scene):
    scene.prepare("qdel")
    scene.load()
    interrupt_at(scene, "qdel", signal.SIGTERM, "record each job's processes")
    assert scene.lab.configuration() == scene.expected


@pytest.mark.thorough
def test_a_wipe_that_was_killed_before_it_destroyed_anything_is_not_finished(scene):
    scene.prepare("qdel")
    scene.load()
    interrupt_at(scene, "wipe", signal.SIGKILL, "archive the logs")
    scene.lab.reset()
    scene.assert_reached()


@pytest.mark.thorough
def test_two_kills_in_a_row_do_not_make_the_paused_state_the_earlier_one(scene):
    scene.prepare("fast-kill")
    scene.load()
    for _ in range(2):
        interrupt_at(scene, "fast-kill", signal.SIGKILL, "record each job's processes")
    assert scene.lab.configuration() != scene.expected
    assert "cut off" in scene.lab.pbsreset("status").err
    assert scene.lab.pbsreset("baseline", "save", "paused").code == 3
    scene.lab.reset()
    scene.assert_reached()


@pytest.mark.parametrize(
    ("route", "rounds"),
    [("to-baseline", 2), *(pytest.param(route, 9, marks=LONG) for route in ROUTES)],
)
@pytest.mark.thorough
def test_signals_at_random_moments(scene, route, rounds):
    lab, dice = scene.lab, random.Random(f"{route} {rounds}")
    arguments = [*ROUTES[route], *scene.archive_elsewhere()]
    scene.prepare(route)
    scene.load(route)
    length = lab.reset(*arguments)["seconds"]
    for _ in range(rounds):
        scene.load(route)
        for _ in range(dice.randint(1, 2)):
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            with lab.spawn(*lab.command(*arguments), **quiet) as reset:
                time.sleep(0.1 + dice.uniform(0, length))
                reset.send_signal(dice.choice([*SIGNALS, signal.SIGKILL]))
        lab.reset(*arguments)
        scene.assert_reached()
    lab.assert_runs_a_job()


@pytest.mark.standin
def test_an_unfinished_wipe_is_not_finished_on_another_home(scene):
    lab = scene.lab
    scene.prepare("restore")
    kill_while_replacing(scene)
    precious = lab.scratch / "elsewhere/precious"
    precious.parent.mkdir()
    precious.touch()
    outcome = lab.pbsreset("--strategy", "wipe", environment={"PBS_HOME": str(precious.parent)})
    lab.reset()
    assert outcome.code == 3 and precious.exists()
