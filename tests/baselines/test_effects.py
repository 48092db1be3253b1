"""That the daemons act on a baseline, which equal files and attributes do not prove."""

import os
import re

import psutil
import pytest

from pbsreset.plugin.model import EndState, Request
from pbsreset.testing.contract.lab import wait_until
from pbsreset.testing.jobs import remove_chosen

pytestmark = pytest.mark.real("openpbs")


def log_of(site, folder):
    return "".join(file.read_text(errors="replace") for file in (site.home / folder).glob("[0-9]*"))


def test_a_removed_mom_option_loses_its_effect_without_a_restart(site):
    site.save()
    site.append("mom_priv/config", "$logevent 0\n$reject_root_scripts true\n")
    site.hang_up("pbs_mom")
    daemons = site.lab.daemon_pids()
    site.reset()
    assert site.lab.daemon_pids() == daemons
    (job,) = site.lab.start()
    assert f"{job};Started" in log_of(site, "mom_logs")


def test_the_scheduler_forgets_an_edit_and_keeps_the_saved_usage(site):
    lab = site.lab
    site.append("sched_priv/resource_group", "alice 11 root 10\nbob 12 root 10\n")
    site.append("sched_priv/sched_config", "fair_share: true ALL\n")
    lab.pbs("../sbin/pbsfs", "-s", "alice", "500")
    site.save()
    lab.pbs("../sbin/pbsfs", "-s", "bob", "900")
    site.append("sched_priv/dedicated_time", "01/01/2020 00:00 01/01/2037 00:00\n")
    site.hang_up("pbs_sched")
    lab.submit()
    wait_until(lambda: "edicated" in lab.pbs("qstat", "-f").out, "dedicated time to begin")
    site.reset()
    file = site.home / "sched_priv/usage"
    ours = file.stat().st_mtime_ns

    def rewritten():
        site.qmgr("set server scheduling=True")
        return file.stat().st_mtime_ns != ours

    lab.start()
    wait_until(rewritten, "the scheduler to write the usage that it holds")
    assert site.usage() == [("TREEROOT", "501"), ("alice", "500")]


def test_a_nodes_values_are_the_moms_again(site):
    lab, cpus = site.lab, re.search(r"available.ncpus = (\d+)", site.node())[1]
    site.save()
    site.qmgr(f"set node {lab.node} resources_available.ncpus=1,resources_available.mem=1gb")
    site.reset()
    lab.start(count=min(int(cpus), 2), flags=["-l", "ncpus=1"])
    site.reset()
    lines = [f"{lab.node}: resources_available.{one}" for one in ("ncpus = 77", "mem = 77gb")]
    site.define_vnodes("later", *lines)
    assert "ncpus = 77" in site.node() and "mem = 77gb" in site.node()


def test_defined_vnodes_come_and_go(site):
    site.save("plain")
    plain = site.shown()
    site.qmgr("create resource shared type=long,flag=nh")
    site.define_vnodes(
        "two",
        "v[0]: resources_available.shared = 4",
        "v[0]: sharing = default_excl",
        "v[1]: resources_available.shared = @v[0]",
    )
    site.save()
    saved = site.shown()
    assert "shared = @v[0]" in site.node("v[1]")
    site.reset(name="plain")
    site.assert_shows(plain)
    site.reset()
    site.assert_shows(saved)
    assert "sharing = default_excl" in site.node("v[0]")


def test_jobs_run_where_they_did_after_a_vnode_has_lost_its_place(site):
    lab = site.lab

    def vnode_of_a_job():
        (job,) = lab.start(flags=["-l", "ncpus=1"])
        return re.search(r"exec_vnode = \(([^:]+)", lab.pbs("qstat", "-f", job).out)[1]

    site.define_vnodes("three", *(f"v[{one}]: resources_available.ncpus = 1" for one in range(3)))
    site.qmgr(f"set node {lab.node} resources_available.ncpus=0")
    site.save()
    saved, first = site.shown(), vnode_of_a_job()
    lab.reset()
    site.qmgr(f"delete node {first}")
    site.restart_mom()
    wait_until(lambda: "state = free" in site.node(first), "the vnode")
    assert vnode_of_a_job() != first

    assert f"node {first}: listed after node v[" in " ".join(site.reset().drift)

    site.assert_shows(saved)
    assert vnode_of_a_job() == first


@pytest.mark.long
def test_the_order_of_many_vnodes_outlasts_restarts_of_the_server(site):
    site.define_vnodes("many", *(f"v[{one}]: resources_available.ncpus = 1" for one in range(30)))
    site.qmgr(*(f"set node v[{one}] comment=x" for one in (17, 3, 25, 9)))
    site.save(copy=True)
    saved = site.shown()

    for strategy in ("qdel", "restore"):
        site.append("pbs_environment", "ADDED=yes\n")
        site.reset(strategy)
        site.assert_shows(saved)


def test_jobs_start_in_the_order_that_they_did_after_a_queue_was_deleted(site):
    lab = site.lab
    for queue in ("early", "late"):
        site.qmgr(f"create queue {queue} queue_type=e,enabled=t,started=t")
    site.qmgr(f"set node {lab.node} resources_available.ncpus=1", "set server scheduling=False")
    site.save()
    site.qmgr("delete queue early")
    site.reset()

    _, early = (lab.submit(flags=["-q", queue, "-l", "ncpus=1"])[0] for queue in ("late", "early"))
    site.qmgr("set server scheduling=True")

    wait_until(lambda: lab.count("running"), "a job to start")
    assert [job.id for job in lab.jobs() if job.state == "running"] == [early]


def test_a_deleted_queue_comes_back_while_a_later_one_has_a_job_that_stays(site):
    lab = site.lab
    for queue in ("early", "late"):
        site.qmgr(f"create queue {queue} queue_type=e,enabled=t")
    site.save()
    saved, pilot = site.shown(), lab.submit(flags=["-q", "late", "-N", "pilot"])
    site.qmgr("delete queue early")
    request = Request(end_state=EndState.BASELINE, baseline="saved", scheduler="openpbs")

    remove_chosen(request, None, session_jobs=["pilot"])

    assert site.shown()["qmgr"] == saved["qmgr"]
    assert [job.id for job in lab.jobs()] == pilot
    site.reset()
    site.assert_shows(saved)


def test_vnodes_that_are_defined_right_after_a_reset_appear(site):
    site.save()
    for name in ("first", "second"):
        site.define_vnodes(name, f"{name}[0]: resources_available.ncpus = 1")
        wait_until(lambda: site.node(f"{name}[0]"), "the vnode", 10)  # noqa: B023
        site.reset()


def test_a_second_scheduler_comes_and_goes(site):
    lab = site.lab
    site.save("plain")
    site.add_scheduler("second", "p")
    site.qmgr("set queue workq partition=p", f"set node {lab.node} partition=p")
    site.save()
    site.reset(name="plain")
    assert not site.further_schedulers() and not (site.home / "sched_priv_second").exists()
    site.reset()
    (job,) = lab.start()
    wait_until(lambda: f"{job};Job run" in log_of(site, "sched_logs_second"), "its log line")


def test_a_moms_hook_is_gone_or_back_when_the_reset_returns(site):
    site.save("plain")
    site.lab.hook("marks", "execjob_begin", f"open('{site.lab.scratch}/ran', 'w')\n")
    site.save()
    site.reset(name="plain")
    assert list(site.home.glob("*_priv/hooks/marks.*")) == []
    site.reset()
    assert (site.home / "mom_priv/hooks/marks.PY").exists()
    site.lab.start()
    assert (site.lab.scratch / "ran").exists()


def test_daemons_restart_for_their_environment_and_defaults_are_no_drift(site):
    site.qmgr("unset server resend_term_delay", "unset server node_fail_requeue")
    site.save()
    site.append("pbs_environment", "ADDED=yes\n")
    site.restart_mom()
    server = psutil.Process(site.lab.daemon_pids()["pbs_server"])
    site.reset()
    assert not server.is_running() or server.status() == psutil.STATUS_ZOMBIE
    assert site.diff() == []
    proof = site.lab.scratch / "environment"
    site.lab.submit(f"env > {proof}.new; mv {proof}.new {proof}")
    wait_until(lambda: os.path.exists(proof), "the job")
    assert "ADDED" not in proof.read_text()


@pytest.mark.real("openpbs")
def test_a_frozen_second_scheduler_is_named_and_woken(site, lab):
    site.add_scheduler("second", "part")
    second = wait_until(site.further_schedulers, "the scheduler")["second"]
    second.suspend()

    status = lab.pbsreset("status")
    report = lab.reset()

    assert status.code == 1 and "pbs_sched second: frozen" in status.out
    assert "woke pbs_sched second" in " ".join(report["repaired"])
    assert second.status() != "stopped"


@pytest.mark.parametrize("stale_in_baseline", [False, True])
@pytest.mark.parametrize(
    ("agreeing", "stale"),
    [
        ("set server scheduling=False", ["unset server scheduling"]),
        ("set server scheduling=True", ["set server scheduling=False", "unset sched scheduling"]),
        ("set sched job_run_wait=execjob_hook", ["unset sched throughput_mode"]),
        (
            "set sched job_run_wait=runjob_hook",
            ["set sched job_run_wait=execjob_hook", "unset sched job_run_wait"],
        ),
    ],
)
def test_an_attribute_that_no_longer_mirrors_another_is_drift(
    site, agreeing, stale, stale_in_baseline
):
    site.qmgr(agreeing, *(stale if stale_in_baseline else []))
    site.save()
    saved = site.shown()
    assert site.diff() == []
    site.qmgr(*([agreeing] if stale_in_baseline else stale))

    assert len(site.reset().drift) == 1

    site.assert_shows(saved)


@pytest.mark.parametrize("unset", ["server", "sched"])
def test_a_reset_that_preserves_state_keeps_a_stale_scheduling_switch(site, lab, unset):
    site.qmgr("set server scheduling=False", f"unset {unset} scheduling")
    site.save()
    saved = site.shown()
    lab.submit(state="held")

    lab.reset()

    lab.assert_empty()
    site.assert_shows(saved)
    assert site.diff() == []
