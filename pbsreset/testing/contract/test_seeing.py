"""What is hard to see is found another way, or named. It is never taken for nothing."""

import sys

import psutil
import pytest

from pbsreset.testing.contract.hiding import (
    DETACHED,
    as_in_docker,
    finished_jobs_orphan,
    is_named,
    jobs_left,
    may_look_into_any_process,
)
from pbsreset.testing.contract.lab import LIFETIME_SECONDS, is_alive, wait_until
from pbsreset.testing.contract.witness import LIVE

# prctl 4 sets whether a process is dumpable. ssh-agent and gpg-agent switch that off.
_UNDUMPABLE = (
    "import ctypes, pathlib, sys, time; ctypes.CDLL(None).prctl(4, 0); "
    f"pathlib.Path(sys.argv[1]).touch(); time.sleep({LIFETIME_SECONDS})"
)


@pytest.mark.needs("escapees", "two_users")
@pytest.mark.parametrize("strategy", LIVE)
def test_an_escapee_goes_under_dockers_capabilities(lab, strategy):
    daemons, bystander = lab.daemon_pids(), lab.bystander()
    lab.start(f"(setsid {lab.sleeper('job/escapee')} {DETACHED} &); exec {lab.sleep}")
    wait_until(lambda: lab.processes("job/escapee"), "the escape")

    outcome = as_in_docker(lab, "--strategy", strategy)

    assert outcome.code == 0, outcome
    assert (lab.processes(), lab.leftovers(), jobs_left(lab, outcome)) == ([], [], [])
    assert (lab.daemon_pids(), outcome.json["repaired"], bystander.poll()) == (daemons, [], None)


@pytest.mark.needs("escapees")
def test_an_orphan_with_no_tie_is_reported_and_other_processes_are_not(lab):
    # Keep more than a second from this test's job and the last one's, since logs have whole ones.
    lab.run("sleep", "1.1")
    lab.run("setsid", "-f", *lab.sleeper("earlier").split(), user=lab.user)
    (earlier,) = wait_until(lambda: lab.processes("earlier"), "an orphan from before the job")
    lab.run("sleep", "1.1")
    orphan = lab.sleeper("job/orphan")
    lab.start(f"setsid -w env -i sh -c '{orphan} &' {DETACHED}; exec {lab.sleeper('job/main')}")
    wait_until(lambda: lab.processes("job/main") and lab.processes("job/orphan"), "the orphan")
    (pid,), bystander = lab.processes("job/orphan"), lab.bystander()

    suspects = lab.reset()["suspects"]

    assert not is_alive(pid) or is_named(pid, suspects)
    assert is_alive(earlier) and not is_named(earlier, suspects)
    assert bystander.poll() is None and not is_named(bystander.pid, suspects)


@pytest.mark.needs("survivors")
@pytest.mark.thorough
def test_a_finished_jobs_orphan_with_no_tie_is_reported(lab):
    pid = finished_jobs_orphan(lab, "env -i")

    suspects = lab.reset()["suspects"]

    assert not is_alive(pid) or is_named(pid, suspects)


@pytest.mark.needs("survivors")
@pytest.mark.parametrize("zone", ["JST-9", pytest.param("NST3:30", marks=pytest.mark.long)])
def test_the_callers_time_zone_hides_no_orphan(lab, zone):
    finished_jobs_orphan(lab)

    lab.reset(environment={"TZ": zone})

    lab.assert_empty()


@pytest.mark.needs("escapees")
@pytest.mark.thorough
def test_an_orphan_that_cannot_be_looked_into_goes_or_fails_the_reset(lab):
    if lab.run(sys.executable, "-c", "import ctypes", user=lab.user, check=False).code:
        pytest.skip(f"{lab.user} cannot run this Python")
    ready = lab.scratch / "ready"
    unreadable = lab.script(
        f'exec {sys.executable} -c "{_UNDUMPABLE}" {ready} {lab.tag}unreadable/'
    )
    lab.start(f"setsid -w sh -c 'sh {unreadable} &' {DETACHED}; exec {lab.sleeper('job/main')}")
    wait_until(lambda: ready.exists() and lab.processes("job/main"), "the orphan")
    (pid,) = lab.processes("job/unreadable")

    outcome = as_in_docker(lab)

    assert jobs_left(lab, outcome) == [] and lab.processes("job/main") == []
    if is_alive(pid):
        assert outcome.code == 1 and is_named(pid, [outcome.json["error"]]), outcome
        lab.kill_processes(f"{lab.tag}unreadable/")
        outcome = as_in_docker(lab)
    assert outcome.code == 0, outcome


@pytest.mark.needs("wipe", "two_users")
@pytest.mark.long
def test_a_wipe_under_dockers_capabilities_leaves_no_old_daemon(lab):
    lab.start()
    daemons = lab.daemon_pids()
    # Kill the oldest, whose children then have no parent to be known by.
    min(map(psutil.Process, daemons.values()), key=psutil.Process.create_time).kill()

    outcome = as_in_docker(lab, "--strategy", "wipe")

    if outcome.code == 3 and may_look_into_any_process():
        lab.reset()
        pytest.skip("these daemons have more than Docker's capabilities, so the wipe was refused")
    assert outcome.code == 0, outcome
    assert [name for name, pid in daemons.items() if is_alive(pid)] == []
    assert lab.daemon_pids().keys() == daemons.keys()
    lab.assert_empty()
