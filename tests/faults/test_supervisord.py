"""Daemons that a real supervisord owns are stopped and started through it."""

import signal

import psutil
import pytest

from pbsreset.testing.contract.lab import wait_until
from pbsreset.testing.contract.witness import everything
from tests.faults.scene import ROUTES
from tests.faults.test_interruptions import interrupt_at
from tests.labs.supervisord import Supervisord

pytestmark = pytest.mark.real("openpbs")


def supervised(scene, reachable=True):
    lab, sbin = scene.lab, scene.lab.bin.parent / "sbin"
    scene.prepare("restore")
    lab.undo.callback(lab.start_daemons)
    scene.kill("pbs_mom", "pbs_sched")
    programs = {name: f"{sbin}/{name} -N" for name in ("pbs_mom", "pbs_sched")}
    boss = Supervisord(lab, programs, reachable)
    wait_until(lambda: programs.keys() <= lab.daemon_pids().keys(), "the supervised daemons")
    wait_until(lambda: lab.pbsreset("status").code == 0, "the server to hear from them")
    return boss


def assert_owned(scene, boss, starts):
    for name in ("pbs_mom", "pbs_sched"):
        assert psutil.Process(scene.pid(name)).ppid() == boss.pid
        assert boss.starts(name) == starts[name]


def test_a_restore_goes_through_supervisord(scene):
    boss = supervised(scene)
    scene.load("restore")

    scene.lab.reset(*ROUTES["restore"])

    assert_owned(scene, boss, {"pbs_mom": 2, "pbs_sched": 2})
    scene.assert_reached()
    scene.lab.assert_runs_a_job()


@pytest.mark.long
def test_the_run_after_one_that_was_killed_goes_through_supervisord(scene):
    boss = supervised(scene)
    interrupt_at(scene, "restore", signal.SIGKILL, "archive the logs")

    scene.lab.reset()

    assert_owned(scene, boss, {"pbs_mom": 2, "pbs_sched": 2})


@pytest.mark.long
def test_a_program_that_was_found_stopped_is_started_through_supervisord(scene):
    boss = supervised(scene)
    boss.control("stop", "pbs_mom")

    scene.lab.reset()

    assert_owned(scene, boss, {"pbs_mom": 2, "pbs_sched": 1})


@pytest.mark.long
def test_a_supervisord_that_takes_no_orders_is_a_reason_to_refuse(scene):
    lab = scene.lab
    supervised(scene, reachable=False)
    lab.start()
    before = everything(lab)

    outcome = lab.pbsreset(*ROUTES["restore"])

    assert outcome.code == 3 and "[unix_http_server]" in outcome.err
    assert everything(lab) == before
