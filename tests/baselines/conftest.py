"""Each test has a state directory of its own, and leaves a real installation as it found it."""

import pytest

import pbsreset

pytest.register_assert_rewrite("tests.baselines.site")

from tests.baselines.site import Site  # noqa: E402


@pytest.fixture(scope="package")
def _first_state(tmp_path_factory):
    return tmp_path_factory.mktemp("first-state")


@pytest.fixture
def site(lab, _first_state, monkeypatch):
    if lab.scheduler != "openpbs":
        pytest.skip("is about OpenPBS")
    site = Site(lab)
    if lab.real:
        monkeypatch.setenv("PBSRESET_STATE_DIR", str(_first_state))
        if not pbsreset.list_baselines(scheduler="openpbs"):
            site.save("first", copy=True)
    monkeypatch.setenv("PBSRESET_STATE_DIR", str(site.state))
    yield site
    if lab.real:
        monkeypatch.setenv("PBSRESET_STATE_DIR", str(_first_state))
        site.reset("auto", "first")
