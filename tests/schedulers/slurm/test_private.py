"""A private Slurm of an ordinary user's."""

import getpass
import os
import re
import subprocess
import sys

import pytest

from pbsreset import Refused
from pbsreset.testing import CleanPbs, PrivateScheduler
from pbsreset.testing.contract.hiding import DETACHED
from pbsreset.testing.contract.lab import wait_until

pytestmark = pytest.mark.real("slurm")

_SUITE = """
from subprocess import check_output
import pytest

CPUS = int(check_output(["sinfo", "-ho", "%c"]))

@pytest.mark.parametrize("number", range(4))
def test_it(number):
    assert (CPUS, check_output(["squeue", "-htall"])) == (7, b"")
    check_output(["sbatch", "--hold", "--wrap", "true"])
    assert number
"""


def private(*words):
    return [sys.executable, "-m", "pbsreset", "private", "--scheduler", "slurm", *words]


def test_an_orphan_with_no_tie_is_killed_by_an_ordinary_users_reset(lab):
    job = lab.script(f"setsid -w env -i sh -c '{lab.sleep} &' {DETACHED}; : > begun; sleep 600")
    script = f"""sbatch -Q -o /dev/null --wrap 'sh {job}'; until [ -e begun ]; do sleep 0.1; done
        {sys.executable} -m pbsreset --json; ! pgrep -f '^{lab.sleep}'"""

    assert lab.run(*private("--", "sh", "-ec", script), user=lab.user).json["suspects"] == []


_ESCAPING = """
import os, subprocess, time

def run_until(file, name, script):
    subprocess.check_call(["sbatch", "-o", "/dev/null", "-J", name, "--wrap", script])
    while not os.path.exists(file):
        time.sleep(0.02)

def test_starts_the_pilot():
    if {pilot!r} == "held":
        subprocess.check_call("sbatch --hold -J pilot --wrap true".split())
    elif {pilot!r} == "running":
        run_until("piloting", "pilot", ": > piloting; sleep 600")

def test_leaks():
    run_until("begun", "other", "sh {job}")

def test_next():
    assert bool(subprocess.getoutput("pgrep -f '^{sleep}'")) == ({pilot!r} == "running")
    assert subprocess.getoutput("squeue -ho %j") == ("pilot" if {pilot!r} else "")
"""


@pytest.mark.parametrize("pilot", ["held", "running", pytest.param("", marks=pytest.mark.long)])
def test_an_orphan_with_no_tie_goes_unless_a_kept_job_may_have_started_it(lab, pilot):
    job = lab.script(f"setsid -w env -i sh -c '{lab.sleep} &' {DETACHED}; : > begun; sleep 600")
    test = _ESCAPING.format(pilot=pilot, job=job, sleep=lab.sleep)
    (lab.scratch / "test_it.py").write_text(test)
    settings = "private=true", "private_accounting=false", "scheduler=slurm", "session_jobs=pilot"
    words = ["--pbsreset", "-pno:cacheprovider", *(f"-opbsreset_{one}" for one in settings)]

    said = lab.run(sys.executable, "-m", "pytest", *words, user=lab.user).out

    assert "3 passed" in said and "test_leaks left" in said and "test_next left" not in said, said
    assert ("is an orphan" in said) == (pilot == "running"), said
    lab.assert_empty()


def test_it_keeps_a_suites_own_variables(lab):
    names = ["SLURM_TEST_PARTITION", "SLURM_PARTITION", "SBATCH_ACCOUNT", "SLURM_JOB_ID"]
    environment = {name: name for name in names}

    outcome = lab.run(*private("--", "printenv", *names), environment=environment, check=False)

    assert outcome.out == "SLURM_TEST_PARTITION\n"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root's takes jobs from several users")
@pytest.mark.parametrize(
    ("setting", "hidden"), [("MinJobAge=77", "jobs"), ("PrivateData=nodes", "nodes")]
)
def test_it_hides_jobs_unless_the_baseline_says_otherwise(lab, setting, hidden):
    file = lab.scratch / "exported"
    lab.run(*lab.command("baseline", "save", "theirs"))
    lab.undo.callback(lab.run, *lab.command("baseline", "delete", "theirs"))
    lab.run(*lab.command("baseline", "export", "theirs", str(file)))
    file.write_text(re.sub(r"(.*)MailProg.*\n", rf"\g<0>\1{setting}\n", file.read_text()))

    said = lab.run(*private("--baseline", str(file), "--", "scontrol", "show", "config")).out

    assert re.findall(r"PrivateData += (.*)", said) == [hidden]


def test_it_has_the_cpus_asked_for_and_leaves_nothing(lab):
    escaping = f"(setsid env -i {lab.sleep} &); exec {lab.sleep}"
    script = f"""echo $SLURM_CONF; sinfo -ho %c; sbatch -Q -o /dev/null --wrap '{escaping}'
        srun -Q --mem=64G -n 8 id -un; until squeue -ho %T | grep -q RUN; do sleep 0.1; done"""

    outcome = lab.run(*private("--cpus", "9", "--", "sh", "-ec", script), user=lab.user)

    conf, cpus, *users = outcome.out.split()
    assert (cpus, users) == ("9", [lab.user] * 8)
    assert not os.path.exists(conf) and conf != str(lab.conf)
    lab.assert_empty()


def test_an_orphan_goes_with_it_even_after_a_reset_has_restarted_slurmd(lab):
    job = lab.script(f"setsid -w env -i sh -c '{lab.sleep} &' {DETACHED}; : > begun; sleep 600")
    script = f"""{sys.executable} -m pbsreset --strategy wipe
        sbatch -Q -o /dev/null --wrap 'sh {job}'; until [ -e begun ]; do sleep 0.1; done"""

    lab.run(*private("--", "sh", "-ec", script), user=lab.user)

    lab.assert_empty()


@pytest.mark.needs("two_users")
def test_another_user_cannot_submit_to_it(lab):
    told, proof = lab.scratch / "conf", lab.scratch / "proof"
    command = private("--", "sh", "-c", f"echo $SLURM_CONF > {told}; read word; squeue -htall")
    with lab.spawn(*command, user=lab.user, stdout=subprocess.PIPE) as owner:
        conf = wait_until(lambda: told.exists() and told.read_text().strip(), "it to start")
        with open(conf) as file:
            lines = [line for line in file if not line.startswith("Auth")]
        # With its own munged, with the machine's, and with no credential.
        for file in (
            conf,
            *(lab.script("".join([*lines, one])) for one in ("", "AuthType=auth/none")),
        ):
            outcome = lab.run(
                *("sbatch", "--wrap", f"touch {proof}"),
                user=lab.other_user,
                environment={"SLURM_CONF": str(file)},
                check=False,
            )
            assert outcome.code == 1, outcome
        listed = owner.communicate(b"\n")[0]

    assert (listed, owner.returncode, proof.exists()) == (b"", 0, False)


def test_each_pytest_worker_has_one_from_before_it_imports_the_tests(lab):
    ini = "pbsreset=true\npbsreset_private=true\npbsreset_scheduler=slurm\npbsreset_private_cpus=7"
    (lab.scratch / "pytest.ini").write_text(f"[pytest]\n{ini}")
    (lab.scratch / "test_it.py").write_text(_SUITE)

    outcome = lab.run(
        sys.executable, "-m", "pytest", "-n2", "test_it.py", user=lab.user, check=False
    )

    assert "1 failed, 3 passed" in outcome.out, outcome
    assert "pbsreset: log/slurmctld.log" in outcome.out
    assert "_slurm_rpc_submit_batch_job" in outcome.out and "select/cons_tres" not in outcome.out


def test_a_fixture_cannot_point_a_private_runs_resets_at_the_machines(lab):
    lab.start(user=lab.user)
    jobs = lab.jobs()
    ini = "pbsreset=true\npbsreset_private=true\npbsreset_scheduler=slurm"
    (lab.scratch / "pytest.ini").write_text(f"[pytest]\n{ini}")
    astray = f"import os\nos.environ['SLURM_CONF'] = {str(lab.conf)!r}\ndef test_it(): pass"
    (lab.scratch / "test_it.py").write_text(astray)

    outcome = lab.run(sys.executable, "-m", "pytest", "test_it.py", check=False)

    assert "is not the private scheduler" in outcome.out and lab.jobs() == jobs


_CRASH_ON_ANOTHER = """
import os, pytest
from pbsreset.testing import PrivateScheduler

@pytest.fixture(scope="session", autouse=True)
def another():
    with PrivateScheduler("slurm"):
        yield

def test_it(clean_pbs):
    os._exit(1)
"""


@pytest.mark.parametrize("scope", ["all", pytest.param("own", marks=pytest.mark.long)])
def test_a_worker_that_crashes_on_another_scheduler_costs_the_machines_no_job(lab, scope):
    lab.start(user=getpass.getuser())
    jobs = lab.jobs()
    (lab.scratch / "pytest.ini").write_text(f"[pytest]\npbsreset_scope={scope}")
    (lab.scratch / "test_it.py").write_text(_CRASH_ON_ANOTHER)

    outcome = lab.run(sys.executable, "-m", "pytest", "-n1", "test_it.py", check=False)

    assert "had chosen another scheduler" in outcome.out and lab.jobs() == jobs


def test_the_last_hook_of_a_private_run_does_not_reach_the_machines(lab):
    ini = "pbsreset=true\npbsreset_private=true\npbsreset_scheduler=slurm"
    hook = "import os\ndef pytest_unconfigure(): print('then', os.environ['SLURM_CONF'])"
    (lab.scratch / "pytest.ini").write_text(f"[pytest]\n{ini}")
    (lab.scratch / "conftest.py").write_text(hook)
    (lab.scratch / "test_it.py").write_text("def test_it(): pass")

    seen = lab.run(sys.executable, "-m", "pytest", "test_it.py").out.splitlines()[-1]

    assert seen.startswith("then /") and seen != f"then {lab.conf}"


def test_the_own_scope_stays_with_the_scheduler_that_it_began_with(lab, monkeypatch):
    lab.start(user=getpass.getuser())
    jobs = lab.jobs()
    with PrivateScheduler("slurm"), CleanPbs(scope="own") as clean, monkeypatch.context() as patch:
        patch.setenv("SLURM_CONF", str(lab.conf))
        with pytest.raises(Refused, match="that the run began with"):
            clean.reset()
    assert lab.jobs() == jobs


def test_it_rejects_a_job_that_can_never_run(lab):
    outcome = lab.run(*private("--", "sbatch", "-N2", "--wrap", "true"), user=lab.user, check=False)

    assert outcome.code == 1 and "submission failed" in outcome.err, outcome


def test_anothers_baseline_never_leads_it_to_the_others_files(lab):
    file, theirs = lab.scratch / "exported", lab.scratch / "sched.log"
    theirs.write_text("theirs")
    lab.configure("MinJobAge=77")
    lab.run(*lab.command("baseline", "save", "theirs"))
    lab.undo.callback(lab.run, *lab.command("baseline", "delete", "theirs"))
    lab.run(*lab.command("baseline", "export", "theirs", str(file)))
    command = private("--baseline", str(file), "--", "scontrol", "show", "config")
    assert "= 77 sec" in lab.run(*command).out

    file.write_text(file.read_text().replace("MinJobAge=77", f"JobCompLoc={theirs}"))
    assert str(theirs) not in lab.run(*command).out
    importing = [sys.executable, "-m", "pbsreset", "baseline", "import", "theirs", str(file)]
    outcome = lab.run(*private("--", *importing), check=False)

    assert outcome.code == 3 and f"'JobCompLoc={theirs}'" in outcome.err, outcome
    assert theirs.read_text() == "theirs"
