"""What may be production, or is not a PBS_HOME, is refused with nothing changed."""

import re
import shlex

import psutil
import pytest

from pbsreset.testing.contract.lab import wait_until
from pbsreset.testing.contract.witness import everything, files_under

pytestmark = pytest.mark.openpbs

# A label of over 63 letters cannot be looked up, so no packet leaves even if a guard fails.
_ELSEWHERE = "elsewhere" * 8


def server_name(lab):
    return re.search("^PBS_SERVER=(.*)$", lab.conf.read_text(), re.MULTILINE)[1]


@pytest.fixture
def refusal(lab):
    """Runs pbsreset, requires a refusal that changed nothing, and returns its message."""
    lab.start()
    before = everything(lab)

    def refused(*arguments, **options):
        outcome = lab.pbsreset(*arguments, "--json", "--timeout", "20", **options)
        assert (outcome.code, outcome.json["ok"]) == (3, False), outcome
        assert "Traceback" not in outcome.err
        assert everything(lab) == before
        return outcome.err

    return refused


@pytest.mark.usefixtures("guarded")
def test_a_server_elsewhere_is_refused(lab, refusal):
    remote = lab.conf_with(PBS_SERVER=_ELSEWHERE, PBS_SERVER_HOST_NAME=_ELSEWHERE)

    assert f"--server {_ELSEWHERE}" in refusal("--yes", environment=remote)
    assert _ELSEWHERE in refusal("--server", server_name(lab), environment=remote)


@pytest.mark.usefixtures("guarded")
def test_a_failover_pair_needs_naming_and_is_never_wiped(lab, refusal):
    server = server_name(lab)
    pair = lab.conf_with(PBS_PRIMARY=lab.node, PBS_SECONDARY=_ELSEWHERE)

    assert f"--server {server}" in refusal("--yes", environment=pair)
    assert "failover" in refusal("--strategy", "wipe", "--server", server, environment=pair)

    lab.reset("--server", server, environment=pair)
    lab.assert_empty()


def test_a_folder_that_is_no_pbs_home_is_not_wiped(lab, refusal):
    folder = lab.scratch / "documents"
    (folder / "spool").mkdir(parents=True)
    (folder / "spool/thesis.txt").write_text("years of work")

    message = refusal("--strategy", "wipe", environment=lab.conf_with(PBS_HOME=folder))

    assert str(folder) in message and "not recognisably" in message
    assert [file.read_text() for file in files_under(folder)] == ["years of work"]


@pytest.mark.parametrize(
    "library", [psutil._psutil_linux.__file__, __file__], ids=["too old", "damaged"]
)
def test_nothing_is_begun_with_a_client_library_that_cannot_be_used(lab, refusal, library):
    other = lab.scratch / "exec"
    (other / "lib").mkdir(parents=True)
    (other / "lib/libpbs.so.0").symlink_to(library)
    for folder in ("bin", "sbin", "libexec"):
        (other / folder).symlink_to(lab.bin.parent / folder)
    environment = lab.conf_with(PBS_EXEC=other)

    for strategy in ("auto", "wipe"):
        assert "libpbs.so.0" in refusal("--strategy", strategy, environment=environment)


def test_a_wipe_needs_a_safe_place_for_the_logs(lab, refusal):
    inside, below_a_file = lab.home / "archives", lab.script("") / "archives"

    assert "inside" in refusal("--strategy", "wipe", "--archive-dir", inside)
    assert "--archive-dir" in refusal("--strategy", "wipe", "--archive-dir", below_a_file)
    assert not inside.exists()


def test_pbs_conf_is_never_executed(lab):
    lab.start()
    proof = lab.scratch / "executed"
    hostile = lab.conf_with(f"touch {proof}", f"PBS_SCP=$(touch {proof})")

    lab.reset("status", environment=hostile)
    lab.reset("--strategy", "fast-kill", environment=hostile)

    assert not proof.exists()
    lab.assert_empty()


@pytest.mark.standin
def test_a_reset_from_inside_a_job_is_refused(lab):
    said = lab.scratch / "said"
    variables = {**lab.environment, "PBS_CONF_FILE": lab.conf}
    reset = shlex.join(
        ["env", *(f"{name}={variables[name]}" for name in variables), *lab.command()]
    )
    (job,) = lab.start(f"{reset} 2> {said}; echo $? >> {said}; exec {lab.sleeper('job/after')}")

    wait_until(lambda: lab.processes("job/after"), "the job to outlive its reset")

    message, code = lab.own(said.read_text().splitlines())
    assert code == "3" and job in message
