"""A daemon that was restarted runs as it did before, whoever asked for the reset."""

import os
import resource
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from pbsreset.testing.contract.lab import wait_until
from pbsreset.testing.contract.witness import circumstances, everything
from tests.faults.scene import ROUTES
from tests.faults.test_interruptions import interrupt_at

RESTORE = ROUTES["restore"]
FIRST_CPU = min(os.sched_getaffinity(0))
# All that any user can take back: a higher niceness or a lower hard limit would be for good.
ODD_CALLER = f"ulimit -St 100; ulimit -Sn 200; umask 077; trap '' HUP; taskset -cp {FIRST_CPU} $$"


def may_lower_niceness():
    """Whether we have CAP_SYS_NICE, bit 23, which Docker withholds from root."""
    status = Path("/proc/self/status").read_text()
    return bool(int(status.partition("CapEff:")[2].split()[0], 16) >> 23 & 1)


def run_after(lab, preamble, *words, **options):
    script = f'{{ {preamble}; }} >/dev/null; exec "$@"'
    return lab.run("bash", "-c", script, "bash", *words, **{"check": False, **options})


def start_by_hand(scene, preamble, *options):
    """Replaces the scheduler daemon with one that was started in this way."""
    lab = scene.lab
    lab.undo.callback(restart_plainly, scene)
    scene.kill("pbs_sched")
    run_after(lab, preamble, lab.bin.parent / "sbin/pbs_sched", *options, check=True)
    wait_until(lambda: "pbs_sched" in lab.daemon_pids(), "the scheduler")


def restart_plainly(scene):
    if scene.lab.real:
        scene.kill("pbs_sched")
        scene.lab.run(scene.lab.bin.parent / "sbin/pbs_sched")


def test_daemons_keep_their_own_circumstances_and_take_none_of_the_callers(scene):
    lab = scene.lab
    scene.prepare("restore")
    options = ["-t", "1"] if lab.real else []
    start_by_hand(scene, "ulimit -n 777; renice -n 3 $$; export SITE=$'a b\\n\\xff'", *options)
    before, pids = circumstances(lab), lab.daemon_pids()
    caller = ODD_CALLER + "; export CALLER=1" + "; renice -n 7 $$" * may_lower_niceness()

    outcome = run_after(lab, caller, *lab.command(*RESTORE))

    assert outcome.code == 0, outcome
    assert set(lab.daemon_pids().values()).isdisjoint(pids.values())
    for name, now in circumstances(lab).items():
        # Under Docker, the environment of a server that has run a job is hidden.
        assert {key: now[key] for key in before[name]} == before[name]
    scheduler = psutil.Process(scene.pid("pbs_sched"))
    assert b"SITE=a b\n\xff\0" in Path(f"/proc/{scheduler.pid}/environ").read_bytes()
    assert scheduler.rlimit(resource.RLIMIT_NOFILE) == (777, 777)
    assert not lab.real or scheduler.cmdline()[1:] == options
    seen = lab.scratch / "seen"
    lab.submit(f"echo $(ulimit -t) $(nproc) $(nice) $CALLER > {seen}.new; mv {seen}.new {seen}")
    wait_until(seen.exists, "a job to run")
    assert seen.read_text().split()[::2] == ["unlimited", str(before["pbs_mom"]["nice"])]


@pytest.mark.standin
def test_the_next_run_starts_them_as_they_were_before_a_run_that_was_killed(scene):
    lab = scene.lab
    scene.prepare("restore")
    start_by_hand(scene, "ulimit -n 777; export SITE=1")
    before = circumstances(lab)
    interrupt_at(scene, "restore", signal.SIGKILL, "archive the logs")
    assert lab.daemon_pids() == {}

    assert run_after(lab, ODD_CALLER, *lab.command()).code == 0

    assert circumstances(lab) == before
    scene.assert_reached()


@pytest.mark.thorough
def test_a_caller_who_cannot_give_a_limit_back_is_refused(scene):
    lab = scene.lab
    if os.geteuid() == 0 and not shutil.which("setpriv"):
        pytest.skip("needs setpriv")
    scene.prepare("restore")
    lab.start()
    before = everything(lab)
    powerless = ["setpriv", "--bounding-set=-sys_resource"] if os.geteuid() == 0 else []

    outcome = run_after(lab, "ulimit -t 100", *powerless, *lab.command(*RESTORE))

    assert outcome.code == 3 and "max cpu time would be 100, not unlimited" in outcome.err
    assert everything(lab) == before


@pytest.mark.standin
def test_a_daemon_that_was_found_dead_is_started_like_the_others(scene):
    lab = scene.lab
    before = circumstances(lab)["pbs_mom"]
    scene.kill("pbs_mom")

    outcome = run_after(lab, ODD_CALLER + "; export CALLER=1", *lab.command())

    assert outcome.code == 0, outcome
    after = circumstances(lab)["pbs_mom"]
    for attribute in ("nice", "cpus", "user"):
        assert after[attribute] == before[attribute]
    assert after["limits"]["max cpu time"] == before["limits"]["max cpu time"]
    assert "CALLER" not in after["environment"]


@pytest.mark.standin
@pytest.mark.thorough
def test_with_no_daemon_to_go_by_they_take_nothing_of_the_callers(scene):
    lab = scene.lab
    scene.kill(*lab.daemon_pids())

    assert run_after(lab, ODD_CALLER, *lab.command()).code == 0

    for found in circumstances(lab).values():
        assert found["limits"]["max open files"][0] != 200
        assert found["limits"]["max cpu time"][0] != 100


@pytest.mark.long
def test_a_server_that_is_restarted_for_its_dead_datastore_keeps_its_own(scene):
    lab = scene.lab
    psutil.Process(scene.pid("pbs_server")).rlimit(resource.RLIMIT_MSGQUEUE, (4321, 4321))
    before = circumstances(lab)["pbs_server"]
    # Freeze it, or it might end by itself before the reset has seen it.
    scene.freeze("pbs_server")
    scene.kill("datastore")

    lab.reset()

    assert circumstances(lab)["pbs_server"]["limits"] == before["limits"]
