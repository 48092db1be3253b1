"""The plugin's options, markers and settings."""

import pytest

from pbsreset.testing.pytest_settings import in_terms_of_settings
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
    result = pytester.runpytest_subprocess("-p", "pbsreset.testing.pytest_plugin")
    result.assert_outcomes(**outcomes)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("if you mean it, add --server head", "if you mean it, set pbsreset_server = head"),
        ("--timeout must be above 0", "pbsreset_timeout must be above 0"),
        (
            "give --remote-command, or --server-only",
            "give pbsreset_remote_command, or pbsreset_server_only",
        ),
        (
            "run `pbsreset --baseline x --sudo`; --sudo",
            "run `pbsreset --baseline x --sudo`; pbsreset_sudo",
        ),
        ("choose --archive-dir for a--server", "choose --archive-dir for a--server"),
    ],
)
def test_messages_name_settings_and_commands_keep_their_flags(message, expected):
    assert in_terms_of_settings(message) == expected


@pytest.mark.standin
def test_a_saved_baseline_is_not_mistaken_for_a_file_of_its_name(suite, lab):
    lab.reset("baseline", "save", "site")
    (suite.path / "site").write_text("#!/bin/sh\n")
    lab.set_server("comment", "changed")
    source = "def test_it(clean_pbs): assert comment() == 'site'"
    run(suite, source, "-opbsreset_baseline=site").assert_outcomes(passed=1)
