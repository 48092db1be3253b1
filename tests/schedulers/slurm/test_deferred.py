"""A reset sets off nothing that was waiting for a job to end."""

import pytest

from pbsreset.testing.contract.lab import wait_until

pytestmark = pytest.mark.real("slurm")
LONG = pytest.mark.long


@pytest.fixture
def note(lab):
    """The file that the reboot and power-down programs make, in place of their work."""
    folder = lab.scratch / "notes"
    folder.mkdir()
    folder.chmod(0o777)
    (lab.scratch / "state").mkdir(mode=0o700)
    lab.environment["PBSRESET_STATE_DIR"] = str(lab.scratch / "state")
    program = lab.write("leave-note", f"#!/bin/sh\ntouch {folder}/ran\n", 0o755)
    lab.configure(
        f"RebootProgram={program}\nSuspendProgram={program}\n"
        "ResumeProgram=/bin/true\nSuspendTime=1000"
    )
    return folder / "ran"


def order(lab, action):
    if action.startswith("reboot"):
        lab.scontrol(*action.split(), lab.node)
    else:
        lab.scontrol("update", f"nodename={lab.node}", f"state={action}")


@pytest.mark.parametrize(
    ("action", "words"),
    [
        ("reboot ASAP", "--baseline b"),
        ("power_down_asap", "--strategy qdel"),
        pytest.param("reboot", "--strategy qdel", marks=LONG),
        pytest.param("reboot", "--baseline b", marks=LONG),
        pytest.param("reboot ASAP", "--strategy fast-kill", marks=LONG),
        pytest.param("reboot ASAP", "--strategy purge", marks=LONG),
        pytest.param("reboot ASAP", "--strategy wipe", marks=LONG),
        pytest.param("reboot ASAP", "--user {user}", marks=LONG),
        pytest.param("power_down", "--strategy purge", marks=LONG),
        pytest.param("power_down", "--strategy fast-kill --baseline b", marks=LONG),
        pytest.param("power_down_asap", "--strategy restore --baseline b", marks=LONG),
    ],
)
def test_what_waits_for_a_job_is_called_off(lab, note, action, words):
    lab.reset("baseline", "save", "b")
    lab.start()
    order(lab, action)

    lab.reset(*words.format(user=lab.user).split())

    wait_until(lambda: lab.node_state() == "idle", "the node to be idle, with nothing pending")
    lab.assert_runs_a_job()
    assert not note.exists()


def test_a_power_down_that_cannot_be_called_off_stops_the_reset(lab, note):
    lab.start()
    order(lab, "power_down")

    outcome = lab.pbsreset("--user", lab.user)

    assert outcome.code == 3 and "will be powered down" in outcome.err
    assert [job.state for job in lab.jobs()] == ["running"]
