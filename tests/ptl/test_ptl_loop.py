"""A developer's loop of edit, run and debug, with a real PTL on isolated hosts."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from pbsreset.core.enclosing import BASE_VARIABLE
from pbsreset.ptl.installation import Ptl
from tests.ptl.real_runs import COMMAND, place, run, verdicts  # noqa: F401

pytestmark = [pytest.mark.isolation, pytest.mark.long]

MINE = """\
from tests.functional import *


class TestMine(TestFunctional):
    def test_1_fails(self):
        job = self.server.submit(Job(TEST_USER, {ATTR_N: "evidence"}))
        self.server.expect(JOB, {"job_state": "R"}, id=job)
        self.assertEqual("one line", "one lime")

    def test_2_passes(self):
        pass

    def test_3_debugs(self):
        answer = 6
        import pdb; pdb.set_trace()
        self.assertEqual(answer, 6)
"""


@pytest.fixture(autouse=True)
def mine(place):  # noqa: F811
    """A file outside any tree."""
    Path("pbs_mine.py").write_text(MINE)


def on_a_terminal(*words):
    import pexpect

    environment = {**os.environ, "SHELL": "/bin/sh"}
    words = [*COMMAND[1:-1], *words]
    return pexpect.spawn(sys.executable, words, env=environment, timeout=300, encoding="utf-8")


def test_the_tree_that_the_developer_is_in_runs_and_is_named():
    tree = shutil.copytree(Ptl().tests, Path("test/tests").absolute())
    file = tree / "functional/pbs_qselect.py"
    file.write_text(
        file.read_text().replace("qselect_cmd = ", "self.fail(MARK); qselect_cmd = ", 1)
    )
    with (tree / "functional/__init__.py").open("a") as package:
        package.write("\nMARK = 'my own'\n")
    code, said = run("--", "-t", "TestQselect", cwd=tree / "functional")
    assert said["stderr"].splitlines()[0] == f"running the tests in {tree}"
    (cause,) = said["causes"].values()
    assert (code, cause["message"], cause["places"][0][0]) == (
        1,
        "AssertionError: my own",
        str(file),
    )


def test_a_failure_is_shown_with_its_place_and_its_logs():
    with on_a_terminal("--", "-t", "TestMine.test_1_fails") as terminal:
        shown = terminal.read()
    logs = "ptl-results/failed/TestMine.test_1_fails"
    for part in (
        "0 failed: TestMine.test_1_fails",
        f"{Path.cwd()}/pbs_mine.py:8",
        'self.assertEqual("one line", "one lime")',
        "AssertionError: 'one line' != 'one lime'",
        f"logs: {logs}",
    ):
        assert part in shown
    assert "'one line' != 'one lime'" in Path(logs, "ptl.log").read_text()


def test_keep_opens_a_shell_on_the_host_as_the_test_left_it():
    with on_a_terminal("--keep", "--jobs", "1", "--", "-t", "TestMine") as terminal:
        terminal.expect_exact("this shell is on that test's host")
        terminal.expect_exact("# ")
        terminal.sendline("qstat")
        terminal.expect(r"ptlhost +evidence .* R ")
        terminal.sendline("exit")
        terminal.read()
    assert (terminal.exitstatus, sorted(verdicts().values())) == (1, ["FAIL", "not run", "not run"])


def test_pdb_gets_the_terminal_when_one_test_runs():
    with on_a_terminal("--", "-t", "TestMine.test_3_debugs") as terminal:
        terminal.expect_exact("(Pdb)")
        terminal.sendline("p answer * 1111")
        terminal.expect_exact("6666")
        terminal.sendline("continue")
        terminal.read()
    assert (terminal.exitstatus, verdicts()) == (0, {"TestMine.test_3": "PASS"})


def test_verbose_streams_ptls_log_and_pdb_does_not_hang_a_longer_run():
    code, said = run("--verbose", "--", "-t", "TestMine.test_2_passes,TestMine.test_3_debugs")
    assert "Entered TestMine setUp" in said["stderr"].partition("[1/2]")[0]
    assert code == 1 and "one test" in said["causes"]["TestMine.test_3_debugs"]["message"]


def test_ptls_first_revert_is_kept_until_ptl_changes(tmp_path, monkeypatch):
    own = shutil.copytree(Ptl().tests.parent, tmp_path / "ptl", symlinks=True)
    monkeypatch.setenv("PATH", f"{own}/bin:{os.environ['PATH']}")

    def reverts_by_ptl():
        code, said = run("--", "-t", "TestMine.test_2_passes")
        assert code == 0, said
        return len(said["account"]["hand_overs"])

    try:
        assert [reverts_by_ptl(), reverts_by_ptl()] == [1, 0]
        next(own.glob("lib*/python*/site-packages/ptl/utils/pbs_testsuite.py")).touch()
        assert reverts_by_ptl() == 1
    finally:
        shutil.rmtree(Ptl().revert_file().parent)


def test_ptls_first_revert_is_dropped_when_openpbs_changes(tmp_path, monkeypatch):
    server = tmp_path / "pbs/sbin/pbs_server.bin"
    server.parent.mkdir(parents=True)
    server.touch(0o755)
    monkeypatch.setenv("PATH", f"{Ptl().benchpress.parent}:{os.environ['PATH']}")
    monkeypatch.setenv("PBS_EXEC", str(tmp_path / "pbs"))
    monkeypatch.setenv(BASE_VARIABLE, str(tmp_path / "base"))
    kept = Ptl().revert_file()
    kept.touch()
    assert Ptl().revert_file().exists()
    server.write_text("built again")
    assert not (Ptl().revert_file().exists() or kept.exists())
