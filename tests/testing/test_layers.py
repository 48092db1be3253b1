"""Module and class fixtures whose work is kept for their tests, and those whose work is not."""

import random

import pytest

import pbsreset
from pbsreset.baselines import differences
from tests.testing.suites import leaks, run


@pytest.mark.openpbs
def test_each_test_starts_from_its_layers_and_they_go_with_their_scope(suite, lab):
    before, baselines = lab.configuration(), pbsreset.list_baselines()
    suite.makepyfile(
        test_later="from pbs_helpers import *\n"
        "def test_it(): assert (jobs(), comment(), queues()) == ([], 'site', ['workq'])"
    )
    result = run(
        suite,
        """
        @pytest.fixture(scope="module")
        def running(clean_pbs_module):
            pbs("qmgr", "-c", "create queue module queue_type=execution")
            return start()

        @pytest.fixture(scope="class")
        def held(clean_pbs_class):
            set_comment("class")
            return submit("-h")

        class TestInside:
            def test_leaky(self, running, held):
                start(), set_comment("leaked"), pbs("qmgr", "-c", "delete queue module")

            def test_next(self, running, held):
                assert (jobs(), comment()) == ([running, held], "class")
                assert queues() == ["module", "workq"]

        def test_after_the_class(running):
            assert (pbs("qselect", "-s", "R").split(), jobs()) == ([running], [running])
            assert (comment(), queues()) == ("site", ["module", "workq"])
            pbs("qdel", "-Wforce", running)
        """,
    )
    result.assert_outcomes(passed=4)
    assert [line.split()[0] for line in leaks(result, lab)["TestInside::test_leaky"]].count(
        "job"
    ) == 1
    assert "TestInside::test_next" not in leaks(result, lab)
    result.stdout.fnmatch_lines(["warning: job * of the fixture running has gone since *the_class"])
    result.stdout.no_fnmatch_line("*was undone*")
    lab.assert_empty()
    assert (lab.configuration(), pbsreset.list_baselines()) == (before, baselines)


@pytest.mark.openpbs
@pytest.mark.thorough
def test_a_layer_goes_with_its_fixture_in_any_order(suite):
    result = run(
        suite,
        """
        @pytest.fixture(scope="module", params=["one", "two"])
        def queue(request, clean_pbs_module):
            pbs("qmgr", "-c", f"create queue {request.param} queue_type=execution")
            return request.param, submit("-h")

        @pytest.fixture(scope="module")
        def later(clean_pbs_module):
            set_comment("later")

        def test_it(queue, later):
            assert (queues(), jobs(), comment()) == ([queue[0], "workq"], [queue[1]], "later")
        """,
    )
    result.assert_outcomes(passed=2)


@pytest.mark.openpbs
@pytest.mark.thorough
@pytest.mark.parametrize("strategy", ["auto", "restore"])
def test_a_layers_jobs_are_never_lost_to_a_cold_route(suite, lab, strategy):
    result = run(
        suite,
        f"""
        @pytest.fixture(scope="module")
        def held(clean_pbs_module):
            job = submit("-h")
            yield job
            assert jobs() == [job]

        @pytest.mark.pbsreset({strategy!r})
        def test_it(held):
            os.kill(int(Path({str(lab.home)!r}, "server_priv/server.lock").read_text()), 9)
        """,
    )
    result.assert_outcomes(**{"auto": {"passed": 1}, "restore": {"errors": 1}}[strategy])


@pytest.mark.openpbs
def test_a_session_fixture_whose_job_goes_before_the_first_test_is_named(suite):
    result = run(
        suite,
        """
        @pytest.fixture(scope="session", autouse=True)
        def early(tmp_path_factory):
            submit("-h")

        def test_it(clean_pbs):
            assert jobs() == []
        """,
    )
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["warning: the first reset removed 1 job; * the fixture early, *"])


def test_changes_lead_from_one_configuration_to_the_other():
    draw = random.Random(1)

    def configuration():
        return {
            section: {key: draw.choice("12") for key in draw.sample("xyz", draw.randrange(4))}
            for section in draw.sample("abc", draw.randrange(4))
        }

    for _ in range(300):
        old, new = configuration(), configuration()
        assert differences.applied(old, differences.between(old, new)) == new
        assert differences.is_a_mix(new, old, new) and differences.is_a_mix(old, old, new)
        assert not differences.is_a_mix(new | {"a": new.get("a", {}) | {"x": "3"}}, old, new)


@pytest.mark.openpbs
def test_a_session_layer_lasts_for_the_whole_run(suite, lab):
    before = lab.configuration()
    suite.makeconftest(
        """
        import pytest
        from pbs_helpers import *

        @pytest.fixture(scope="session")
        def pilot(clean_pbs_session):
            set_comment("session")
            return start()
        """
    )
    suite.makepyfile(
        test_later="from pbs_helpers import *\n"
        "def test_it(pilot): assert (jobs(), comment()) == ([pilot], 'session')"
    )
    result = run(suite, "def test_leaky(pilot): start(), set_comment('leaked')")

    result.assert_outcomes(passed=2)
    lab.assert_empty()
    assert lab.configuration() == before


@pytest.mark.openpbs
# On a real server these tests run as root and submit as a user, whose jobs are not root's own.
@pytest.mark.parametrize("scope", ["all", pytest.param("own", marks=pytest.mark.standin)])
def test_a_setting_keeps_jobs_by_name_until_the_run_ends(suite, lab, scope):
    result = run(
        suite,
        """
        kept = []

        def test_starts_a_pilot_and_leaks():
            kept.append(submit("-N", "pilot.7"))
            submit("-N", "other"), start()

        def test_next():
            assert jobs() == kept
        """,
        *("--pbsreset", "-o", f"pbsreset_scope={scope}"),
        *("-o", "pbsreset_session_jobs='pilot.*' unused  # for the whole run"),
    )

    result.assert_outcomes(passed=2)
    assert "(other, " in str(leaks(result, lab)) and "pilot.7" not in str(leaks(result, lab))
    lab.assert_empty()
