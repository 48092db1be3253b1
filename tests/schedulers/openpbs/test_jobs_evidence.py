"""Which processes count as a job's, and which must survive."""

import psutil
import pytest

from pbsreset.testing.contract.lab import wait_until
from pbsreset.testing.contract.witness import Witness

pytestmark = pytest.mark.openpbs


@pytest.mark.parametrize(
    "strategy", ["qdel", "fast-kill", pytest.param("wipe", marks=pytest.mark.long)]
)
def test_forged_evidence_gets_nobody_killed(lab, strategy):
    witness = Witness(lab, strategy)
    victim = witness.bystander.pid
    forgery = f"x\n    session_id = {victim}\nJob Id: 77.x\n    session_id = {victim}\n"
    (job,) = lab.start(flags=["-v", f"NOTE='{forgery}'"])
    assert f"session_id = {victim}" in lab.pbs("qstat", "-f", "-w").out
    copyist = lab.bystander(environment={"PBS_JOBID": job})

    (suspect,) = lab.own(witness.reset()["suspects"])

    assert copyist.poll() is None
    assert str(copyist.pid) in suspect and job in suspect


def test_another_servers_job_with_the_same_cookie_goes_on(lab):
    """MoMs that start in the same second hand out the same cookies."""
    lab.start()
    cookie = psutil.Process(lab.processes()[0]).environ()["PBS_JOBCOOKIE"]
    twin = lab.bystander(environment={"PBS_JOBID": "0.elsewhere", "PBS_JOBCOOKIE": cookie})

    lab.reset("--strategy", "fast-kill")

    assert twin.poll() is None


def test_a_wrong_cookie_gets_nobody_killed(lab):
    (job,) = lab.start()
    guesser = lab.bystander(environment={"PBS_JOBID": job, "PBS_JOBCOOKIE": "0" * 32})

    report = lab.reset()

    assert guesser.poll() is None
    assert str(guesser.pid) in " ".join(report["suspects"])


@pytest.mark.parametrize("strategy", ["qdel", "fast-kill"])
def test_the_escapee_of_a_force_deleted_job_goes(lab, strategy):
    witness = Witness(lab, strategy)
    escapee = lab.sleeper("job/escapee")
    (job,) = lab.start(f"setsid -w sh -c '{escapee} &'\nexec {lab.sleeper('job/main')}")
    wait_until(lambda: lab.processes("job/main"), "the escape")
    lab.pbs("qdel", "-Wforce", job)
    assert lab.jobs() == [] and lab.processes("job/escapee")

    assert witness.reset()["processes_killed"] >= 1


@pytest.mark.parametrize("strategy", ["qdel", "fast-kill"])
@pytest.mark.thorough
def test_history_goes_and_stays_switched_on(lab, strategy):
    witness = Witness(lab, strategy)
    lab.keep_history()
    lab.wait_for_state(lab.submit("true", count=2), "finished")
    lab.start()

    report = witness.reset()

    assert (report["jobs_removed"], report["history_removed"]) == (1, 2)
