"""Tests that run as an ordinary user beside root's OpenPBS, with the real sudo."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.testing.suites import write

pytestmark = pytest.mark.real("openpbs")


@pytest.fixture
def run_as_user(suite, lab):
    def run(source, *arguments):
        write(suite, source)
        for file in suite.path.glob("*.py"):
            (lab.scratch / file.name).write_text(file.read_text())
        words = [sys.executable, "-m", "pytest", "--basetemp", lab.scratch / "temp", *arguments]
        return lab.run(*words, user=lab.user, check=False)

    return run


@pytest.fixture
def sudo(lab):
    rule = Path("/etc/sudoers.d/pbsreset-tests")
    if not rule.parent.is_dir():
        pytest.skip("needs sudo")
    lab.undo.callback(rule.unlink)
    rule.write_text(f"{lab.user} ALL=(root) NOPASSWD: {sys.executable}\n")
    rule.chmod(0o440)


def test_with_neither_setting_the_error_names_both(run_as_user):
    outcome = run_as_user("def test_it(clean_pbs): pass")
    assert outcome.code == 1
    assert "pbsreset_scope = own" in outcome.out and "pbsreset_sudo = true" in outcome.out


def test_a_deleted_job_is_no_leak_and_a_failure_shows_the_jobs(run_as_user, lab):
    (older,) = lab.submit(state="held")
    script = lab.script(f"trap '' TERM; : > {lab.scratch}/begun; {lab.sleep}")
    lab.set_kill_delay(2)
    source = f"""
        def test_deletes(clean_pbs):
            job = pbs("qsub", "-f", "-o", "/dev/null", "-e", "/dev/null", {str(script)!r}).strip()
            wait_for(Path(SCRATCH, "begun").exists)
            pbs("qdel", job)

        def test_fails(clean_pbs):
            job = submit("-l", "ncpus=9999")
            wait_for(lambda: "comment" in pbs("qstat", "-f", job))
            assert False
        """
    outcome = run_as_user(source, "-opbsreset_scope=own")
    assert "1 failed, 1 passed" in outcome.out and "test_deletes left" not in outcome.out
    shown = outcome.out.partition("pbsreset: jobs")[2]
    assert "(STDIN, queued): Can Never Run" in shown and "Job Queued at request" in shown
    assert "request received" not in shown and f"job {older} " not in shown
    assert [job.id for job in lab.jobs()] == [older]


def test_sudo_resets_everything_while_the_tests_stay_the_users(run_as_user, lab, sudo):
    lab.qmgr(f"set server managers+={lab.user}@*", "unset server managers")
    before = lab.configuration()
    lab.start(user=lab.other_user)
    source = """
        @pytest.mark.parametrize("turn", [1, 2])
        def test_it(clean_pbs, turn):
            assert os.geteuid() and (jobs(), comment()) == ([], "site")
            start(), set_comment("leaked")
        """
    outcome = run_as_user(
        source, "-opbsreset_sudo=true", f"-opbsreset_server={os.uname().nodename}"
    )
    assert outcome.code == 0 and "2 passed" in outcome.out, outcome
    lab.assert_empty()
    assert lab.configuration() == before


def test_the_command_takes_sudo(lab, sudo):
    lab.start(user=lab.other_user)
    refused = lab.pbsreset("--sudo", "--json", user=lab.other_user)
    assert refused.code == 3 and "sudo -n" in json.loads(refused.out)["error"]
    assert lab.reset("--sudo", user=lab.user)["jobs_removed"] == 1
    lab.assert_empty()
    assert lab.pbsreset("--sudo", "--baseline", "absent", user=lab.user).code == 3


def test_the_own_scope_removes_a_session_fixtures_jobs_at_the_end(run_as_user, lab):
    (older,) = lab.submit(state="held")
    source = """
        @pytest.fixture(scope="session", autouse=True)
        def job():
            submitted = submit("-h")
            yield submitted
            assert submitted in jobs()

        @pytest.mark.parametrize("twice", range(2))
        def test_it(clean_pbs, job, twice):
            assert job in jobs()
        """
    outcome = run_as_user(source, "-o", "pbsreset_scope=own")
    assert outcome.code == 0, outcome
    assert [job.id for job in lab.jobs()] == [older]
