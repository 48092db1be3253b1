"""Strategies and schedulers from other distributions, sound and broken."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

BUILT_IN = {"auto", "qdel", "fast-kill", "wipe", "restore"}
VARIANT = "from toy import *\nclass It(Gentle):\n    {}\n"
UNLOADABLE = {
    "syntax": ("def (", "SyntaxError"),
    "importing": ("import no_such_module", "no_such_module"),
    "asserting": ("assert False, 'too old'", "too old"),
    "exiting": ("import sys; sys.exit('no licence')", "no licence"),
    "absent": ("", "It"),
    "number": ("It = 7", "not callable"),
    "planless": (VARIANT.format("plan = None"), "lacks the method plan"),
    "silent": (VARIANT.format("destroys = None"), "destroys"),
    "aimless": (VARIANT.format("end_states = ()"), "end_states"),
    "unordered": (VARIANT.format("end_states = {EndState.EMPTY}"), "end_states"),
    "stringly": (VARIANT.format("end_states = ('empty',)"), "end_states"),
    "demanding": (VARIANT.format("def __init__(self, setting): pass"), "setting"),
}


def install_unloadable(toy):
    for name, (source, _) in UNLOADABLE.items():
        toy.install(name, source, strategies={name: f"{name}:It"})


def test_a_foreign_strategy_is_listed_and_runs(toy):
    toy.install("gentle", strategies={"gentle": "toy:Gentle"})
    listed = toy.run("strategies", "--json", scheduler=None).json["strategies"]
    assert listed.keys() >= BUILT_IN and listed["gentle"] == "jobs, gently"
    report = toy.run("--strategy", "gentle", "--json").json
    assert report["ok"] and (report["strategy"], report["jobs_removed"]) == ("gentle", 3)
    assert "ask nicely" in report["steps"]
    assert toy.state() == (0, "on")


@pytest.mark.standin
def test_a_foreign_strategy_reaches_a_baseline_with_no_code_for_it(toy, lab):
    toy.install("gentle", strategies={"gentle": "toy:Gentle"})
    saved = lab.configuration()
    lab.reset("baseline", "save", "site")
    lab.change_configuration()
    lab.start()
    report = lab.reset("--strategy", "gentle", "--baseline", "site", environment=toy.environment)
    assert report["strategy"] == "gentle"
    lab.assert_empty()
    assert lab.configuration() == saved


def test_strategies_that_cannot_be_loaded_are_named_and_stop_nothing(toy):
    install_unloadable(toy)
    listing = toy.run("strategies", "--json", scheduler=None).json
    assert listing["strategies"].keys() >= BUILT_IN
    assert not listing["strategies"].keys() & UNLOADABLE.keys()
    outcome = toy.run()
    assert outcome.code == 0 and toy.state() == (0, "on")
    for name, (_, cause) in UNLOADABLE.items():
        for lines in (listing["warnings"], outcome.err.splitlines()):
            assert any(f"plugin {name} " in line and cause in line for line in lines), name


def test_asking_for_a_broken_strategy_gives_the_cause(toy):
    install_unloadable(toy)
    outcome = toy.run("--strategy", "importing")
    assert outcome.code == 3 and "no_such_module" in outcome.err
    assert toy.state() == (3, "on")


def test_under_a_gentle_plan_a_running_job_may_take_until_the_deadline(toy):
    source = """
import time
from toy import Toy, Workload
from pbsreset.core import runner

runner._GIVE_UP_SECONDS = 0.1

class Slow(Toy):
    def cancel(self):
        super().cancel()
        vars(self).setdefault("ends", time.monotonic() + 1)

    def look(self):
        is_running = time.monotonic() < getattr(self, "ends", 0)
        return Workload(jobs=1, running=1) if is_running else super().look()
"""
    toy.install("slow", source, schedulers={"s": "slow:Slow"})
    assert toy.run("--strategy", "qdel", scheduler="s").code == 0


def test_no_plugin_takes_over_a_built_in_name(toy):
    toy.install("aaa", strategies={"qdel": "toy:Gentle"})
    report = toy.run("--strategy", "qdel", "--json").json
    assert report["ok"] and "ask nicely" not in report["steps"]
    assert "another plugin has this name" in report["warnings"][0]


@pytest.mark.parametrize(
    ("member", "code", "cause"),
    [
        ("def plan(self, situation): 1 / 0", 3, "ZeroDivisionError"),
        ("def plan(self, situation): pass", 3, "must return a Plan"),
        ("def plan(self, situation): return Plan(reason='', steps=(print,))", 3, "Steps"),
        ("def ask(self, run): {}['key']", 1, "'ask nicely': KeyError"),
        ("def ask(self, run): raise SystemExit(0)", 1, "'ask nicely': SystemExit"),
        # Scheduling has been paused by now, so exit 3 with "nothing changed" would be untrue.
        ("def ask(self, run): run.capability(Force)", 1, "forced removal"),
    ],
)
def test_a_strategy_that_raises_is_blamed_and_scheduling_is_as_it_was(toy, member, code, cause):
    source = "from pbsreset.plugin import Force\n" + VARIANT.format(member)
    toy.install("faulty", source, strategies={"faulty": "faulty:It"})
    outcome = toy.run("--strategy", "faulty", "--json")
    assert outcome.code == code and not outcome.json["ok"]
    assert "plugin faulty" in outcome.err and cause in outcome.json["error"]
    assert toy.state() == (3, "on")


def test_a_strategy_that_does_nothing_is_found_out(toy):
    toy.install("idle", VARIANT.format("def ask(self, run): pass"), strategies={"idle": "idle:It"})
    outcome = toy.run("--strategy", "idle")
    assert outcome.code == 1 and "still there: 3 jobs" in outcome.err
    assert toy.state() == (3, "on")


@pytest.mark.parametrize("arguments", [["--strategy", "qdel"], ["--threshold", "0"]])
def test_a_minimal_scheduler_is_reset_the_ordinary_way(toy, arguments):
    report = toy.run(*arguments, "--json").json
    assert report["ok"] and (report["scheduler"], report["strategy"]) == ("toy", "qdel")
    assert toy.state() == (0, "on")


@pytest.mark.parametrize(
    ("arguments", "capability"),
    [
        ("--strategy fast-kill", "forced removal"),
        ("--strategy wipe", "wipes"),
        ("--strategy restore", "restoring a cold copy"),
        ("--baseline site", "baselines"),
        ("baseline save site", "baselines"),
        ("--canary", "canary jobs"),
    ],
)
def test_a_minimal_scheduler_is_refused_the_rest_by_name(toy, arguments, capability):
    outcome = toy.run(*arguments.split())
    assert outcome.code == 3 and f"toy does not support {capability}" in outcome.err
    assert toy.state() == (3, "on")


def test_broken_schedulers_do_not_hide_the_one_that_is_there(toy):
    source = (
        "from toy import Toy\n"
        "class Partial(Toy): cancel = None\n"
        "class Blind(Toy): detect = staticmethod(lambda: 1 / 0)\n"
    )
    toy.install("bad", source, schedulers={"partial": "bad:Partial", "blind": "bad:Blind"})
    # A dry run, which is safe even where a real scheduler is found too.
    outcome = toy.run("--dry-run", "--json", scheduler=None)
    found = outcome.json["scheduler"] or outcome.json["error"]
    assert "toy" in found and "blind" not in found and "partial" not in found


def test_a_scheduler_that_raises_gives_one_object_and_resumes(toy):
    source = "from toy import Toy\nclass It(Toy):\n    def cancel(self): 1 / 0\n"
    toy.install("bad", source, schedulers={"bad": "bad:It"})
    outcome = toy.run("--json", scheduler="bad")
    assert outcome.code == 1 and "bad.py, line 3: ZeroDivisionError" in outcome.json["error"]
    assert toy.state() == (3, "on")


def test_verbose_shows_the_traceback_of_a_bug_and_each_step(toy):
    source = "from toy import Toy\nclass It(Toy):\n    def cancel(self): 1 / 0\n"
    toy.install("bad", source, schedulers={"bad": "bad:It"})
    with toy.spawn("--verbose", scheduler="bad") as process:
        _, said = process.communicate(timeout=60)
    assert "step: pause scheduling" in said and "Traceback" in said and "in cancel" in said


QUICK = """from dataclasses import replace
from toy import Gentle
class It(Gentle):
    may_be_chosen = {}
    def plan(self, situation):
        return replace(super().plan(situation), seconds={}, gentle=True)
"""


@pytest.mark.parametrize(
    ("may_be_chosen", "seconds", "chosen"),
    [(True, 0.001, "quick"), (True, 1000, "qdel"), (True, 0, "qdel"), (False, 0.001, "qdel")],
)
def test_auto_ranks_a_foreign_strategy_that_offers_itself(toy, may_be_chosen, seconds, chosen):
    toy.install("quick", QUICK.format(may_be_chosen, seconds), strategies={"quick": "quick:It"})
    assert toy.run("--json").json["strategy"] == chosen
    assert toy.state() == (0, "on")


def test_half_of_a_capability_is_pointed_out(toy):
    source = "from toy import Toy\nclass It(Toy):\n    def save_copy(self, file): pass\n"
    toy.install("half", source, schedulers={"half": "half:It"})
    report = toy.run("--json", scheduler="half").json
    assert report["ok"] and "lacks the method restore_copy" in report["warnings"][0]


def test_a_plugins_author_can_run_the_contract_suite(tmp_path):
    outcome = subprocess.run(
        [
            *(sys.executable, "-m", "pbsreset.testing.contract", "tests.labs.standin:LAB"),
            *("-p", "no:cacheprovider", "--strict-markers", "-k", "only_the_named_users_jobs"),
        ],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert outcome.returncode == 0 and "1 passed" in outcome.stdout, outcome
