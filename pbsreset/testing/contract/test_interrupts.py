"""SIGINT or SIGTERM during any step loses nothing, and the next run reaches the end state."""

import json
import random
import signal

import pytest

from pbsreset.testing.contract.witness import files_under, whole_lines

# The real command, which sends itself a signal some seconds into a step. It prints when each step
# began, as the last line of its standard error.
_INTERRUPTING = """
import contextlib, json, os, sys, threading, time
from pbsreset.cli import main, terminal
number, step, seconds, *words = sys.argv[1:]
began = {}
def progress(text):
    if text == step and text not in began:
        timer = threading.Timer(float(seconds), os.kill, (os.getpid(), int(number)))
        timer.daemon = True
        timer.start()
        timer.join(None if seconds == "0" else 0)
    began.setdefault(text, time.monotonic())
terminal.progress_line = lambda: contextlib.nullcontext(progress)
code = main.main(words)
print(json.dumps(began), file=sys.stderr)
sys.exit(code)
"""
_ROUTES = [
    pytest.param("qdel"),
    pytest.param("fast-kill", marks=pytest.mark.needs("force")),
    pytest.param("purge", marks=pytest.mark.needs("purge")),
    pytest.param("restore", marks=pytest.mark.needs("baselines")),
]
_SIGNALS = pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGTERM], ids=lambda one: one.name
)


def _interrupted(lab, arguments, number, step, seconds=0):
    python, _, _, *words = lab.command(*arguments)
    return lab.run(python, "-c", _INTERRUPTING, int(number), step, seconds, *words, check=False)


def _assert_next_run_finishes(lab, configuration, moment):
    """A plain reset, since that is what the message advises, and it repairs no configuration."""
    report = lab.reset()
    lab.assert_empty()
    assert lab.configuration() == configuration, (moment, report)


def test_an_interrupt_puts_scheduling_back_and_the_next_run_finishes(lab):
    configuration = lab.configuration()
    lab.start()

    outcome = _interrupted(lab, [], signal.SIGINT, "record each job's processes")

    assert outcome.code == 1 and "interrupted; run pbsreset again" in outcome.err
    assert lab.configuration() == configuration and lab.count("running") == 1
    _assert_next_run_finishes(lab, configuration, "before the removal")


def _steps_begun(outcome):
    return json.loads(outcome.err.splitlines()[-1])


def _interrupt_every_step(lab, arguments, number, prepare):
    """Time one whole run, then interrupt one at the start of each step, and one within it.

    `prepare` is called before each run. Yields each run's outcome, and a text that describes it.
    """
    dice = random.Random(f"{arguments[:2]} {number.name}")
    prepare()
    whole = _interrupted(lab, [*arguments, "--json"], number, "no such step")
    assert whole.code == 0, whole
    steps, began = whole.json["steps"], _steps_begun(whole)

    for step, following in zip(steps, [*steps[1:], steps[-1]]):
        for seconds in sorted({0, dice.uniform(0, began[following] - began[step])}):
            prepare()
            outcome = _interrupted(lab, arguments, number, step, seconds)
            moment = f"{seconds:.3f} s into {step!r}: {outcome}"
            # A run that was quicker than the first may have finished before its signal came.
            is_late = seconds and ("verified healthy" in outcome.out or step in steps[-3:])
            assert "interrupted" in outcome.err or is_late, moment
            yield outcome, moment


@pytest.mark.long
@pytest.mark.parametrize("strategy", _ROUTES)
@_SIGNALS
def test_an_interrupt_during_every_step(lab, strategy, number, monkeypatch):
    monkeypatch.setitem(lab.environment, "PBSRESET_STATE_DIR", str(lab.scratch / "state"))
    arguments = ["--strategy", strategy]
    if strategy == "restore":
        lab.reset("baseline", "save", "site")
        arguments += ["--baseline", "site"]
    configuration, bystander = lab.configuration(), lab.bystander()

    for _, moment in _interrupt_every_step(lab, arguments, number, lab.start):
        _assert_next_run_finishes(lab, configuration, moment)

    assert bystander.poll() is None
    lab.assert_runs_a_job()


@pytest.mark.long
@pytest.mark.needs("wipe")
@_SIGNALS
def test_an_interrupted_wipe_leaves_the_old_home_or_the_new_one(lab, number, monkeypatch):
    monkeypatch.setitem(lab.environment, "PBSRESET_STATE_DIR", str(lab.scratch / "state"))
    archives, before = lab.scratch / "archives", {}
    defaults = lab.default_configuration()

    def prepare():
        lab.open()
        lab.change_configuration()
        lab.start()
        before.update(configuration=lab.configuration(), lines=whole_lines(lab.log_files()))
        before.update(bystander=lab.bystander())
        assert before["configuration"] != defaults

    arguments = ["--strategy", "wipe", "--archive-dir", archives]
    for outcome, moment in _interrupt_every_step(lab, arguments, number, prepare):
        # The new home stays once its daemons have started, which is when this step begins.
        is_new = "verify that no job or process is left" in _steps_begun(outcome)
        _assert_next_run_finishes(lab, defaults if is_new else before["configuration"], moment)
        kept = whole_lines([*lab.log_files(), *files_under(archives)])
        assert before["lines"] - kept == set(), moment
        assert before["bystander"].poll() is None, moment

    lab.assert_runs_a_job()
