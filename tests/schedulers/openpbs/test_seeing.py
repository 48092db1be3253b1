"""Settings and set-ups of OpenPBS that could hide a job or a daemon."""

import os
import re
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from pbsreset.testing.contract.hiding import as_in_docker, finished_jobs_orphan, is_named
from pbsreset.testing.contract.lab import is_alive, wait_until
from pbsreset.testing.contract.witness import everything

pytestmark = pytest.mark.openpbs
REAL, LONG = pytest.mark.real("openpbs"), pytest.mark.long


def edit(lab, file, addition, then):
    """Append to a file until the end of the test. `then` makes each change take effect."""
    original = file.read_text()
    lab.undo.callback(then)
    lab.undo.callback(file.write_text, original)
    file.write_text(f"{original}\n{addition}\n")
    then()


def needs_namespaces(lab):
    if lab.run("unshare", "-mpf", "--mount-proc", "true", check=False).code:
        pytest.skip("needs CAP_SYS_ADMIN")


@REAL
def test_a_mom_that_logs_nothing_hides_no_orphan(lab):
    def reload():
        os.kill(lab.daemon_pids()["pbs_mom"], signal.SIGHUP)

    edit(lab, lab.home / "mom_priv/config", "$logevent 0", reload)
    pid = finished_jobs_orphan(lab)
    job = lab.run("cat", f"/proc/{pid}/environ", user=lab.user)
    job = re.search("PBS_JOBID=([^\0]+)", job.out)[1]
    assert f"{job};Started" not in max((lab.home / "mom_logs").iterdir()).read_text()

    lab.reset()

    lab.assert_empty()


@pytest.mark.standin
def test_an_orphan_of_a_job_that_no_log_knows_fails_the_reset(lab):
    variables = {"PBS_JOBID": "77.x", "PBS_JOBCOOKIE": "0" * 32}
    variables["PBS_NODEFILE"] = f"{lab.home}/aux/77.x"
    lab.run("setsid", "-f", *lab.sleeper("unknown").split(), environment=variables)
    (pid,) = wait_until(lambda: lab.processes("unknown"), "the orphan")
    lab.submit(state="held")

    outcome = lab.pbsreset()

    assert outcome.code == 1 and is_named(pid, [outcome.err]) and "no log says" in outcome.err
    assert is_alive(pid) and lab.jobs() == []


@REAL
def test_a_daemon_with_a_title_goes_if_it_writes_to_its_jobs_output(lab):
    title = f"{lab.tag}titled/"
    daemon = lab.script(f"""exec perl -e '$0 = "{title}"; sleep 600'""")
    output = ["-o", f"{lab.scratch}/out"]
    lab.start(f"setsid -w sh -c 'sh {daemon} &'; exec {lab.sleep}", flags=output)

    def titled():
        return [one for one in lab.processes("job/titled") if psutil.Process(one).name() != "perl"]

    wait_until(titled, "the title")

    lab.reset()

    lab.assert_empty()


@REAL
def test_a_job_whose_file_cannot_be_read_goes_with_its_escapee(lab):
    escapee = lab.sleeper("job/escapee")
    lab.start(f"setsid -w sh -c '{escapee} &'; exec {lab.sleeper('job/main')}")
    wait_until(lambda: lab.processes("job/main"), "the escape")
    (file,) = (lab.home / "mom_priv/jobs").glob("*.JB")
    file.write_bytes(b"\xff" * 9)

    lab.reset("--strategy", "fast-kill")

    lab.assert_empty()


def use_a_service_user(lab):
    def restart():
        lab.init_script("stop")
        owner = lab.other_user if "SERVICE_USER" in lab.conf.read_text() else "root"
        lab.run("chown", "-R", owner, lab.home / "sched_priv", lab.home / "sched_logs")
        lab.start_daemons()

    edit(lab, lab.conf, f"PBS_DAEMON_SERVICE_USER={lab.other_user}", restart)


@REAL
@LONG
@pytest.mark.parametrize("routes", [("restore", "fast-kill"), ("fast-kill", "restore")])
def test_a_baseline_gives_the_scheduler_its_user_back(lab, routes):
    lab.run(*lab.command("baseline", "save", "root"))
    use_a_service_user(lab)
    lab.run(*lab.command("baseline", "save", "service"))

    for name, user, strategy in zip(["root", "service"], ["root", lab.other_user], routes):
        lab.reset("--baseline", name, "--strategy", strategy)

        assert (lab.home / "sched_logs").owner() == user
        assert psutil.Process(lab.daemon_pids()["pbs_sched"]).username() == user
        lab.assert_runs_a_job()


@REAL
@LONG
@pytest.mark.parametrize("in_docker", [False, True])
def test_a_scheduler_that_runs_as_the_service_user_is_found(lab, in_docker):
    use_a_service_user(lab)
    daemons = lab.daemon_pids()
    assert psutil.Process(daemons["pbs_sched"]).username() == lab.other_user
    lab.start()

    outcome = as_in_docker(lab) if in_docker else lab.pbsreset("--json")

    assert (outcome.code, outcome.json["repaired"], lab.daemon_pids()) == (0, [], daemons)
    lab.assert_empty()


@REAL
@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("mount -t proc -o hidepid=2,gid=4242 proc /proc", "hidepid"),
        ("exec unshare -pf --mount-proc", "cannot be seen from here"),
    ],
    ids=["hidepid", "pid namespace"],
)
def test_a_root_that_cannot_see_the_processes_changes_nothing(lab, script, cause):
    needs_namespaces(lab)
    lab.start()
    before = everything(lab)
    script += ' "$@"' if script.startswith("exec") else ' && exec "$@"'

    outcome = as_in_docker(
        lab, "--strategy", "wipe", before=["unshare", "-m", "sh", "-c", script, "-"]
    )

    assert outcome.code and cause in outcome.json["error"]
    assert everything(lab) == before


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make another user's link")
@pytest.mark.thorough
def test_a_link_in_place_of_holidays_shows_no_private_file(lab, tmp_path):
    holidays, private = lab.home / "sched_priv/holidays", tmp_path / "private"
    private.write_text("for root's eyes\n")
    private.chmod(0o600)
    original = holidays.read_bytes()
    lab.reset("baseline", "save", "links")
    lab.undo.callback(lab.pbsreset, "baseline", "delete", "links")
    holidays.unlink()
    holidays.symlink_to(private)
    os.lchown(holidays, 54321, 54321)

    difference, saving = (lab.pbsreset("baseline", verb, "links") for verb in ("diff", "save"))
    report = lab.reset("--baseline", "links")

    assert "holidays" in difference.out and (saving.code, "holidays" in saving.err) == (3, True)
    assert "eyes" not in f"{difference}{saving}{report}"
    assert (holidays.is_symlink(), holidays.read_bytes()) == (False, original)
    assert private.read_text() == "for root's eyes\n"


class SecondMom:
    """Made as PTL makes one."""

    node = "second"

    def __init__(self, lab, conf):
        lab.require_22_05("named nodes on one host")
        self._lab, self.home = lab, lab.home.with_name("pbs_second")
        settings = dict(re.findall(r"^(\w+)=(.*)$", lab.conf.read_text(), re.MULTILINE))
        settings |= {f"PBS_START_{name}": 0 for name in ("SERVER", "SCHED", "COMM")}
        settings |= {"PBS_HOME": self.home, "PBS_MOM_NODE_NAME": self.node}
        settings |= {"PBS_MOM_SERVICE_PORT": 15011, "PBS_MANAGER_SERVICE_PORT": 15012}
        conf.write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
        lab.undo.callback(conf.unlink)
        lab.undo.callback(shutil.rmtree, self.home)
        lab.undo.callback(self.kill)
        script = lab.bin.parent / "libexec/pbs_init.d"
        lab.run(script, "start", environment={"PBS_CONF_FILE": str(conf)})

    def join(self):
        made = f"create node {self.node} Mom={self._lab.node},port=15011"
        self._lab.qmgr(made, f"delete node {self.node}")
        wait_until(self.is_free, "the second node")

    def is_free(self):
        return "state = free" in self._lab.pbs("pbsnodes", "-v", self.node, check=False).out

    def pid(self):
        pid = int(Path(self.home, "mom_priv/mom.lock").read_text())
        return pid if is_alive(pid) else None

    def kill(self):
        with suppress(OSError, TypeError):
            os.kill(self.pid(), signal.SIGKILL)
        wait_until(lambda: not self.pid(), "the second MoM to end")

    def start_job(self):
        lab, place = self._lab, ["-l", f"select=1:ncpus=1:vnode={self.node}"]
        text = f"setsid -w sh -c '{lab.sleeper('job/escapee')} &'; exec {lab.sleeper('job/main')}"
        lab.pbs("qsub", "-f", "-koe", *place, "--", "/bin/sh", lab.script(text), user=lab.user)
        wait_until(lambda: lab.processes("job/main") and self.job_files(), "the job")

    def job_files(self):
        return os.listdir(self.home / "mom_priv/jobs")


@REAL
@pytest.mark.parametrize(
    ("strategy", "place"),
    [
        ("fast-kill", "beside"),
        pytest.param("qdel", "elsewhere", marks=LONG),
        pytest.param("purge", "beside", marks=LONG),
        pytest.param("restore", "beside", marks=LONG),
        pytest.param("restore", "elsewhere", marks=LONG),
    ],
)
def test_a_second_moms_jobs_go_and_it_runs_on(lab, tmp_path, strategy, place):
    mom = SecondMom(lab, Path(f"{lab.conf}_m0") if place == "beside" else tmp_path / "other")
    mom.join()
    baseline = ["--baseline", "two-moms"] if strategy == "restore" else []
    if baseline:
        lab.reset("baseline", "save", "two-moms")
        lab.undo.callback(lab.pbsreset, "baseline", "delete", "two-moms")
    mom.start_job()

    lab.reset("--strategy", strategy, *baseline)

    lab.assert_empty()
    assert (mom.job_files(), bool(mom.pid()), mom.is_free()) == ([], True, True)
    mom.start_job()


@REAL
@LONG
def test_a_restore_from_before_the_second_mom_ends_its_job(lab):
    lab.reset("baseline", "save", "one-mom")
    lab.undo.callback(lab.pbsreset, "baseline", "delete", "one-mom")
    mom = SecondMom(lab, Path(f"{lab.conf}_m0"))
    mom.join()
    mom.start_job()

    lab.reset("--strategy", "restore", "--baseline", "one-mom")

    lab.assert_empty()
    assert (mom.job_files(), bool(mom.pid()), mom.is_free()) == ([], True, False)


@REAL
@LONG
def test_a_second_mom_that_died_under_a_job_is_started_again(lab):
    mom = SecondMom(lab, Path(f"{lab.conf}_m0"))
    mom.join()
    mom.start_job()
    mom.kill()

    lab.reset()

    lab.assert_empty()
    assert (mom.job_files(), bool(mom.pid()), mom.is_free()) == ([], True, True)
