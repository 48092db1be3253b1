import os
import shutil
import sys
from pathlib import Path

import pytest

import pbsreset
from benchmark.ptl_smoke import Outcome, differences, read_log
from pbsreset.ptl.installation import Ptl
from pbsreset.testing import CleanPbs
from pbsreset.toolkit.onhost.private_tags import ISOLATION_MARKER

LOG = """\
2030-01-01 23:59:50,000 INFO      Entered SmokeTest setUpClass
2030-01-01 23:59:58,000 INFO     Completed SmokeTest setUpClass
2030-01-01 23:59:59,000 INFO     test name: test_a (tests.SmokeTest.test_a)...
2030-01-01 23:59:59,500 INFO      Entered SmokeTest setUp
2030-01-02 00:00:03,500 INFO     Completed SmokeTest setUp
2030-01-02 00:00:04,500 INFO     pbsreset: saved this state as baseline ptl-drop-in
a line of some script
2030-01-02 00:00:20,000 INFO      Entered SmokeTest tearDown
2030-01-02 00:00:20,250 INFO     Completed SmokeTest tearDown
2030-01-02 00:00:20,500 INFO     ok
2030-01-02 00:00:21,000 INFO     test name: test_b (tests.SmokeTest.test_b)...
2030-01-02 00:00:22,000 INFO      Entered SmokeTest setUp
2030-01-02 00:00:22,100 WARNING  pbsreset leaves the reverts to PTL: why
2030-01-02 00:00:22,500 INFO     Completed SmokeTest setUp
2030-01-02 00:00:30,000 INFO      Entered SmokeTest tearDown
2030-01-02 00:00:30,500 INFO     Completed SmokeTest tearDown
2030-01-02 00:00:31,000 INFO     FAILED
2030-01-02 00:00:31,125 INFO     Cleaning up temporary files
"""


def test_the_comparison_reads_times_and_verdicts_from_ptls_log():
    outcome = read_log(LOG.splitlines())
    assert outcome.phases == {
        "setUpClass": 9,
        "setUp": 5.5,
        "tearDown": 0.75,
        "tearDownClass": 0.125,
    }
    assert (outcome.verdicts, outcome.left_to_ptl) == ({"test_a": "ok", "test_b": "FAILED"}, 1)
    other = Outcome(verdicts={"test_a": "ok", "test_b": "ok", "test_c": "ok"})
    assert differences({"ptl": other, "pbsreset": outcome}) == [
        "test_b: ok with ptl, FAILED with pbsreset",
        "test_c: ok with ptl, not run with pbsreset",
    ]


@pytest.fixture
def with_ptl(lab):
    """The lab's commands find PTL and its users."""
    if not os.path.exists(ISOLATION_MARKER):
        pytest.skip("needs --isolated, since PTL adds users, edits /etc and clears out /tmp")
    try:
        ptl = Ptl()
    except pbsreset.Refused as reason:
        pytest.skip(str(reason))
    lab.environment |= ptl.environment(os.environ | lab.environment)
    lab.run(sys.executable, ptl.benchpress.with_name("pbs_config"), "--make-ug")


@pytest.mark.real("openpbs")
@pytest.mark.usefixtures("with_ptl")
@pytest.mark.parametrize("drop_in", [True, pytest.param(False, marks=pytest.mark.long)])
def test_a_ptl_suite(lab, drop_in):
    suite = shutil.copy(Path(__file__).with_name("ptl_suite.py"), lab.scratch / "pbs_suite.py")
    words = ["pbs_benchpress", "-f", suite, "-t", "TestReverts,TestSecondClass,TestSwitches"]
    words += [
        "--user-plugins",
        "pbsreset.testing.ptl=DropIn" if drop_in else "pbsreset.ptl.dropin=Plugin",
    ]
    with CleanPbs():
        baselines = pbsreset.list_baselines()
        log = lab.run(*words, check=False, seconds=600).err
        assert pbsreset.list_baselines() == baselines
    print(log)  # pytest shows it if the test fails.
    assert list(read_log(log.splitlines()).verdicts.values()) == ["ok"] * 11
    # PTL itself reverts first, as a fallback, where it keeps a change, and where a switch is off.
    assert log.count("server " + lab.node + ": reverting configuration") == (5 if drop_in else 11)
    if drop_in:
        account = log[log.rindex("hand-overs to PTL took") :]
        for reason in ("the run's first", "pbs_environment", "sched_revert_to_defaults is off"):
            assert reason in account
