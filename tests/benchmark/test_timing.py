import random
import sys
import time
from collections import Counter

import psutil
import pytest

from benchmark import shell
from benchmark.memory import PeakMemory
from benchmark.timing import Case, Contender, Failed, interleaved, runs


def case_of(act, observer=lambda: None, load=lambda: None, **more):
    field = [Contender("one", act)]
    return Case(name="c", title="C", load=load, observer=observer, contenders=field, **more)


@pytest.mark.parametrize("seed", range(20))
def test_every_contender_gets_its_runs_and_nobody_is_a_round_ahead(seed):
    chance = random.Random(seed)
    repeats = chance.randint(1, 6)
    field = [
        Contender(str(n), lambda: None, most_runs=chance.choice([None, None, 1, 2]))
        for n in range(chance.randint(1, 5))
    ]
    due = {one.name: min(repeats, one.most_runs or repeats) for one in field}
    seen = Counter()
    for one in interleaved(field, repeats):
        assert all(seen[name] >= min(seen[one.name], most) for name, most in due.items())
        seen[one.name] += 1
    assert seen == due


def test_the_contenders_take_turns_to_go_first():
    field = [Contender(name, lambda: None) for name in "abc"]
    assert "".join(one.name for one in interleaved(field, 3)) == "abcbcacab"


def test_every_run_starts_loaded_and_lasts_until_the_observer_is_content():
    jobs = []

    def observer():
        return jobs.pop() if jobs else None

    case = case_of(lambda: {"found": len(jobs)}, observer, lambda: jobs.extend("abc"))
    taken = list(runs(case, 30))
    assert [run.notes["found"] for run in taken] == [3, 3, 3]
    assert all(run.seconds > run.notes["returned_after"] for run in taken)


def test_a_contender_that_returns_without_cleaning_has_no_time():
    (run,) = runs(case_of(lambda: None, lambda: "a job is left", repeats=1), 0.05)
    assert run.seconds is None
    assert "a job is left" in run.failure


def test_a_contender_that_hangs_is_ended_and_has_no_time():
    pids = []
    (run,) = runs(case_of(lambda: shell.run("sleep", "60", started=pids.append), repeats=1), 0.5)
    assert run.seconds is None
    assert "had not returned" in run.failure
    assert not psutil.pid_exists(pids[0])


def test_with_nothing_to_do_the_observer_is_not_timed():
    case = case_of(lambda: {"own_seconds": 7}, lambda: time.sleep(0.01), already_clean=True)
    assert {run.seconds for run in runs(case, 30)} == {7}


def test_a_failing_command_says_why():
    with pytest.raises(Failed, match="sh exited with 4: no room"):
        shell.run("sh", "-c", "echo no room >&2; exit 4")


def test_peak_memory_includes_a_grandchild_that_has_freed_it_again():
    hog = "import time; b'x' * 80_000_000; time.sleep(1)"
    with PeakMemory(ignored=()) as peak:
        shell.run("sh", "-c", '"$0" -c "$1"; true', sys.executable, hog, started=peak.follow)
    assert peak.megabytes > 80
