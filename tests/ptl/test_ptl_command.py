"""`pbsreset ptl` with a real PTL, on isolated hosts."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from pbsreset.ptl import results
from tests.ptl.real_runs import COMMAND, SUITE, place, run, verdicts  # noqa: F401

pytestmark = pytest.mark.isolation


def test_a_failure_leaves_its_logs_and_nothing_else():
    code, _ = run("--hosts", "1", "--jobs", "1", *SUITE, "-t", "TestPlain")
    assert (code, list(verdicts().values())) == (1, ["PASS", "FAIL", "SKIP"])
    assert sorted(path.name for path in Path().iterdir()) == ["pbs_rough.py", "ptl-results"]
    (logs,) = Path("ptl-results/failed").iterdir()
    text = (logs / "ptl.log").read_text()
    assert "test_2_fails" in text and "test_1_passes" not in text
    assert "Job Run at request" in next(logs.glob("*/server_logs/*")).read_text()


def test_an_unknown_class_is_named_before_any_result_is_replaced():
    code, said = run(*SUITE, "-t", "TestPlane")
    assert (code, list(Path("ptl-results").iterdir())) == (2, [])
    assert "unknown testsuite(s): TestPlane" in said["error"]


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["-L", "-t", "TestPlane"], "TestPlane"),
        (["-i"], "-t"),
        (["--eval-tags", "1 / 0"], "--eval-tags raises ZeroDivisionError"),
        (["-p", "mom_on_server=perhaps"], "perhaps"),
        (["-f", "pbs_broken.py", "-t", "TestInIt"], "pbs_broken.py:1: ModuleNotFoundError"),
        (["-f", "pbs_typo.py", "-t", "TestInIt"], "pbs_typo.py:2: SyntaxError"),
    ],
)
def test_a_mistake_that_only_ptl_finds_is_named(words, named):
    Path("pbs_broken.py").write_text("import no_such_module")
    Path("pbs_typo.py").write_text("import os\nclass TestInIt(")
    code, said = run(*SUITE, *words)
    assert code == 2 and named in said["error"] and 'File "' not in said["error"], said


def test_what_ptl_prints_is_inside_the_json():
    code, said = run(*SUITE, "-L", "-t", "TestPlain")
    assert code == 0 and "test_3_needs_two_moms" in said["text"]


def test_skips_and_a_mixin_cost_neither_a_host_nor_the_run():
    code, said = run(
        "--jobs", "1", "--hosts", "1", *SUITE, "-t", "TestDemanding,TestMixed,TestSkipped"
    )
    assert verdicts() == {
        "TestDemanding.test_1": "PASS",
        "TestDemanding.test_2": "SKIP",
        "TestDemanding.test_3": "PASS",
        "TestMixed.test_1": "PASS",
        "TestSkipped.setUpC": "SKIP",
        "TestSkipped.test_1": "SKIP",
    }
    assert (code, len(list(Path("ptl-results/hosts").iterdir()))) == (0, 1), said


def test_what_cannot_be_loaded_or_torn_down_fails_and_is_run_again():
    late = Path("pbs_late.py").absolute()
    late.write_text(
        "from pbs_rough import Quick\nQuick.needs_mending()\n"
        "class TestLate(Quick):\n    def test_1(self): pass\n"
    )
    classes = re.findall(r"^class (Test\w+)", Path("pbs_rough.py").read_text(), re.MULTILINE)
    others = set(classes) - {"TestUnmade", "TestUntidy"}
    words = ["-f", "pbs_rough.py,pbs_late.py", "--exclude", ",".join(others)]
    code, said = run("--jobs", "1", "--no-drop-in", "--timeout", "99", "--", *words)
    failures = [f"{late}.load", "TestUnmade.load", "TestUntidy.tearDownClass"]
    assert (code, said["failures"]) == (1, failures)
    assert Path("ptl-results/junit.xml").read_text().count('message="AssertionError: not m') == 3
    Path("mended").touch()
    code, said = run("--failed", *SUITE, "-t", "TestUntidy")
    assert (code, said["postponed"]) == (0, failures[:2])
    assert run("--jobs", "1", "--failed")[0] == 0
    assert verdicts() == {"TestLate.test_1": "PASS", "TestUnmade.test_1": "PASS"}
    saved = results.read(Path("ptl-results/ptl_test_results.json"))
    assert (saved.drop_in, saved.timeout, saved.postponed) == (False, 99, set())


def test_a_class_that_cannot_be_loaded_fails_the_run_by_itself():
    assert (run(*SUITE, "-t", "TestUnmade")[0], verdicts()) == (1, {"TestUnmade.load": "ERROR"})


def test_the_timeout_replaces_ptls_limit_after_set_up():
    run("--timeout", "3", *SUITE, "-t", "TestSlow")
    assert list(verdicts().values()) == ["PASS", "TIMEDOUT"]


@pytest.mark.parametrize(
    ("words", "failed", "error"),
    [([], 12, None), (["--tc-failure-threshold=2"], 2, "--tc-failure-threshold stopped TestMany")],
)
def test_a_class_stops_early_only_when_asked_to(words, failed, error):
    _, said = run(*SUITE, "-t", "TestMany", *words)
    assert (len(said["failures"]), len(said["not_run"])) == (failed, 12 - failed)
    assert said["error"] == error


@pytest.mark.long
def test_failed_runs_only_the_failures_on_as_many_hosts():
    assert run("--hosts", "2", *SUITE, "-t", "TestPlain")[0] == 1
    assert list(verdicts().values()) == ["PASS", "FAIL", "PASS"]
    Path("mended").touch()
    assert (run("--failed")[0], verdicts()) == (0, {"TestPlain.test_2": "PASS"})
    assert run("--failed")[0] == 0


@pytest.mark.long
def test_a_hot_start_does_not_reach_the_next_class():
    code, said = run("--jobs", "1", *SUITE, "-t", "TestHot,TestLater")
    assert (code, list(verdicts())) == (0, ["TestHot.test_1", "TestLater.test_1"]), said


@pytest.mark.long
def test_a_lost_host_costs_one_test():
    assert run("--jobs", "1", "--timeout", "20", *SUITE, "-t", "TestRough,TestUnready")[0] == 1
    assert verdicts() == {
        "TestRough.test_1": "ERROR",
        "TestRough.test_2": "TIMEDOUT",
        "TestRough.test_3": "PASS",
        "TestRough.test_4": "PASS",
        "TestUnready.setUpC": "ERROR",
        "TestUnready.test_n": "not run",
    }


@pytest.mark.long
def test_ctrl_c_keeps_the_results_so_far_and_leaves_no_host():
    words = [*COMMAND, *SUITE, "-t", "TestRough.test_1_dies,TestRough.test_2_hangs"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as running:
        assert b"running the tests in" in running.stderr.readline()
        assert b"test_1_dies" in running.stderr.readline()
        running.send_signal(signal.SIGINT)
        assert json.loads(running.communicate(timeout=300)[0])["error"] == "interrupted"
    assert (running.returncode, list(verdicts().values())) == (1, ["not run", "ERROR"])
    # Look only for this run's hosts, since the list is the whole machine's.
    listed = json.loads(subprocess.check_output([*COMMAND[:3], "private", "--list", "--json"]))
    assert running.pid not in [one["owner"] for one in listed["private"]]


@pytest.mark.long
def test_each_class_gets_the_hosts_that_it_asks_for():
    classes = "TestOneHost,TestThreeMoms,TestMomElsewhere,TestTwoComms"
    # The second run begins from what the first has kept of PTL's reverts.
    for _ in range(2):
        code, said = run("--jobs", "2", *SUITE, "-t", classes)
        assert (code, said["counts"]["succeeded"]) == (0, 7), said


@pytest.mark.long
def test_a_scheduler_that_loops_fails_the_guilty_test_and_no_other():
    code, said = run("--jobs", "1", *SUITE, "-t", "TestLooping")
    assert (code, list(verdicts().values())) == (1, ["TIMEDOUT", "PASS"]), said
    assert "pbs_sched" in next(iter(said["causes"].values()))["message"]


@pytest.mark.long
def test_no_test_inherits_a_dead_or_frozen_daemon():
    code, said = run("--jobs", "1", *SUITE, "-t", "TestSabotage")
    assert (code, said["counts"]["succeeded"]) == (0, 4), said


@pytest.mark.long
def test_a_long_class_is_spread_unless_it_sets_itself_up():
    for suite, hosts in {"TestLong": 2, "TestLongWithFixture": 1}.items():
        code, said = run("--jobs", "2", *SUITE, "-t", suite)
        logs = [log.read_text() for log in Path("ptl-results/hosts").iterdir()]
        counts = [log.count(" test name: ") for log in logs if " test name: " in log]
        assert (code, len(counts), sum(counts)) == (0, hosts, 4), said


@pytest.mark.long
def test_the_tasks_of_a_job_array_run_each_test_once_and_merge():
    words = [*SUITE, "-t", "TestDemanding,TestMixed,TestMany.test_0"]
    for task in "12":
        job = {"PBS_JOBID": f"7[{task}].head", "PBS_SERVER": "head", "PBS_ARRAY_INDEX": task}
        run("--hosts", "1", "--shard", f"{task}/2", *words, env={**os.environ, **job})
    first, second = verdicts("ptl-results-1"), verdicts("ptl-results-2")
    assert sorted(map(len, (first, second))) == [2, 3]
    code, said = run("--merge", "ptl-results-1", "ptl-results-2")
    assert (code, said["failures"], said["not_run"]) == (1, ["TestMany.test_0"], [])
    assert verdicts() == first | second and len(verdicts()) == 5
    run("--failed")
    assert verdicts() == {"TestMany.test_0": "FAIL"}


@pytest.mark.long
def test_shards_merge_across_checkouts_but_not_across_an_edit():
    def run_shard(checkout, number, verdict):
        Path(checkout).mkdir(exist_ok=True)
        Path(checkout, "expected.py").write_text(f"VERDICT = {verdict}\n")
        Path(checkout, "pbs_two.py").write_text(
            "from tests.functional import *\nimport expected\nclass TestTwo(TestFunctional):\n"
            + "".join(f"    def test_{one}(self): assert expected.VERDICT\n" for one in "ab")
        )
        return run("--shard", f"{number}/2", "--", "-f", "pbs_two.py", cwd=checkout)[0]

    merge = ["--merge", "here/ptl-results-1", "there/ptl-results-2"]
    assert (run_shard("here", 1, True), run_shard("there", 2, True)) == (0, 0)
    assert run(*merge)[0] == 0

    assert run_shard("here", 1, "'edited'") == 0
    code, said = run(*merge)
    assert code == 2 and "there/ptl-results-2 had other sources" in said["error"], said
