"""A test edits a file, has its daemon read it, and puts the file back without telling the daemon.

The files then equal the baseline's, but the daemon still acts on the edit.
"""

import os
import signal

import pytest

from pbsreset.testing.contract.lab import wait_until


@pytest.fixture(autouse=True)
def _saved(lab, monkeypatch):
    monkeypatch.setitem(lab.environment, "PBSRESET_STATE_DIR", str(lab.scratch / "state"))
    lab.reset("baseline", "save", "site")


def edit_and_put_back(file, line, reload, has_taken_effect):
    original = file.read_text()
    file.write_text(f"{original}{line}\n")
    try:
        reload()
        wait_until(has_taken_effect, "the daemon to act on the edit")
    finally:
        file.write_text(original)


def assert_drift_is_undone(lab, name):
    assert name in " ".join(lab.pbsreset("baseline", "diff", "site", "--json").json["drift"])
    lab.reset("--baseline", "site")
    assert lab.reset("baseline", "diff", "site")["drift"] == []


def hang_up(lab, daemon):
    os.kill(lab.daemon_pids()[daemon], signal.SIGHUP)


@pytest.mark.real("openpbs")
def test_openpbss_scheduler_forgets_the_edit(lab):
    edit_and_put_back(
        lab.home / "sched_priv/dedicated_time",
        "01/01/2020 00:00 01/01/2037 00:00",
        lambda: hang_up(lab, "pbs_sched"),
        lambda: lab.submit() and "edicated" in lab.pbs("qstat", "-f").out,
    )
    assert_drift_is_undone(lab, "dedicated_time")
    lab.assert_runs_a_job()


@pytest.mark.real("openpbs")
def test_openpbss_mom_forgets_an_option_that_sighup_would_keep(lab):
    def logged():
        return "".join(file.read_text() for file in lab.home.glob("mom_logs/*"))

    edit_and_put_back(
        lab.home / "mom_priv/config",
        "$prologalarm 4321\n$logevent 2",
        lambda: hang_up(lab, "pbs_mom"),
        lambda: ";4321" in logged(),
    )
    assert_drift_is_undone(lab, "mom_priv/config")
    (job,) = lab.start()
    assert f"{job};Started" in logged()


@pytest.mark.real("torque")
def test_torques_mom_forgets_the_edit(lab):
    def has_the_resource():
        return "=4321" in lab.torque("../sbin/momctl", "-q", "widgets", check=False).out

    config = lab.home / "mom_priv/config"
    edit_and_put_back(config, "widgets 4321", lambda: hang_up(lab, "pbs_mom"), has_the_resource)
    assert_drift_is_undone(lab, "mom_priv/config")
    assert not has_the_resource()


@pytest.mark.real("torque")
def test_a_restore_does_not_leave_torques_files_looking_rewritten(lab):
    lab.reset("--strategy", "restore", "--baseline", "site")
    assert lab.reset("baseline", "diff", "site")["drift"] == []


@pytest.mark.real("htcondor")
def test_htcondors_schedd_forgets_the_edit(lab):
    def has_the_limit():
        return "4321" in lab.run("condor_config_val", "-schedd", "MAX_JOBS_PER_OWNER").out

    line = "MAX_JOBS_PER_OWNER = 4321"
    edit_and_put_back(lab.pool.config, line, lambda: lab.run("condor_reconfig"), has_the_limit)
    assert_drift_is_undone(lab, "condor_config")
    assert not has_the_limit()


@pytest.mark.real("slurm")
def test_slurms_controller_forgets_the_edit(lab):
    def has_the_limit():
        return "= 4321" in lab.run("scontrol", "show", "config").out

    line = "MaxArraySize=4321"
    edit_and_put_back(lab.conf, line, lambda: lab.scontrol("reconfigure"), has_the_limit)
    assert_drift_is_undone(lab, "slurm.conf")
    assert not has_the_limit()


@pytest.mark.real("openpbs", "torque")
def test_an_edit_that_was_already_unread_in_the_baseline_restarts_nothing(lab):
    (lab.home / "mom_priv/config").touch()
    lab.reset("baseline", "save", "site")
    daemons = lab.daemon_pids()
    assert lab.reset("--baseline", "site")["drift"] == []
    assert lab.daemon_pids() == daemons
