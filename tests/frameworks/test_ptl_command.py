"""`pbsreset ptl` with a real PTL, on isolated hosts."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from pbsreset import Refused
from pbsreset.testing.ptl_runner import results
from pbsreset.testing.ptl_runner.installation import Ptl

pytestmark = pytest.mark.isolation

COMMAND = [sys.executable, "-m", "pbsreset", "ptl", "--json"]
SUITE = ["--", "-f", "pbs_rough.py"]


@pytest.fixture(autouse=True)
def place(tmp_path, monkeypatch):
    try:
        Ptl()
    except Refused as reason:
        pytest.skip(str(reason))
    shutil.copy(Path(__file__).with_name("ptl_rough_suite.py"), tmp_path / "pbs_rough.py")
    monkeypatch.chdir(tmp_path)


def run(*words):
    done = subprocess.run([*COMMAND, *words], capture_output=True, text=True, timeout=900)
    return done.returncode, json.loads(done.stdout)


def verdicts():
    saved = results.read(Path("ptl-results/ptl_test_results.json"))
    return {f"{suite}.{test[:6]}": verdict for (suite, test), verdict in saved.verdicts.items()}


def test_a_failure_leaves_its_logs_and_nothing_else():
    code, _ = run(*SUITE, "-t", "TestPlain")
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
    assert run("--jobs", "1", "--timeout", "60", *SUITE, "-t", "TestRough,TestUnready")[0] == 1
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
    listing = [*COMMAND[:3], "private", "--list"]
    before = subprocess.check_output(listing)
    words = [*COMMAND, *SUITE, "-t", "TestRough.test_1_dies,TestRough.test_2_hangs"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as running:
        assert b"test_1_dies" in running.stderr.readline()
        running.send_signal(signal.SIGINT)
        assert json.loads(running.communicate(timeout=300)[0])["error"] == "interrupted"
    assert (running.returncode, list(verdicts().values())) == (1, ["not run", "ERROR"])
    assert subprocess.check_output(listing) == before
