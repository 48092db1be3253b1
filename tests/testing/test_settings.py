"""The plugin's options, markers and settings."""

import pickle
from pathlib import Path

import pytest

from pbsreset.baselines.store import name_or_file
from pbsreset.errors import Message, Option, Refused, UsageError, as_argument, worded
from pbsreset.testing.pytest.settings import as_setting
from tests.testing.suites import run

WITHOUT_A_SCHEDULER = "def test_plain(): pass\ndef test_asks(clean_pbs): pass"


@pytest.mark.openpbs
def test_the_option_covers_every_test_but_those_marked_false(suite, lab):
    source = """
        def test_leaky():
            submit("-h")

        @pytest.mark.skip
        def test_costs_no_reset(): pass

        def test_reading_the_plugin_as_pytest_8_does_starts_nothing(request):
            import inspect, sys
            assert inspect.getmembers(request.config.pluginmanager.get_plugin("pbsreset-run"))
            assert "pbsreset.private.owner" not in sys.modules

        @pytest.mark.pbsreset(False)
        def test_exempt():
            assert jobs() == []
            submit("-h")

        @pytest.mark.pbsreset(False)
        def test_exempt_too(clean_pbs):
            assert len(jobs()) == 1
        """
    result = run(suite, source, "--pbsreset")
    result.assert_outcomes(passed=4, skipped=1)
    result.stdout.fnmatch_lines(["4 resets in *"])
    lab.assert_empty()
    source = "def test_it(clean_pbs, clean_pbs_module): submit('-h')"
    run(suite, source, "--no-pbsreset", "-opbsreset=true").assert_outcomes(passed=1)
    assert len(lab.jobs()) == 1


@pytest.mark.standin
@pytest.mark.parametrize(
    ("value", "outcomes"),
    [
        ('"Skip"  # as on a laptop', {"skipped": 2}),
        ("run ; the rest", {"passed": 1, "skipped": 1}),
        ("skp", {"errors": 2}),
    ],
)
def test_a_machine_with_no_scheduler(pytester, monkeypatch, value, outcomes):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makeconftest("from pbsreset.schedulers import openpbs; openpbs.detect = lambda: False")
    pytester.makeini(
        f"[pytest]\npbsreset = true\npbsreset_scheduler = openpbs\npbsreset_missing = {value}\n"
    )
    pytester.makepyfile(WITHOUT_A_SCHEDULER)
    result = pytester.runpytest_subprocess("-p", "pbsreset.testing.pytest.plugin")
    result.assert_outcomes(**outcomes)


@pytest.mark.parametrize(
    ("option", "flag", "argument", "setting"),
    [
        (Option("server", "h"), "add --server h", "pass server='h'", "set pbsreset_server = h"),
        (Option("sudo", True), "add --sudo", "pass sudo=True", "set pbsreset_sudo = true"),
        (Option("server_only"), "--server-only", "server_only", "pbsreset_server_only"),
        (Option("cpus"), "--cpus", "cpus", "pbsreset_private_cpus"),
        (Option("archive_dir"), "--archive-dir", "archive_dir", "--archive-dir"),
    ],
)
def test_an_option_is_worded_for_each_caller_and_other_text_stays(option, flag, argument, setting):
    error = Refused(Message("--cpus-per-task --sudo: ", Message(option)))
    message = pickle.loads(pickle.dumps(error)).message
    assert [message, worded(message, as_argument), worded(message, as_setting)] == [
        f"--cpus-per-task --sudo: {words}" for words in (flag, argument, setting)
    ]


@pytest.mark.standin
def test_a_saved_baseline_is_not_mistaken_for_a_file_of_its_name(suite, lab):
    lab.reset("baseline", "save", "site")
    (suite.path / "site").write_text("#!/bin/sh\n")
    lab.set_server("comment", "changed")
    source = "def test_it(clean_pbs): assert comment() == 'site'"
    run(suite, source, "-opbsreset_baseline=site").assert_outcomes(passed=1)


def test_one_rule_tells_a_baselines_name_from_a_file(tmp_path):
    (tmp_path / "site.txt").touch()
    (tmp_path / "exported").write_text("# ours\r\nFormat = 1\r\n")
    (tmp_path / "script").write_text("#!/bin/sh\n")
    for name in ("script", "absent", "absent.txt"):
        assert name_or_file(name, tmp_path) == name
    for file in ("site.txt", "exported", "./script", Path("script")):
        assert name_or_file(file, tmp_path) == tmp_path / file
    with pytest.raises(UsageError, match="no baseline file"):
        name_or_file("ci/absent", tmp_path)
