"""A stand-in keeps to itself, keeps its state over a restart, and leaves nothing."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pbsreset
from pbsreset.standin import tags
from pbsreset.standin.installation import StandIn
from pbsreset.testing.contract.lab import is_alive, wait_until
from tests.standin.driving import (
    SLEEP,
    aim_at,
    daemons,
    qmgr,
    reset,
    select,
    sleeping,
    start,
    submit,
)

UNTRACEABLE = f"(env -i setsid sleep 60 &); {SLEEP}"


def everything(root):
    return tags.wearers(root, tags.PROGRAM, tags.JOB)


def test_exit_ends_escapees_and_daemons_that_the_product_started(tmp_path, monkeypatch):
    with pytest.raises(ZeroDivisionError), StandIn(tmp_path) as pbs:
        aim_at(pbs, monkeypatch)
        reset("wipe")
        start(pbs, script=UNTRACEABLE, sleepers=2)
        datastore = int((pbs.home / "datastore/postmaster.pid").read_text())
        pids = [*daemons(pbs).values(), datastore, *sleeping(pbs)]
        raise ZeroDivisionError
    assert len(pids) == 7
    assert not any(map(is_alive, pids))
    assert list(tmp_path.iterdir()) == []


def test_it_ends_when_its_directory_goes(pbs):
    start(pbs, script=UNTRACEABLE, sleepers=2)
    shutil.rmtree(pbs.root, ignore_errors=True)
    wait_until(lambda: not everything(pbs.root), "its processes to end")


@pytest.mark.long
def test_it_ends_after_its_lifetime():
    with StandIn(lifetime=2) as pbs:
        assert everything(pbs.root)
        wait_until(lambda: not (everything(pbs.root) or pbs.root.exists()), "it to end")


def test_it_ends_when_its_owner_is_killed(tmp_path):
    program = (
        "import sys; from pbsreset.standin.installation import StandIn\n"
        "with StandIn(sys.argv[1]) as pbs: print(pbs.root, flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program, tmp_path], **pipes) as owner:
        root = Path(owner.stdout.readline().strip())
        assert everything(root)
        owner.kill()
    wait_until(lambda: not (everything(root) or root.exists()), "it to end")


@pytest.mark.long
def test_reset_of_one_spares_another(pbs):
    with StandIn() as other:
        job = start(other)
        start(pbs)
        before = daemons(other), sleeping(other)
        reset("wipe")
        assert (daemons(other), sleeping(other), select(other)) == (*before, [job])
    assert len(daemons(pbs)) == 4


def test_long_path_with_spaces_and_quotes(tmp_path, monkeypatch):
    (parent := tmp_path / ('a "long" $name é' * 8)).mkdir()
    with StandIn(parent) as pbs:
        aim_at(pbs, monkeypatch)
        start(pbs)
        assert reset("fast-kill").processes_killed == 1


def test_jobs_and_settings_outlive_a_restart(pbs):
    running, held = start(pbs), submit(pbs, "-h")
    qmgr(pbs, 'set server comment="a, b"')
    pbs.run("pbs_init.d", "restart")
    assert (select(pbs, "-s", "R"), select(pbs, "-s", "H")) == ([running], [held])
    assert 'set server comment = "a, b"\n' in qmgr(pbs, "print server")
    pbs.run("qdel", running)
    wait_until(lambda: select(pbs) == [held], "the new MoM to end the job")
    assert pbs.job_processes() == []


def test_suspended_job_is_stopped_and_can_be_reset(pbs):
    pbs.run("qsig", "-s", "suspend", job := start(pbs))
    status = Path(f"/proc/{sleeping(pbs)[0]}/status")
    wait_until(lambda: "(stopped)" in status.read_text(), "the job to stop")
    assert select(pbs, "-s", "S") == [job]
    reset("qdel")
    assert (select(pbs), pbs.job_processes()) == ([], [])


@pytest.mark.parametrize("strategy", ["fast-kill", "restore"])
@pytest.mark.long
def test_it_serves_a_baseline(pbs, tmp_path, strategy):
    def configuration():
        printed = qmgr(pbs, "print server", "print hook", "print node", "print sched")
        files = [pbs.home / "sched_priv/sched_config", *pbs.home.glob("server_priv/hooks/*.PY")]
        return sorted(printed.splitlines()), [file.read_text() for file in files]

    (script := tmp_path / "hook.py").write_text("import pbs\n")
    qmgr(pbs, "create hook kept", f"import hook kept application/x-python default {script}")
    qmgr(pbs, "create resource tag type=string", "set server resources_available.tag=007")
    saved = configuration()
    start(pbs)
    pbs.run("pbs_rsub", "-R", "2359", "-D", "60")
    pbsreset.save_baseline("saved", scheduler="openpbs")
    qmgr(pbs, "delete hook kept", "delete resource tag", "create queue extra queue_type=e")
    (pbs.home / "sched_priv/sched_config").write_text("changed\n")
    reset(strategy, baseline="saved", canary=True)
    assert configuration() == saved
    assert (select(pbs), pbs.job_processes(), pbs.run("pbs_rstat", "-f").stdout) == ([], [], "")


@pytest.mark.parametrize("command", [["qsub", "-I"], ["qmgr", "-c", "frobnicate"], ["qsig", "0"]])
def test_what_it_does_not_imitate_is_an_error(pbs, command):
    result = pbs.run(*command, check=False)
    assert result.returncode == 1
    assert result.stderr.startswith(f"{command[0]}: the stand-in does not understand")
