"""Every kind of job goes, and nothing else does."""

import getpass
import subprocess
import time

import pytest

import pbsreset
from pbsreset.schedulers.slurm.scheduler import Slurm
from pbsreset.testing import CleanPbs
from pbsreset.testing.contract.lab import wait_until
from pbsreset.testing.contract.witness import everything
from tests.labs.slurm import program

pytestmark = pytest.mark.real("slurm")
LONG = pytest.mark.long
QUIET = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)


def client(lab, name, *words):
    process = lab.spawn(program(name), *words, user=lab.user, start_new_session=True, **QUIET)
    lab.undo.callback(process.wait)
    lab.undo.callback(process.kill)
    return process


def reserve(lab, name, start="now"):
    words = [f"reservationname={name}", f"start={start}", "duration=60", "flags=ignore_jobs"]
    lab.scontrol("create", *words, f"users={lab.user}", f"nodes={lab.node}")


@pytest.mark.parametrize(
    "strategy", ["qdel", "fast-kill", "purge", pytest.param("wipe", marks=LONG)]
)
def test_jobs_of_every_kind_go_and_set_nothing_off(lab, strategy):
    set_off = lab.scratch / "set-off"
    escaping = lab.script(f"(setsid {lab.sleeper('job/orphan')} &); exec {lab.sleep}")
    clients = [client(lab, name, "sh", escaping) for name in ("srun", "salloc")]
    clients.append(client(lab, "srun", "-p", "parked", "true"))
    parts = ["-n1", ":", "-n1"]
    lab.submit(options=parts, state="held")
    lab.submit(options=["--array=1-99:2%1"])
    lab.submit("true")
    first, suspended, requeued = lab.start(f"srun {lab.sleep}", count=3)
    lab.submit(f"touch {set_off}", options=[f"--dependency=afterany:{first}"])
    lab.submit(options=["--job-name=x\n99 RUNNING|1|$(id)", "--comment=\udcff\nJobId=3"])
    wait_until(lambda: len(lab.processes("job/orphan")) == 2, "srun and salloc")
    lab.scontrol("suspend", suspended)
    lab.scontrol("requeuehold", requeued)
    reserve(lab, "later StartTime=never", "now+1day")
    trigger = lab.script(f"#!/bin/sh\ntouch {set_off}")
    for event in ([f"--jobid={first}", "--fini"], ["--node", "--down"]):
        lab.slurm(
            "strigger", "--set", *event, f"--program={trigger}", user=lab.setting("SlurmUser")
        )

    report = lab.reset("--strategy", strategy)

    lab.assert_empty()
    assert [process.poll() is None for process in clients] == [False] * 3
    assert (report["reservations_removed"], lab.own(report["suspects"])) == (1, [])
    lab.assert_runs_a_job()
    assert not set_off.exists()


def test_only_a_job_that_was_ignoring_sigterm_is_killed_without_waiting(lab):
    lab.write("slurm.conf", lab.conf.read_text().replace("KillWait=5", "KillWait=500"))
    lab.start_afresh()
    cleaned = lab.scratch / "cleaned"
    lab.start(f"trap '' TERM; exec {lab.sleep}")
    clean_up = f'trap "" TERM; sleep 2; touch {cleaned}; exit'
    # Slurm signals the child first, so the shell must not end when that does.
    lab.start(f"trap '{clean_up}' TERM; {lab.sleeper('job/tidy')} & wait; {lab.sleep} & wait")
    wait_until(lambda: lab.processes("job/tidy"), "the trap to be set")

    report = lab.reset("--strategy", "qdel")

    lab.assert_empty()
    assert cleaned.exists() and report["processes_killed"] >= 1


def test_variables_do_not_narrow_what_is_seen(lab):
    lab.submit(state="held")
    narrowing = {"SQUEUE_USERS": "nobody", "SQUEUE_PARTITION": "parked", "SCANCEL_NAME": "other"}
    narrowing |= {"SCANCEL_INTERACTIVE": "true", "SLURM_CLUSTERS": "other", "SQUEUE_ARRAY": "1"}

    assert lab.reset(environment=narrowing)["jobs_removed"] == 1
    lab.assert_empty()


def test_a_shell_that_only_names_a_job_survives(lab):
    (job,) = lab.start()
    (task,) = lab.processes()
    named = {"SLURM_JOB_ID": job, "SLURM_CONF": str(lab.conf)}
    # The second is a task of another cluster, with the same numbers.
    alike = named | {"SLURM_TASK_PID": str(task), "SLURM_CONF": "/another/slurm.conf"}
    bystanders = [lab.bystander(environment=variables) for variables in (named, alike)]

    report = lab.reset("--strategy", "fast-kill")

    lab.assert_empty()
    assert [process.poll() for process in bystanders] == [None, None]
    assert f"pid {bystanders[0].pid} " in report["suspects"][0]


def hold_up_a_job(lab, setting):
    script = lab.write("slow", f"#!/bin/sh\nexec {lab.sleeper('job/slow')}\n", 0o755)
    lab.configure(f"{setting}={script}")
    lab.submit("true")
    wait_until(lambda: lab.processes("job/slow"), f"the {setting}")
    return f"{setting}={script}"


@pytest.mark.parametrize(
    ("setting", "strategy"),
    [
        ("Epilog", "auto"),
        ("EpilogSlurmctld", "fast-kill"),
        pytest.param("PrologSlurmctld", "fast-kill", marks=LONG),
    ],
)
def test_a_slow_script_is_cut_short_without_draining_the_node(lab, setting, strategy):
    hold_up_a_job(lab, setting)

    report = lab.reset("--strategy", strategy)

    lab.assert_empty()
    assert (report["strategy"], lab.node_state()) == ("fast-kill", "idle")


@LONG
def test_an_epilog_that_holds_up_one_users_reset_is_named_and_left(lab):
    setting = hold_up_a_job(lab, "Epilog")

    hopeless = lab.pbsreset("--user", lab.user, "--timeout", "3000")
    patient = lab.pbsreset("--user", lab.user, "--timeout", "8", "--strategy", "qdel")

    for outcome in (hopeless, patient):
        assert outcome.code == 1 and setting in outcome.err and "reset all jobs" in outcome.err
    assert lab.processes("job/slow")
    lab.reset()
    lab.assert_empty()


@LONG
@pytest.mark.needs("two_users")
def test_an_epilog_is_named_also_to_a_user_who_cannot_see_it(lab):
    setting = hold_up_a_job(lab, "Epilog")

    outcome = lab.pbsreset("--user", lab.user, "--timeout", "12", user=lab.user)

    assert outcome.code == 1 and setting in outcome.err, outcome


@LONG
def test_a_prologs_old_helper_is_not_taken_for_a_slow_script(lab):
    helper = f"setsid {lab.sleeper('helper')} </dev/null >/dev/null 2>&1 &"
    prolog = lab.write("prolog", f"#!/bin/sh\n{helper}\n/bin/sleep 0.3\n", 0o755)
    epilog = lab.write("epilog", "#!/bin/sh\n/bin/sleep 3\n", 0o755)
    lab.configure(f"Prolog={prolog}\nEpilog={epilog}")
    lab.start()
    time.sleep(11)

    lab.reset("--user", lab.user, "--strategy", "fast-kill")

    assert lab.count("running") == 0


def test_a_node_that_an_epilog_drains_during_the_reset_is_undrained(lab):
    epilog = lab.write("epilog", "#!/bin/sh\nexit 1\n", 0o755)
    lab.configure(f"Epilog={epilog}")
    lab.start()

    report = lab.reset("--strategy", "qdel")

    assert lab.node_state() == "idle" and "Epilog error" in report["warnings"][0]


@LONG
def test_a_drain_just_as_a_slow_removal_looks_for_repairs_is_warned_of_too(lab, monkeypatch):
    gate, repair = lab.scratch / "gate", Slurm.repair
    script = f"#!/bin/sh\nuntil [ -e {gate} ]; do /bin/sleep 0.05; done\nexit 1\n"
    lab.configure(f"Epilog={lab.write('epilog', script, 0o755)}")
    lab.start()

    def drain_and_repair(slurm):
        gate.touch()
        wait_until(lambda: lab.node_state() == "drained", "the Epilog to fail")
        return repair(slurm)

    monkeypatch.setattr(Slurm, "repair", drain_and_repair)

    report = pbsreset.reset("qdel")

    assert (lab.node_state(), report.repaired) == ("idle", ())
    assert "Epilog error" in report.warnings[0]


@pytest.mark.parametrize("strategy", [pytest.param("qdel", marks=LONG), "purge"])
def test_what_the_site_set_stays_and_job_numbers_go_on(lab, strategy):
    (last,) = lab.start()
    lab.scontrol("update", f"nodename={lab.node}", "state=drain", "reason=a b=c", "comment=x y")
    lab.scontrol("create", "partitionname=made", f"nodes={lab.node}", "state=drain")
    lab.scontrol("setdebug", "debug")
    lab.scontrol("setdebugflags", "+backfill")
    before = lab.configuration()

    assert lab.reset("--strategy", strategy)["warnings"] == []

    lab.assert_empty()
    assert (lab.configuration(), lab.node_state()) == (before, "drained")
    assert int(lab.submit(state="held")[0]) > int(last)


def test_only_limits_the_scope(lab):
    (outside,) = lab.start(f"exec {lab.sleeper('job/outside')}")
    reserve(lab, "now")
    lab.start(options=["--reservation=now"])

    assert lab.reset("--only", "reservations")["reservations_removed"] == 1
    assert [job.id for job in lab.jobs() if job.state != "finished"] == [outside]
    assert lab.processes() == lab.processes("job/outside") != []

    reserve(lab, "kept", "now+1day")
    lab.reset("--only", "jobs")
    assert (lab.jobs(), lab.processes(), lab.leftovers()) == ([], [], ["ReservationName=kept"])


def test_an_edit_that_is_not_in_force_is_not_put_into_force(lab):
    lab.submit(state="held")
    lab.write("slurm.conf", lab.conf.read_text() + "MinJobAge=299\n")
    before = lab.configuration(), lab.pid("slurmctld")

    report = lab.reset()

    assert (lab.configuration(), lab.pid("slurmctld")) == before
    assert "finished jobs stay listed" in report["warnings"][0]
    assert lab.pbsreset("--strategy", "purge").code == 3


@pytest.mark.parametrize(
    ("line", "sign"),
    [
        ("NodeName=c[1-9000]", "other execution hosts (c1, "),
        ("SlurmctldHost=spare.invalid", "failover pair"),
    ],
)
@pytest.mark.usefixtures("guarded")
def test_what_looks_like_a_real_cluster_is_refused(lab, line, sign):
    lab.submit(state="held")
    before, copy = everything(lab), lab.script(f"{lab.conf.read_text()}{line}")

    outcome = lab.pbsreset(environment={"SLURM_CONF": str(copy)})

    assert outcome.code == 3 and sign in outcome.err
    assert everything(lab) == before


@pytest.mark.needs("two_users")
def test_an_ordinary_user_may_remove_only_its_own_jobs(lab):
    lab.start(f"trap '' TERM; (setsid {lab.sleep} &); exec {lab.sleep}")
    (others,) = lab.start(f"exec {lab.sleeper('job/other')}", user=lab.other_user)
    assert lab.pbsreset(user=lab.user).code == 3

    lab.reset("--user", lab.user, "--strategy", "fast-kill", user=lab.user)

    assert [job.id for job in lab.jobs()] == [others]
    assert lab.processes() == lab.processes("job/other") != []


def test_the_own_scope_spares_earlier_jobs(lab):
    me = getpass.getuser()
    lab.start(f"exec {lab.sleeper('job/earlier')}", user=me, array=2)
    earlier = lab.jobs()
    with CleanPbs(scheduler="slurm", scope="own"):
        lab.start(user=me)

    assert [job for job in lab.jobs() if job.state != "finished"] == earlier
    assert lab.processes() == lab.processes("job/earlier") != []


@pytest.mark.parametrize("strategy", ["qdel", "fast-kill"])
def test_jobs_that_come_after_the_first_look_go_too_and_set_nothing_off(lab, strategy):
    set_off, before = lab.scratch / "set-off", lab.configuration()
    reserve(lab, "early", "now+1hour")
    has_come = []

    def submit_once_paused(step):
        if step == "record each job's processes" and not has_come:
            has_come.extend(lab.start(options=["--time=5"]))
            after = ["--time=5", f"--dependency=afterany:{has_come[0]}"]
            (dependent,) = lab.submit(f": > {set_off}", state="held", options=after)
            lab.scontrol("release", dependent)
            reserve(lab, "late", "now+3hours")

    pbsreset.reset(strategy=strategy, progress=submit_once_paused)

    lab.assert_empty()
    assert has_come and not set_off.exists() and lab.configuration() == before
