"""A route falls back only to one that can cure its failure, has the time, and was announced."""

import os
import pty
import shutil
from pathlib import Path

import pytest


@pytest.fixture
def run(toy):
    for name in ("complete.py", "troubled.py"):
        shutil.copy(Path(__file__).with_name(name), toy.site)
    toy.install("troubled", schedulers={"troubled": "troubled:Troubled"})

    def run(*words, trouble="", **options):
        environment = {"TOY_TROUBLE": trouble}
        return toy.run(*words, scheduler="troubled", environment=environment, **options)

    return run


@pytest.fixture
def saved(run):
    assert run("baseline", "save", "b").code == 0


def was_replaced(toy):
    return (toy.home / "replaced").exists()


def test_a_failed_canary_does_not_cost_the_home(toy, run):
    (toy.home / "scheduling").write_text("off")
    run("baseline", "save", "b")
    outcome = run("--baseline", "b", "--canary")
    assert outcome.code == 1 and "scheduling is off" in outcome.err
    assert toy.state() == (0, "off") and not was_replaced(toy)


def test_a_node_that_is_down_does_not_cost_the_home(toy, run, saved):
    outcome = run("--baseline", "b", "--timeout", "8", trouble="node down")
    assert outcome.code == 1 and "node n1: down" in outcome.err
    assert toy.state() == (0, "on") and not was_replaced(toy)


def test_a_last_look_that_runs_out_of_time_does_not_hide_the_cause(run):
    outcome = run("--timeout", "8", trouble="node down, then slow")
    assert outcome.code == 1 and "node n1: down" in outcome.err
    assert "raise --timeout" in outcome.err and "sleep" not in outcome.err


@pytest.mark.parametrize("words", [["restore", "--baseline", "b"], ["wipe"]], ids=lambda w: w[0])
def test_a_cold_route_is_not_begun_without_the_time_to_finish(toy, run, saved, words):
    outcome = run("--strategy", *words, "--timeout", "1")
    assert outcome.code == 3 and "longer --timeout" in outcome.err
    assert toy.state() == (3, "on") and not (toy.home / "stopped").exists()


def test_auto_takes_a_live_route_when_the_quicker_cold_one_is_refused(toy, run, saved):
    for number in range(200):
        (toy.home / f"{number}.job").touch()
    (copy,) = Path(f"{toy.home}.pbsreset/baselines").glob("*.copy")
    copy.write_text("no")
    report = run("--baseline", "b", "--json").json
    assert report["ok"] and "could not use restore" in report["warnings"][0]
    assert toy.state() == (0, "on") and not was_replaced(toy)


def test_the_dry_run_and_the_question_name_the_fallbacks(toy, run, saved):
    assert run("--baseline", "b", "--dry-run", "--json").json["fallbacks"] == ["restore"]
    assert run("--dry-run", "--json").json["fallbacks"] == ["fast-kill"]
    ours, theirs = pty.openpty()
    with open(ours, "r+b", buffering=0) as terminal, open(theirs) as far_end:
        terminal.write(b"n\n")
        assert run("--baseline", "b", stdin=far_end, stderr=far_end).code == 3
        shown = os.read(ours, 4096).decode()
    assert f"fall back to restore: the contents of {toy.home}" in shown


def test_a_request_that_hangs_leaves_time_for_the_cold_route(toy, run, saved):
    report = run("--baseline", "b", "--timeout", "12", "--json", trouble="hangs").json
    assert report["ok"] and report["strategy"] == "restore" and "no answer" in report["reason"]
    assert toy.state() == (0, "on")


def test_a_setting_that_will_not_go_back_stops_neither_the_others_nor_later_resets(toy, run):
    first = run(trouble="rejects")
    assert first.code == 1 and "hook: enabled was 'true' (it has no script)" in first.err
    assert toy.state() == (0, "on")
    second = run(trouble="rejects")
    assert second.code == 0 and "gave up putting back hook: enabled" in second.err
    assert toy.state() == (0, "on") and not Path(f"{toy.home}.pbsreset/journal.json").exists()


@pytest.mark.long
def test_jobs_that_even_force_does_not_move_are_not_waited_for(toy, run):
    outcome = run(trouble="stuck")
    assert outcome.code == 1 and "stopped going away" in outcome.err
    assert toy.state() == (3, "on")
