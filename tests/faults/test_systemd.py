"""Daemons in the units of a real systemd, and jobs in real cgroups. For `./run-tests --guest`."""

import os
import signal
import sys
from pathlib import Path

import pytest

from pbsreset.testing.contract.lab import is_alive, wait_until
from pbsreset.toolkit.onhost import cgroups, killing
from pbsreset.toolkit.onhost.marks import Mark
from tests.labs.systemd import CGROUPS, members, start, systemctl, unit_of

pytestmark = pytest.mark.systemd
slurm, htcondor = pytest.mark.real("slurm"), pytest.mark.real("htcondor")
openpbs = pytest.mark.openpbs

# Like OpenPBS's own, it has no main process and kills all that it holds when it stops.
_PBS_UNIT = """
[Service]
Type=forking
GuessMainPID=no
Delegate=yes
Environment=PBS_CONF_FILE={conf}
ExecStart={script} start
ExecStop={script} stop
"""
_OWN_SCOPE = """
import subprocess

def test_it(clean_pbs):
    subprocess.run(["sbatch", "--hold", "-o", "/dev/null", "--wrap", "true"], check=True)
"""
_EDITS_BESIDE_A_JOB = """
import os, subprocess
from pathlib import Path
import pytest
from pbsreset.testing.contract.lab import is_alive, wait_until

@pytest.fixture(scope="module")
def job(clean_pbs_module):
    subprocess.run(["sbatch", "-o", "/dev/null", "--wrap", {script!r}], check=True)
    file = Path("job.pid")
    return int(wait_until(lambda: file.exists() and file.read_text(), "the job"))

def test_edits(clean_pbs, job):
    assert "/slurmd.service" in Path(f"/proc/{{job}}/cgroup").read_text()
    with open(os.environ["SLURM_CONF"], "a") as file:
        file.write("MinJobAge=77")

def test_has_the_job_still(clean_pbs, job):
    assert is_alive(job) and "MinJobAge" not in Path(os.environ["SLURM_CONF"]).read_text()
"""


def run_tests(lab, source, *options, **how):
    (lab.scratch / "test_it.py").write_text(source)
    settings = ["-pno:cacheprovider", f"-opbsreset_scheduler={lab.scheduler}", *options]
    lab.run(sys.executable, "-m", "pytest", *settings, "test_it.py", **how)


def write_unit(lab, name, text):
    """A unit or a drop-in, for the length of the test."""
    file = Path("/run/systemd/system", name)
    file.parent.mkdir(exist_ok=True)
    lab.undo.callback(systemctl, "daemon-reload")
    lab.undo.callback(file.unlink)
    file.write_text(text)
    systemctl("daemon-reload")


def state_of(unit):
    return systemctl("show", "--value", "--property=ActiveState", unit).strip()


@slurm
def test_an_ordinary_user_removes_their_own_jobs_although_there_is_no_pid_file(lab):
    (others,) = lab.start(user=lab.other_user)
    lab.start()
    assert not Path(lab.setting("SlurmctldPidFile")).exists()

    assert lab.reset("--user", lab.user, user=lab.user)["jobs_removed"] == 1
    run_tests(lab, _OWN_SCOPE, "-opbsreset_scope=own", user=lab.user)

    assert [job.id for job in lab.jobs() if job.state != "finished"] == [others]
    lab.kill("slurmctld")
    assert "not running" in lab.pbsreset("status", user=lab.user).out


@slurm
def test_restarts_do_not_meet_the_start_limit(lab):
    # The usual limit of five in 10 s would take more and quicker resets than emulation allows.
    limit = "[Unit]\nStartLimitBurst=1\nStartLimitIntervalSec=1h\n"
    write_unit(lab, "slurmctld.service.d/limit.conf", limit)
    for _ in range(2):
        before = lab.pid("slurmctld")
        lab.submit(state="held")
        lab.reset()
        assert lab.pid("slurmctld") != before
    lab.assert_empty()


@slurm
def test_a_dead_and_a_stopped_daemon_come_back_in_their_units(lab):
    lab.scontrol("create", "partitionname=made", "nodes=ALL")
    # Not a node's weight, which slurmctld does not save, and so loses with its end.
    lab.scontrol("update", "partitionname=debug", "MaxTime=77")
    before, unit = lab.configuration(), systemctl("cat", "slurmctld")
    lab.start()
    systemctl("stop", "slurmctld")
    lab.kill("slurmd")

    assert len(lab.reset()["repaired"]) >= 2

    lab.assert_empty()
    assert (lab.configuration(), systemctl("cat", "slurmctld")) == (before, unit)
    assert " -R" not in systemctl("show", "--property=ExecStart", "slurmctld")
    lab.assert_runs_a_job()


@slurm
def test_a_unit_of_another_slurm_is_not_started(lab):
    systemctl("stop", "slurmctld")
    other = "[Service]\nEnvironment=SLURM_CONF=/etc/slurm/another.conf\n"
    write_unit(lab, "slurmctld.service.d/other.conf", other)
    lab.undo.callback(lab.kill, "slurmctld")
    lab.remove_jobs = lambda: None

    assert lab.pbsreset().code == 0

    assert state_of("slurmctld") == "inactive" and lab.pid("slurmctld")


@slurm
def test_partitions_from_scontrol_outlive_a_restart_through_the_unit(lab):
    lab.scontrol("create", "partitionname=every", "nodes=ALL", "maxtime=5")
    lab.scontrol("create", "partitionname=listed", f"nodes={lab.node}")
    lab.scontrol("update", "partitionname=parked", f"nodes={lab.node}")
    lab.change_configuration()
    before, controller = lab.configuration(), lab.pid("slurmctld")
    lab.start(options=["--partition=every"])

    report = lab.reset()

    assert lab.pid("slurmctld") != controller
    assert lab.configuration() == before
    assert [line for line in report["warnings"] if "lost a setting" in line] == []


@slurm
@pytest.mark.parametrize("strategy", ["wipe", "fast-kill", "purge"])
def test_a_suspended_jobs_cgroups_go_with_it(lab, strategy):
    (job,) = lab.start(f"(setsid env -i {lab.sleep} &); exec {lab.sleep}")
    lab.slurm("scontrol", "suspend", job)
    frozen = lab.job_cgroups()[0] / "step_batch/user/cgroup.freeze"
    wait_until(lambda: frozen.read_text() == "1\n", "the job to be frozen")

    lab.reset("--strategy", strategy)

    lab.assert_empty()
    lab.assert_runs_a_job()


@slurm
def test_its_cgroup_ties_a_process_to_a_job_whose_slurmstepd_has_died(lab):
    lab.start(f"(setsid env -i {lab.sleep} &); exec {lab.sleep}")
    wait_until(lambda: len(lab.processes()) == 2, "the orphan")
    lab.stepds()[0].kill()

    lab.reset("--strategy", "fast-kill")

    lab.assert_empty()


@slurm
@pytest.mark.parametrize("mode", ["process", "control-group"])
def test_a_spared_job_outlives_a_return_to_the_baseline(lab, mode):
    # With these, the jobs stay in the unit of slurmd.
    lab.write("cgroup.conf", "CgroupPlugin=disabled\n")
    lines = [one for one in lab.conf.read_text().splitlines(True) if "cgroup" not in one]
    lab.write("slurm.conf", "".join(lines))
    write_unit(lab, "slurmd.service.d/mode.conf", f"[Service]\nKillMode={mode}\n")
    lab.configure("ProctrackType=proctrack/linuxproc")
    before = lab.conf.read_text()

    run_tests(lab, _EDITS_BESIDE_A_JOB.format(script=f"echo $$ > job.pid; exec {lab.sleep}"))

    assert lab.conf.read_text() == before
    lab.assert_in_units()


@htcondor
@pytest.mark.parametrize("fault", ["killed", "stopped"])
def test_a_dead_master_comes_back_at_once_in_its_unit(lab, fault):
    lab.start()
    if fault == "killed":
        os.kill(lab.daemon_pids()["master"], signal.SIGKILL)
        wait_until(lambda: not lab.pool.processes(), "systemd to end the others")
    else:
        lab.pool.stop()

    assert lab.reset()["repaired"]

    lab.assert_empty()
    lab.assert_runs_a_job()


@htcondor
@pytest.mark.parametrize("strategy", ["fast-kill", "wipe"])
def test_the_slots_cgroups_go_with_their_jobs(lab, strategy):
    lab.start(count=2)
    assert len(lab.job_cgroups()) == 2

    lab.reset("--strategy", strategy)

    lab.assert_empty()
    lab.assert_runs_a_job()


@pytest.fixture
def pbs_in_a_unit(scene):
    lab = scene.lab
    script = lab.bin.parent / "libexec/pbs_init.d"
    lab.run(script, "stop")
    write_unit(lab, "pbs.service", _PBS_UNIT.format(conf=lab.conf, script=script))
    lab.undo.callback(systemctl, "stop", "pbs")
    start("pbs")
    lab.reset("wait")
    yield scene
    assert state_of("pbs") == "active"
    assert list(map(unit_of, lab.daemon_pids().values())) == ["pbs"] * 4


@openpbs
@pytest.mark.parametrize("strategy", ["purge", "wipe"])
def test_pbs_service_is_restarted_by_a_cold_route(pbs_in_a_unit, strategy):
    lab = pbs_in_a_unit.lab
    (job,) = lab.start()
    # As the hook pbs_cgroups would have made it.
    cgroup = CGROUPS.parent / "pbs_jobs.service/jobid" / job
    cgroup.mkdir(parents=True)

    lab.reset("--strategy", strategy)

    lab.assert_empty()
    assert not cgroup.exists()
    lab.assert_runs_a_job()


@openpbs
def test_a_dead_mom_comes_back_in_pbs_service_and_keeps_a_spared_job(pbs_in_a_unit):
    lab = pbs_in_a_unit.lab
    lab.start()
    pbs_in_a_unit.kill("pbs_mom")
    others, jobs, spared = lab.daemon_pids(), lab.jobs(), lab.processes()

    lab.reset("--user", "nobody")

    assert others.items() < lab.daemon_pids().items()
    assert (lab.jobs(), lab.processes()) == (jobs, spared)
    lab.reset()
    lab.assert_empty()


@openpbs
def test_a_stopped_pbs_service_is_started(pbs_in_a_unit):
    systemctl("stop", "pbs")

    pbs_in_a_unit.lab.reset()

    pbs_in_a_unit.lab.assert_runs_a_job()


@openpbs
def test_daemons_that_were_started_by_hand_stay_out_of_a_stopped_pbs_service(scene):
    lab = scene.lab
    script = lab.bin.parent / "libexec/pbs_init.d"
    write_unit(lab, "pbs.service", _PBS_UNIT.format(conf=lab.conf, script=script))
    scene.kill("pbs_mom")

    lab.reset()

    assert state_of("pbs") == "inactive" and len(lab.daemon_pids()) == 4


@openpbs
def test_a_job_that_the_freezer_of_version_1_holds_is_killed(lab):
    top = lab.scratch / "freezer"
    top.mkdir()
    lab.run("mount", "-t", "cgroup", "-o", "freezer", "none", top)
    lab.undo.callback(lab.run, "umount", top)
    (top / "job").mkdir()
    process = lab.bystander()
    (top / "job/cgroup.procs").write_text(str(process.pid))
    (top / "job/freezer.state").write_text("FROZEN")

    assert killing.kill_jobs([Mark("1", "root", cgroups=["/job"])], 30) == 1

    assert not is_alive(process.pid) and not members(top / "job")
    cgroups.remove_empty(["/job"])
    assert not (top / "job").exists()
