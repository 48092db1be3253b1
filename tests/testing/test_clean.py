import os
import signal
import subprocess
import sys
import unittest
from concurrent.futures import ThreadPoolExecutor

import pytest

import pbsreset
from pbsreset.core.enclosing import Enclosing
from pbsreset.plugin import SchedulerContext
from pbsreset.plugin.model import Request, SiteFacts
from pbsreset.plugin.scheduler import CAPABILITIES, Configure
from pbsreset.testing import CleanPbs, CleanPbsMixin
from pbsreset.testing.contract.lab import is_alive, wait_until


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
    named = CleanPbs(
        scheduler=lab.scheduler, server=pbsreset.status(scheduler=lab.scheduler).server
    )
    with pytest.warns(match="first test; removed: job "), pytest.raises(KeyError), named as state:
        lab.assert_empty()
        lab.start()
        raise KeyError
    lab.assert_empty()
    assert lab.configuration() == before
    with pytest.raises(pbsreset.UsageError, match="inside its `with` block"):
        state.reset()


@pytest.mark.openpbs
def test_a_stopped_server_is_started_and_its_jobs_stay(lab, monkeypatch):
    monkeypatch.setattr(SiteFacts, "is_private", False)
    monkeypatch.setattr(Enclosing, "check", lambda *_: None)
    (job,) = lab.submit(state="held")
    os.kill(server := lab.daemon_pids()["pbs_server"], signal.SIGKILL)
    wait_until(lambda: not is_alive(server), "the server to die")
    with pytest.raises(pbsreset.Refused, match=f"(?s)job {job} .*pass scope='own'"), CleanPbs():
        pytest.fail("the block ran")
    assert [one.id for one in lab.jobs()] == [job]


@pytest.mark.openpbs
def test_finished_jobs_from_before_stop_nothing_and_stay(lab, monkeypatch):
    monkeypatch.setattr(SiteFacts, "is_private", False)
    monkeypatch.setattr(Enclosing, "check", lambda *_: None)
    lab.set_server("job_history_enable", "True")
    lab.wait_for_state(finished := lab.submit("true"), "finished")
    with pytest.warns(match="1 finished job from before"), CleanPbs():
        lab.submit(state="held")
    assert [one.id for one in lab.jobs()] == finished


@pytest.mark.standin
def test_the_own_scope_knows_its_reservations_and_jobs_that_are_named_for_it(lab):
    environment, untagged = dict(os.environ), {"PATH": os.environ["PATH"], "MAIL": ""}
    with pytest.warns(match="left alone"), CleanPbs(scope="own"):
        lab.reserve(600)
        lab.pbs("qsub", "-h", "-N", os.environ["PBSRESET_TAG"], environment=untagged)
        others = lab.pbs("pbs_rsub", "-R", "2359", "-D", "60", environment=untagged).out.split()[0]
    assert (lab.jobs(), lab.reservations(), os.environ) == ([], [others], environment)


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
