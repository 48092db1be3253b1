"""Runs that are killed, kept or timed out, and servers that are down when a run begins."""

import json
import os
import re
import shlex
import signal

import pytest

import pbsreset
from pbsreset.storage import state_directory
from pbsreset.testing.contract.lab import is_alive, wait_until
from tests.testing.suites import run

pytestmark = pytest.mark.openpbs

KILLED = "def test_it(clean_pbs):\n    set_comment('leaked'), submit('-h'), os._exit(9)"


def expecting(comment):
    return f"def test_it(clean_pbs): assert (jobs(), comment()) == ([], {comment!r})"


def copies(lab):
    return sorted(state_directory(lab.home).glob("baselines/test-run*"))


def test_the_run_after_a_killed_one_goes_back_to_its_beginning(suite, lab):
    before = lab.configuration()
    run(suite, KILLED)
    result = run(suite, expecting("site"), "-Werror")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["warning: *did not end clean*undone: *'leaked'*"])
    assert (lab.configuration(), copies(lab)) == (before, [])


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("doubt", "choice", "comment"), [("has been", 1, "mine"), ("may have been", 0, "site")]
)
def test_if_unsure_it_stops_and_either_command_settles_it(suite, lab, doubt, choice, comment):
    run(suite, KILLED)
    record = state_directory(lab.home) / "test-run-end.json"
    wait_until(lambda: record.read_text().endswith(": 0}"), "the record")
    assert "leaked" in json.dumps(json.loads(record.read_text()))
    if doubt == "may have been":
        record.write_text("")  # As when the watcher is killed along with the run.
    lab.set_server("comment", "mine")

    result = run(suite, expecting(comment))

    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines([f"pbsreset: *the configuration {doubt} changed since*"])
    assert "mine" in lab.configuration() and len(lab.jobs()) == 1
    lab.reset(*shlex.split(re.findall(r"`pbsreset (.*)`", result.stdout.str())[choice]))
    run(suite, expecting(comment)).assert_outcomes(passed=1)
    assert copies(lab) == []


_INTERRUPTED = """
        def step(name):
            if name == {moment!r}:
                os.kill(os.getpid(), {number})

        @pytest.fixture(scope="session", autouse=True)
        def whole_run():
            submit("-h"), step("session")

        @pytest.fixture(scope="module")
        def plain():
            set_comment("plain"), step("plain")

        @pytest.fixture(scope="module")
        def layer(plain, clean_pbs_module):
            set_comment("layer"), submit("-h"), step("layer")
            yield
            step("teardown")

        def test_it(layer, clean_pbs):
            set_comment("test"), submit("-h"), step("test")
        """
_MOMENTS = [
    pytest.param(one, marks=pytest.mark.long) for one in ("session", "plain", "test", "teardown")
]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda one: one.name)
@pytest.mark.parametrize("moment", ["layer", *_MOMENTS])
def test_an_interrupt_leaves_nothing_after_the_next_run(suite, lab, moment, number):
    before = lab.configuration()
    interrupted = run(suite, _INTERRUPTED.format(moment=moment, number=int(number)))
    assert interrupted.ret in (pytest.ExitCode.INTERRUPTED, -number)
    run(suite, expecting("site")).assert_outcomes(passed=1)
    lab.assert_empty()
    assert (lab.configuration(), copies(lab)) == (before, [])


@pytest.mark.thorough
def test_keep_leaves_the_first_failure_to_be_looked_at(suite, lab):
    source = """
        def test_fails(clean_pbs):
            start(), set_comment("leaked")
            assert False

        def test_never_runs(clean_pbs): pass
        """
    run(suite, source, "--pbsreset-keep").assert_outcomes(failed=1)
    assert run(suite, source, "--setup-plan").ret == 0
    assert lab.count("running") == 1 and "leaked" in lab.configuration()
    run(suite, expecting("site")).assert_outcomes(passed=1)


@pytest.mark.thorough
def test_a_stopped_server_is_started(suite, lab):
    os.kill(server := lab.daemon_pids()["pbs_server"], signal.SIGKILL)
    wait_until(lambda: not is_alive(server), "the server to die")
    run(suite, expecting("site")).assert_outcomes(passed=1)


SLOW_COPY = """
import time, pytest
from pbsreset.schedulers.openpbs.scheduler import OpenPBS

def save_copy(self, file):
    file.write_text("the first part")
    {}

OpenPBS.save_copy = save_copy
"""


@pytest.mark.thorough
def test_the_beginning_is_not_charged_to_a_tests_timeout(suite):
    suite.makeconftest(SLOW_COPY.format("time.sleep(2.5)"))
    source = "def test_quick(clean_pbs): pass\ndef test_slow(clean_pbs): time.sleep(60)"
    result = run(suite, source, "-p", "pytest_timeout", "--timeout=2")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["FAILED *test_slow*Timeout*"])


@pytest.mark.parametrize(
    "ending", ["pytest.fail('an alarm')", pytest.param("os._exit(9)", marks=pytest.mark.thorough)]
)
def test_a_beginning_that_is_cut_off_leaves_no_copy_and_harms_no_other_test(suite, lab, ending):
    suite.makeconftest("import os" + SLOW_COPY.format(ending))
    result = run(suite, "def test_asks(clean_pbs): pass\ndef test_plain(tmp_path): pass")
    if "alarm" in ending:
        result.assert_outcomes(passed=1, errors=1)
    wait_until(lambda: not copies(lab), "the copy to go")
    assert not [name for name in pbsreset.list_baselines() if name.startswith("test-run")]


@pytest.mark.openpbs
@pytest.mark.parametrize("scope", [pytest.param("own", marks=pytest.mark.standin), "all"])
def test_what_a_crashed_worker_left_goes_even_after_the_last_test(suite, lab, scope):
    older = lab.submit(state="held") if scope == "own" else []
    before, baselines = lab.configuration(), pbsreset.list_baselines()
    source = f"""
        @pytest.mark.parametrize("turn", [1, 2])
        def test_it(clean_pbs, turn):
            assert jobs() == {older!r}
            submit("-h")
            set_comment({"site" if scope == "own" else "leaked"!r})
            os._exit(1)
        """
    result = run(suite, source, "-p", "xdist.plugin", "-n1", f"-opbsreset_scope={scope}")
    result.stdout.fnmatch_lines(["warning: a worker crashed, and the scheduler was reset: *"])
    result.stdout.no_fnmatch_line("*AssertionError*")
    assert [job.id for job in lab.jobs()] == older
    assert (lab.configuration(), pbsreset.list_baselines()) == (before, baselines)
