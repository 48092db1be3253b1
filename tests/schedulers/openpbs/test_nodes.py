"""The nodes are as they were after a reset, whatever a killed hook or a restart does to them."""

import os
import re
import signal
from subprocess import DEVNULL

import pytest

import pbsreset
from pbsreset.core.journal import Journal
from pbsreset.schedulers.openpbs import jobs
from pbsreset.testing.contract.lab import wait_until
from tests.faults.test_interruptions import SIGNAL_AT_STEP
from tests.schedulers.openpbs.test_purge import PURGE, choice, submit_a_huge_array

pytestmark = pytest.mark.real("openpbs")

_LINGER = "import time\nopen('{}', 'w').close()\ntime.sleep(300)\n"
_MEDDLE = """import pbs
own = pbs.event().vnode_list[pbs.get_local_nodename()]
own.resources_available["ncpus"], own.state = 77, pbs.ND_OFFLINE
"""
_ADD_A_VNODE = """import pbs
pbs.event().vnode_list["extra"] = pbs.vnode("extra")
pbs.event().vnode_list["extra"].resources_available["ncpus"] = 1
"""


@pytest.fixture(autouse=True)
def _files_are_read(lab):
    lab.have_files_read()


def nodes(lab):
    lines = lab.pbs("pbsnodes", "-av").out.splitlines()
    return [line for line in lines if not re.search("last_|jobs =|resources_assigned", line)]


def force_with_new_moms(monkeypatch):
    """Run fast-kill as it goes about a great many running jobs."""
    monkeypatch.setattr(jobs, "_MOM_RESTART_FROM", 1)
    return pbsreset.reset("fast-kill", scheduler="openpbs")


@pytest.mark.parametrize(
    "event", ["execjob_begin", pytest.param("execjob_prologue", marks=pytest.mark.long)]
)
def test_a_killed_hook_leaves_its_node_as_it_was(lab, event):
    flag = lab.scratch / "lingering"
    lab.hook("linger", event, _LINGER.format(flag), fail_action="offline_vnodes", alarm=400)
    lab.undo.callback(lab.pbs, "pbsnodes", "-r", "-C", "", lab.node)

    def enter_the_hook():
        flag.unlink(missing_ok=True)
        lab.submit()
        wait_until(flag.exists, "the hook to run")

    before = nodes(lab)
    enter_the_hook()
    lab.reset("--strategy", "fast-kill")
    assert nodes(lab) == before

    # The run after one that was killed finds the node in the journal.
    lab.pbs("pbsnodes", "-C", "mine", lab.node)
    before = nodes(lab)
    enter_the_hook()
    python, _, _, *words = lab.command("--strategy", "fast-kill")
    killed = (python, "-c", SIGNAL_AT_STEP, int(signal.SIGKILL), "resume scheduling", *words)
    assert lab.run(*killed, check=False).code == -signal.SIGKILL
    lab.reset()
    assert nodes(lab) == before

    # One that was offline stays so, and a hook counts even if it was disabled in mid-run.
    enter_the_hook()
    lab.qmgr("set hook linger enabled=false")
    lab.pbs("pbsnodes", "-o", lab.node)
    before = nodes(lab)
    lab.reset("--strategy", "fast-kill")
    assert nodes(lab) == before


@pytest.mark.parametrize("route", ["purge", pytest.param("new MoMs", marks=pytest.mark.long)])
def test_what_a_restart_changes_is_put_back_and_named(lab, monkeypatch, route):
    lab.qmgr(f"unset node {lab.node} resv_enable", f"set node {lab.node} resv_enable=True")
    lab.undo.callback(lab.pbs, "pbsnodes", "-r", lab.node)
    lab.hook("meddle", "exechost_startup", _MEDDLE)
    before = nodes(lab)
    lab.start()

    if route == "purge":
        warnings = lab.reset(*PURGE)["warnings"]
    else:
        warnings = force_with_new_moms(monkeypatch).warnings

    assert nodes(lab) == before
    assert f"{lab.node} resources_available.ncpus" in warnings[-1]
    assert f"{lab.node} state" in warnings[-1]


@pytest.mark.long
def test_what_was_set_after_a_killed_purge_stays(lab):
    lab.undo.callback(lab.pbs, "pbsnodes", "-r", "-C", "", lab.node)
    lab.submit(state="held")
    python, _, _, *words = lab.command(*PURGE)
    killed = (python, "-c", SIGNAL_AT_STEP, int(signal.SIGKILL), "resume scheduling", *words)
    assert lab.run(*killed, check=False).code == -signal.SIGKILL
    lab.pbs("pbsnodes", "-o", "-C", "bad disk", lab.node)

    assert f"{lab.node} state is offline" in lab.reset()["warnings"][-1]
    assert {"     state = offline", "     comment = bad disk"} <= set(nodes(lab))


@pytest.mark.parametrize("text", ["[1]", "{", '{"node": 1}'])
def test_a_damaged_record_of_the_nodes_stops_no_reset(lab, text):
    journal = Journal.open(lab.home)
    journal.path.parent.mkdir(mode=0o700, exist_ok=True)
    journal.settings["nodes"] = dict.fromkeys(["before a restart", "before hooks are killed"], text)
    journal.save()

    assert "is damaged" in lab.reset()["warnings"][0]
    assert lab.reset()["warnings"] == []


@pytest.mark.long
@pytest.mark.parametrize("strategy", ["restore", "wipe"])
def test_a_cold_route_ends_a_qsub_that_waits_for_its_job(lab, strategy):
    lab.reset("baseline", "save", "saved")
    lab.undo.callback(lab.reset, "baseline", "delete", "saved")
    lab.undo.callback(lab.reset, "--baseline", "saved")
    words = [lab.bin / "qsub", "-h", "-Wblock=true", "--", "/bin/true"]
    client = lab.spawn(*words, user=lab.user, stdin=DEVNULL)
    lab.undo.callback(client.wait)
    lab.undo.callback(client.kill)
    wait_until(lab.jobs, "the job")

    lab.reset("--strategy", strategy, *["--baseline", "saved"] * (strategy == "restore"))

    wait_until(lambda: client.poll() is not None, "the client to end")


def test_a_mom_is_not_restarted_with_a_file_that_it_has_not_read(lab, monkeypatch):
    config, mom = lab.home / "mom_priv/config", lab.daemon_pids()["pbs_mom"]
    text = config.read_text()
    lab.undo.callback(lambda: config.read_text() == text or config.write_text(text))
    monkeypatch.setenv("PBSRESET_STATE_DIR", str(lab.scratch / "state"))
    pbsreset.save_baseline("saved", cold_copy=False, scheduler="openpbs")
    config.write_text(f"{text}$nonsense 1\n")
    lab.start()

    assert str(config) in " ".join(force_with_new_moms(monkeypatch).warnings)
    assert lab.daemon_pids()["pbs_mom"] == mom

    # A return to a baseline has it read the file, and so does anybody's SIGHUP.
    config.write_text(f"{text}$logevent 511\n")
    lock = lab.home / "mom_priv/mom.lock"
    started = lock.stat().st_mtime_ns
    (lab.home / "sched_priv/holidays").chmod(0o600)
    lab.reset("--baseline", "saved")
    submit_a_huge_array(lab)
    assert choice(lab) == "purge"
    # A later time would be taken for a step of the clock, and tie strangers' processes to jobs.
    assert lock.stat().st_mtime_ns == started
    config.write_text(text)
    assert choice(lab) != "purge"

    def is_seen_to_have_read_it():
        os.kill(mom, signal.SIGHUP)
        return choice(lab, environment={"TZ": "JST-9"}) == "purge"

    wait_until(is_seen_to_have_read_it, "the MoM to log its reading")
    # Only purge removes such an array quickly.
    assert lab.reset()["strategy"] == "purge"


@pytest.mark.long
def test_a_vnode_that_only_a_running_mom_knows(lab, monkeypatch):
    monkeypatch.setenv("PBSRESET_STATE_DIR", str(lab.scratch / "state"))
    lab.undo.callback(lab.qmgr, "delete node extra", check=False)
    lab.hook("add", "execjob_begin", _ADD_A_VNODE)
    lab.start()
    wait_until(lambda: "extra" in nodes(lab), "the vnode")
    lab.qmgr("delete hook add")

    assert "vnode extra" in force_with_new_moms(monkeypatch).warnings[0]
    lab.pbsreset("baseline", "save", "saved")
    submit_a_huge_array(lab)
    assert choice(lab) == "qdel"
    assert choice(lab, "--baseline", "saved") in ("qdel", "fast-kill")

    for arguments in (PURGE, ()):
        outcome = lab.pbsreset(*arguments)
        assert outcome.code == 1 and "qmgr -c 'delete node extra'" in outcome.err
        assert "did not pass by itself" not in outcome.err and "time ran out" not in outcome.err
    lab.qmgr("delete node extra")
    lab.reset()


@pytest.mark.long
def test_every_route_leaves_unset_what_the_baseline_has_unset(lab, monkeypatch):
    monkeypatch.setenv("PBSRESET_STATE_DIR", str(lab.scratch / "state"))
    lab.qmgr("unset server node_fail_requeue", "set server node_fail_requeue=310")
    lab.qmgr(f"unset node {lab.node} resv_enable", f"set node {lab.node} resv_enable=True")
    pbsreset.save_baseline("saved", scheduler="openpbs")
    before = lab.configuration()

    for strategy in ("fast-kill", "purge", "restore"):
        lab.qmgr("set server node_fail_requeue=310")
        lab.submit(state="held")
        lab.reset("--strategy", strategy, "--baseline", "saved")
        assert lab.configuration() == before, strategy
