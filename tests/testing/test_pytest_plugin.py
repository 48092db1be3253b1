import re
import subprocess
import sys
from pathlib import Path

import pytest

import pbsreset
from pbsreset.testing.contract.lab import wait_until
from tests.testing.suites import leaks, run

pytestmark = pytest.mark.openpbs


def test_does_nothing_and_imports_little_until_asked(suite, lab):
    (job,) = lab.submit(state="held")
    result = run(
        suite,
        """
        import sys
        def test_plain():
            ours = {name for name in sys.modules if name.startswith("pbsreset.")}
            assert {name.rpartition(".")[2] for name in ours} == {
                "errors", "testing", "pytest", "options", "plugin", "private", "shape"
            }

        def test_leaves_a_change():
            set_comment("stays")
        """,
    )
    result.assert_outcomes(passed=2)
    result.stdout.no_fnmatch_line("*= pbsreset =*")
    assert [one.id for one in lab.jobs()] == [job]
    assert "stays" in lab.configuration()


def test_each_test_starts_as_the_run_began_and_leaks_are_named(suite, lab):
    before, baselines = lab.configuration(), pbsreset.list_baselines()
    result = run(
        suite,
        """
        def test_before_any_that_asks():
            set_comment("early")

        def test_leaky(clean_pbs):
            assert (jobs(), comment()) == ([], "site")
            start(), submit("-h"), set_comment("leaked")

        def test_tidy(clean_pbs):
            assert (jobs(), comment()) == ([], "site")

        def test_between():
            submit("-h")

        @pytest.fixture
        def held_job():
            return submit("-h")

        def test_other_fixtures_come_after_the_reset(held_job, clean_pbs):
            assert jobs() == [held_job]
            assert clean_pbs.reset().jobs_removed == 1

        def test_last():
            submit("-h"), set_comment("late")
        """,
    )
    result.assert_outcomes(passed=6)
    result.stdout.fnmatch_lines(
        [
            "*= pbsreset =*",
            "* resets in * s",
            "test_it.py::test_leaky left:",
            f"  job * (STDIN, running): {lab.sleep}",
            "  job * (STDIN, held)",
            "  *server*",
        ]
    )
    assert leaks(result, lab).keys() == {"test_leaky"}
    lab.assert_empty()
    assert (lab.configuration(), pbsreset.list_baselines()) == (before, baselines)


@pytest.mark.thorough
def test_a_process_that_is_left_alone_is_laid_only_to_the_test_that_started_it(suite, lab):
    (job,) = lab.submit(state="held")
    lab.bystander(environment={"PBS_JOBID": job})
    command = ["env", f"PBS_JOBID={job}", *lab.sleeper("lookalike").split()]
    result = run(
        suite,
        f"""
        import subprocess

        def test_first(clean_pbs):
            pass

        def test_starter(clean_pbs):
            subprocess.Popen({command}, start_new_session=True)

        def test_later(clean_pbs):
            pass
        """,
        f"-opbsreset_server={pbsreset.status().server}",
    )
    (lookalike,) = lab.processes("lookalike")
    ((name, (line,)),) = leaks(result, lab).items()
    assert name == "test_starter" and f"pid {lookalike} " in line


def test_a_setting_covers_the_suite_and_names_a_baseline(suite, lab):
    pbsreset.save_baseline("frameworks")
    lab.undo.callback(pbsreset.delete_baseline, "frameworks")
    lab.change_configuration()
    suite.makeini("[pytest]\r\npbsreset = True\r\npbsreset_baseline = frameworks \r\n")
    result = run(
        suite,
        """
        import unittest

        @pytest.mark.parametrize("turn", [1, 2])
        def test_function(turn):
            assert (jobs(), comment()) == ([], "site")
            submit("-h"), set_comment("leaked")

        class Case(unittest.TestCase):
            def test_method(self):
                assert (jobs(), comment()) == ([], "site")
        """,
    )
    result.assert_outcomes(passed=3)
    assert "frameworks" in pbsreset.list_baselines()


@pytest.mark.thorough
def test_the_baseline_may_be_a_file_beside_the_settings(suite, lab):
    baselines = pbsreset.list_baselines()
    pbsreset.save_baseline("frameworks", cold_copy=False)
    pbsreset.export_baseline("frameworks", suite.path / "site.txt")
    pbsreset.delete_baseline("frameworks")
    lab.change_configuration()
    suite.makeini("[pytest]\npbsreset_baseline = site.txt\n")
    run(suite, "def test_it(clean_pbs): assert comment() == 'site'").assert_outcomes(passed=1)
    assert pbsreset.list_baselines() == baselines


def test_session_fixtures_are_part_of_the_beginning_and_module_fixtures_are_not(suite, lab):
    result = run(
        suite,
        """
        @pytest.fixture(scope="session", autouse=True)
        def whole_run():
            set_comment("session")

        @pytest.fixture(scope="module")
        def module():
            set_comment("module")

        def test_it(module, clean_pbs):
            assert comment() == "session"
        """,
    )
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["warning: the work of the fixture module was undone*"])
    result.stdout.no_fnmatch_line("*fixture whole_run*")


def test_the_marker_picks_the_strategy(suite, lab):
    result = run(
        suite,
        f"""
        def start_trapping(name):
            begun = Path(SCRATCH, name + "-begun")
            script = f"trap ': > {{SCRATCH}}/{{name}}; exit' TERM; : > {{begun}}; {{SLEEP}} &"
            script += " while :; do wait; done"
            words = ["qsub", "-f", "-o", "/dev/null", "-e", "/dev/null", "-l", "ncpus=0"]
            pbs(*words, input=script, cwd=SCRATCH, user={lab.user!r} if os.geteuid() == 0 else None)
            wait_for(lambda: begun.exists() and pbs("qselect", "-s", "R"))

        @pytest.mark.pbsreset(strategy="qdel")
        def test_gently():
            start_trapping("gently")

        def test_by_force(clean_pbs):
            start_trapping("by-force")

        @pytest.mark.pbsreset("no-such")
        def test_unknown(): pass

        @pytest.mark.pbsreset(stratgy="qdel")
        def test_mistyped(): pass
        """,
        "-opbsreset_strategy=fast-kill",
    )
    result.assert_outcomes(passed=2, errors=2)
    result.stdout.fnmatch_lines(["pbsreset: *no-such*", "pbsreset: the marker takes one strategy*"])
    assert (lab.scratch / "gently").exists() and not (lab.scratch / "by-force").exists()
    lab.assert_empty()


def test_a_failure_carries_its_own_log_lines(suite):
    result = run(
        suite,
        """
        def test_earlier(clean_pbs):
            Path("earlier").write_text(submit("-h"))

        def test_fails(clean_pbs):
            Path("own").write_text(submit("-h"))
            assert False
        """,
    )
    result.assert_outcomes(passed=1, failed=1)
    section = result.stdout.str().partition("- pbsreset: ")[2].partition("\n=")[0]
    assert f";{(suite.path / 'own').read_text()};" in section
    assert f";{(suite.path / 'earlier').read_text()};" not in section


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("pbsreset_timeout=soon", "pbsreset_timeout takes a number of seconds, not 'soon'"),
        ("pbsreset_baseline=missing", "there is no baseline missing*"),
        ("pbsreset_server=elsewhere.invalid", "pbsreset_server names elsewhere.invalid*"),
    ],
)
def test_a_bad_setting_stops_only_the_tests_that_ask(suite, lab, setting, message):
    (job,) = lab.submit(state="held")
    source = "def test_asks(clean_pbs): pass\ndef test_plain(): pass"
    # With the server named, only the bad setting keeps the run from removing that job.
    result = run(suite, source, f"-opbsreset_server={pbsreset.status().server}", "-o", setting)
    result.assert_outcomes(passed=1, errors=1)
    result.stdout.fnmatch_lines([f"pbsreset: {message}"])
    result.stdout.no_fnmatch_line("*Traceback*")
    assert [one.id for one in lab.jobs()] == [job]


def test_a_second_run_on_the_server_is_refused(suite, lab):
    suite.makepyfile(
        test_first="""
        from pbs_helpers import *
        def test_first(clean_pbs):
            job = submit("-h")
            Path("submitted").touch()
            wait_for(Path("second-is-over").exists)
            assert jobs() == [job]
        """
    )
    with subprocess.Popen([sys.executable, "-m", "pytest", "test_first.py"]) as first:
        try:
            wait_until((suite.path / "submitted").exists, "the first run's job")
            second = run(suite, "def test_second(clean_pbs): pass", "test_it.py")
        finally:
            (suite.path / "second-is-over").touch()
    second.assert_outcomes(errors=1)
    second.stdout.fnmatch_lines([f"pbsreset: another test run or worker (process {first.pid})*"])
    assert first.returncode == 0


def test_workers_that_share_a_server_are_told_so(suite):
    result = run(
        suite,
        """
        def test_it(clean_pbs):
            job = submit("-h")
            wait_for(Path("refused").exists)
            assert jobs() == [job]

        @pytest.fixture(scope="session", autouse=True)
        def tell_the_other():
            yield
            Path("refused").touch()
        """,
        *("-p", "xdist.plugin", "-n2", "--dist=each"),
    )
    result.assert_outcomes(passed=1, errors=1)
    result.stdout.fnmatch_lines(["*give each worker a server of its own*", "*test_it left:"])


@pytest.mark.long
@pytest.mark.standin
def test_workers_with_a_server_each_run_side_by_side(suite):
    result = run(
        suite,
        """
        from pbsreset.standin.installation import StandIn

        @pytest.fixture(scope="session", autouse=True)
        def own_server():
            with StandIn() as standin:
                os.environ.update(standin.environment)
                os.environ["PATH"] = f"{standin.bin}:{os.environ['PATH']}"
                yield

        def test_it(clean_pbs):
            job = submit("-h")
            Path(f"{os.getpid()}.here").touch()
            wait_for(lambda: len(list(Path().glob("*.here"))) == 2)
            assert jobs() == [job]
        """,
        *("-p", "xdist.plugin", "-n2", "--dist=each"),
    )
    result.assert_outcomes(passed=2)


def test_an_interrupted_run_ends_clean(suite, lab):
    before, baselines = lab.configuration(), pbsreset.list_baselines()
    result = run(
        suite,
        """
        def test_it(clean_pbs):
            start(), set_comment("leaked")
            raise KeyboardInterrupt
        """,
    )
    assert result.ret == pytest.ExitCode.INTERRUPTED
    lab.assert_empty()
    assert (lab.configuration(), pbsreset.list_baselines()) == (before, baselines)


@pytest.mark.standin
def test_workers_in_the_own_scope_share_a_server_and_spare_each_others_jobs(suite, lab):
    result = run(
        suite,
        """
        def test_it(clean_pbs):
            job = submit("-h")
            if os.environ["PYTEST_XDIST_WORKER"] == "gw0":
                wait_for(lambda: len(jobs()) == 2)
                assert clean_pbs.reset().jobs_removed == 1
                Path("was-reset").touch()
            else:
                wait_for(Path("was-reset").exists)
                assert jobs() == [job]
        """,
        *("-p", "xdist.plugin", "-n2", "--dist=each", "-opbsreset_scope=own"),
    )
    result.assert_outcomes(passed=2)
    result.stdout.no_fnmatch_line("*left alone*")
    lab.assert_empty()


def test_the_example_in_the_readme(suite, lab):
    section = (
        Path(__file__).parents[2].joinpath("README.md").read_text().split("## In your tests")[1]
    )
    example = re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]
    assert len(example.splitlines()) < 10
    before = lab.configuration()
    for name in ("test_once.py", "test_again.py"):
        (lab.scratch / name).write_text(example)
    # With settings of its own, the example is an ordinary user's.
    settings = "".join(re.findall(r"```ini\n(.*?)```", section.partition("\n## ")[0], re.DOTALL))
    (lab.scratch / "pytest.ini").write_text(settings)
    outcome = lab.run(sys.executable, "-m", "pytest", user=lab.user if settings else None)
    assert "2 passed" in outcome.out
    lab.assert_empty()
    assert lab.configuration() == before


def test_a_session_fixture_that_only_a_later_test_uses_may_provide_the_server(suite, lab):
    lab.submit(state="held")
    suite.makeconftest("import os\nos.environ['PBS_CONF_FILE'] = '/no/such/pbs.conf'")
    server = pbsreset.status().server
    suite.makeini(f"[pytest]\npbsreset_scheduler = openpbs\npbsreset_server = {server}\n")
    result = run(
        suite,
        f"""
        @pytest.fixture(scope="session")
        def server():
            os.environ["PBS_CONF_FILE"] = {str(lab.conf)!r}

        def test_without_a_server(tmp_path):
            assert "server" not in os.listdir(tmp_path)

        def test_with_one(server, clean_pbs):
            assert jobs() == []
        """,
    )
    result.assert_outcomes(passed=2)
