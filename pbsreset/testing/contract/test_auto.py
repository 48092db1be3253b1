"""auto picks a route from the job count, says why, and keeps the configuration."""

import pytest

from pbsreset.testing.contract.witness import Witness


def choice(lab, *arguments):
    report = lab.reset("--dry-run", *arguments)
    return report["strategy"], report["reason"]


@pytest.mark.parametrize(("threshold", "expected"), [("3", "qdel"), ("2", "fast-kill")])
@pytest.mark.needs("force")
def test_the_threshold_is_the_most_jobs_for_qdel(lab, threshold, expected):
    witness = Witness(lab, "auto")
    lab.start(count=2)
    lab.submit(state="held")

    strategy, reason = choice(lab, "--threshold", threshold)
    report = witness.reset("--threshold", threshold)

    assert strategy == expected
    assert "count 3" in reason and f"threshold of {threshold}" in reason
    # On a busy machine qdel may give way, which the reason then goes on to say.
    assert report["reason"].startswith(reason) and report["jobs_removed"] == 3
    assert report["strategy"] == expected or "qdel gave way" in report["reason"]


@pytest.mark.thorough
@pytest.mark.needs("force")
def test_the_threshold_is_100_unless_set(lab):
    witness = Witness(lab, "auto")
    lab.submit(count=100, state="held")
    assert choice(lab)[0] == "qdel"
    lab.submit(state="held")

    assert witness.reset()["strategy"] == "fast-kill"


@pytest.mark.needs("arrays")
@pytest.mark.needs("force")
def test_running_subjobs_count(lab):
    lab.start(array=5)

    assert choice(lab, "--threshold", "4")[0] == "fast-kill"
    assert choice(lab, "--threshold", "6")[0] == "qdel"


@pytest.mark.thorough
@pytest.mark.parametrize("queued", [0, pytest.param(2000, marks=pytest.mark.long)])
@pytest.mark.needs("force")
def test_it_never_wipes_what_is_to_be_kept(lab, queued):
    witness = Witness(lab, "auto")
    lab.start(count=10)
    lab.submit(count=queued, state="queued")

    report = witness.reset("--preserve-state", "--threshold", "0")

    # Only a large load may be quicker to purge.
    assert report["strategy"] in (("fast-kill", "purge") if queued else ("fast-kill",))
    assert report["jobs_removed"] == 10 + queued


@pytest.mark.long
@pytest.mark.needs("wipe")
@pytest.mark.needs("force")
def test_without_preserving_state_it_reaches_the_defaults(lab):
    defaults = lab.default_configuration()
    lab.change_configuration()
    lab.start()

    assert lab.reset("--no-preserve-state")["reason"]

    lab.assert_empty()
    assert lab.configuration() == defaults
    lab.assert_runs_a_job()
