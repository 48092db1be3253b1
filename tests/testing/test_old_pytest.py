"""The plugin under old releases of pytest, which these tests install with pip."""

import subprocess
import sys

import pytest

from tests.testing.suites import run

# Only on the stand-in, since an isolated host has no network for pip.
pytestmark = [pytest.mark.long, pytest.mark.standin]


@pytest.fixture
def use_pytest(tmp_path, monkeypatch):
    def install(version):
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target"]
        subprocess.run([*pip, tmp_path / "old", f"pytest=={version}"], check=True)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / "old"))

    return install


def test_pytest_6_runs_as_without_the_plugin_until_a_test_asks(suite, use_pytest):
    use_pytest("6.2.5")
    source = "def test_plain(): assert pytest.__version__ == '6.2.5'"
    run(suite, source, "--assert=plain").assert_outcomes(passed=1)
    result = run(suite, "def test_asks(clean_pbs): pass", "--assert=plain")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*pbsreset needs pytest 7 or later, and this is 6.2.5"])


def test_pytest_7_is_enough(suite, lab, use_pytest):
    use_pytest("7.0.0")
    source = """
        import sys

        @pytest.fixture(scope="module")
        def held(clean_pbs_module):
            return submit("-h")

        @pytest.mark.parametrize("turn", [1, 2])
        def test_it(held, turn):
            assert (pytest.__version__, jobs()) == ("7.0.0", [held])
            assert comment() == "site" and "pbsreset.private.owner" not in sys.modules
            submit("-h")
        """
    run(suite, source, "--assert=plain").assert_outcomes(passed=2)
    lab.assert_empty()
