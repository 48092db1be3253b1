"""A unit like OpenPBS's own, of a mock systemctl. No real systemd takes part."""

import os

import psutil
import pytest

import pbsreset
from pbsreset.toolkit.onhost import procfs

pytestmark = pytest.mark.standin

# A unit's daemons are told by the variable IN_UNIT. One that ends unasked makes the unit fail.
_SYSTEMCTL = """#!/bin/sh
cd {folder}
case "$2 $3" in
"show --property=MainPID") echo MainPID=0 ;;
"show --property=ExecStart") echo "ExecStart={{ path={script} ; argv[]={script} start }}" ;;
is-active*) cat state ;;
stop*) kill -0 "$(cat {home}/server_priv/server.lock)" && echo inactive >state ;;
start*) grep -q inactive state && IN_UNIT=1 {init} start && echo active >state ;;
reload-or-restart*) IN_UNIT=1 {init} start ;;
esac
"""


def put_in_a_unit(lab, monkeypatch, script="pbs_init.d"):
    folder = lab.scratch / "systemd"
    folder.mkdir()
    (folder / "state").write_text("active\n")
    init = lab.bin.parent / "libexec/pbs_init.d"
    text = _SYSTEMCTL.format(folder=folder, script=f"/x/{script}", home=lab.home, init=init)
    (folder / "systemctl").write_text(text)
    (folder / "systemctl").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    inside, outside = {"": "/system.slice/pbs.service"}, {"": "/user.slice/session-1.scope"}
    monkeypatch.setattr(
        procfs, "cgroup_paths", lambda pid: outside if pid == os.getpid() else inside
    )


def started_by_the_unit(lab):
    pids = lab.daemon_pids()
    return {name for name in pids if "IN_UNIT" in psutil.Process(pids[name]).environ()}


@pytest.mark.parametrize(
    ("script", "is_its_own"),
    [("pbs_init.d", True), pytest.param("sshd", False, marks=pytest.mark.long)],
)
def test_daemons_are_restarted_through_their_own_unit_only(lab, monkeypatch, script, is_its_own):
    put_in_a_unit(lab, monkeypatch, script)
    lab.submit(state="held")

    pbsreset.reset("purge", scheduler="openpbs")

    assert started_by_the_unit(lab) == (set(lab.daemon_pids()) if is_its_own else set())
    assert (lab.scratch / "systemd/state").read_text() == "active\n"


@pytest.mark.thorough
def test_one_dead_daemon_is_started_in_the_unit_that_has_the_others(scene, monkeypatch):
    lab = scene.lab
    put_in_a_unit(lab, monkeypatch)
    scene.kill("pbs_mom")
    others = lab.daemon_pids()

    pbsreset.reset(scheduler="openpbs")

    assert started_by_the_unit(lab) == {"pbs_mom"}
    assert others.items() < lab.daemon_pids().items()
