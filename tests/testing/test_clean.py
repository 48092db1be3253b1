import subprocess
import sys
import unittest
from concurrent.futures import ThreadPoolExecutor

import pytest

import pbsreset
from pbsreset.plugin import SchedulerContext
from pbsreset.plugin.model import Request
from pbsreset.plugin.scheduler import CAPABILITIES, Configure
from pbsreset.testing import CleanPbs, CleanPbsMixin


def test_needs_neither_pytest_nor_ptl():
    code = (
        "import sys; sys.modules.update(pytest=None, _pytest=None, nose=None, ptl=None)\n"
        "from pbsreset.testing import CleanPbs, CleanPbsMixin; print(CleanPbs.__name__)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "CleanPbs\n"


def test_a_program_run_beside_threads_gives_no_warning_about_fork(recwarn):
    # Python 3.12 and later warn, and suites such as dask's always have threads.
    with ThreadPoolExecutor() as pool:
        pool.submit(int).result()
        assert SchedulerContext(Request()).command("echo", "ran").out == "ran\n"
    assert [str(one.message) for one in recwarn] == []


def test_a_block_starts_and_ends_empty_even_if_it_raises(lab):
    lab.submit(state="held")
    before = lab.configuration()
    with pytest.raises(KeyError), CleanPbs(scheduler=lab.scheduler) as state:
        lab.assert_empty()
        lab.start()
        raise KeyError
    lab.assert_empty()
    assert lab.configuration() == before
    with pytest.raises(pbsreset.UsageError, match="inside its `with` block"):
        state.reset()


@pytest.mark.openpbs
def test_blocks_nest(lab):
    before, baselines = lab.configuration(), pbsreset.list_baselines()
    with CleanPbs():
        lab.set_server("comment", "outer")
        with CleanPbs():
            lab.set_server("comment", "inner")
        assert "outer" in lab.configuration()
    assert (lab.configuration(), pbsreset.list_baselines()) == (before, baselines)


@pytest.mark.openpbs
def test_without_baselines_only_the_jobs_go(lab, monkeypatch):
    monkeypatch.delitem(CAPABILITIES, Configure)
    with CleanPbs():
        lab.submit(state="held")
        lab.set_server("comment", "stays")
    lab.assert_empty()
    assert "stays" in lab.configuration()


@pytest.mark.openpbs
def test_a_refused_entry_leaves_nothing_behind(lab):
    baselines = pbsreset.list_baselines()
    with pytest.raises(pbsreset.UsageError, match="wipe cannot"), CleanPbs("wipe"):
        pytest.fail("the block ran")
    assert pbsreset.list_baselines() == baselines


@pytest.mark.parametrize(
    "options",
    [{"scope": "mine"}, {"scope": "own", "sudo": True}, {"scope": "own", "baseline": "a"}],
)
def test_options_that_contradict_each_other_are_refused(options):
    with pytest.raises(pbsreset.UsageError, match="scope"):
        CleanPbs(**options)


@pytest.mark.openpbs
def test_the_mixin(lab):
    before, seen = lab.configuration(), []

    class Case(CleanPbsMixin, unittest.TestCase):
        pbsreset_options = {"strategy": "fast-kill"}  # noqa: RUF012

        def test_one(self):
            seen.append((lab.jobs(), lab.configuration()))
            lab.submit(state="held")
            lab.change_configuration()

        test_two = test_one

    result = unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromTestCase(Case).run(result)
    assert result.errors == result.failures == []
    assert [*seen, (lab.jobs(), lab.configuration())] == [([], before)] * 3
