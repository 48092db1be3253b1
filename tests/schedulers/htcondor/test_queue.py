"""Jobs that a plain condor_rm leaves, on the real HTCondor."""

import signal

import psutil
import pytest

from pbsreset.testing.contract.lab import wait_until

pytestmark = pytest.mark.real("htcondor")
_STRATEGIES = ["fast-kill", pytest.param("qdel", marks=pytest.mark.long)]


def start_deaf_job(lab, **commands):
    (job,) = lab.start(f"trap '' TERM\nexec {lab.sleeper('job/deaf')}", **commands)
    return job


def helpers(lab, name):
    return [process for process in lab.pool.processes() if process.name() == name]


@pytest.mark.parametrize("strategy", _STRATEGIES)
def test_jobs_stuck_in_x_go(lab, strategy):
    lab.submit(state="held", leave_in_queue="true")
    start_deaf_job(lab)
    start_deaf_job(lab)
    helpers(lab, "condor_shadow")[0].suspend()
    lab.run("condor_rm", "-all")
    (finished,) = lab.submit("true", leave_in_queue="true")
    lab.wait_for_state([finished], "finished")
    assert lab.count("exiting") == 3

    report = lab.reset("--strategy", strategy)

    lab.assert_empty()
    assert (report["jobs_removed"], report["history_removed"]) == (3, 1)
    assert helpers(lab, "condor_shadow") == []
    lab.assert_runs_a_job()


@pytest.mark.parametrize("strategy", _STRATEGIES)
def test_what_forcex_left_behind_goes_and_frees_its_slot(lab, strategy):
    start_deaf_job(lab, request_cpus=110)
    lab.run("condor_rm", "-all")
    lab.run("condor_rm", "-all", "-forcex")
    wait_until(lambda: not lab.jobs(), "the queue to be empty")
    assert lab.processes()

    lab.reset("--strategy", strategy)

    lab.assert_empty()
    lab.assert_runs_a_job()


def test_other_universes_and_job_factories_go(lab):
    escapee = f"(setsid {lab.sleeper('job/escapee')} &)\ntrap '' TERM\nexec {lab.sleep}"
    lab.start(escapee, universe="local")
    lab.start(escapee, universe="scheduler")
    lab.submit(count=1000, state="queued", max_materialize=2)
    wait_until(lambda: lab.count("queued") == 2, "the factory to make jobs")

    lab.reset("--strategy", "fast-kill")

    lab.assert_empty()


def killed_starters(lab):
    return (lab.pool.folders["LOG"] / "StartLog").read_text().count("died on signal 9")


def test_fast_kill_leaves_every_slot_free_and_each_job_logged_as_aborted(lab):
    log = lab.scratch / "events"
    lab.start(count=5, request_cpus=22, log=log)

    lab.reset("--strategy", "fast-kill")

    lab.assert_empty()
    events = log.read_text()
    assert events.count("Job was aborted") >= 5
    lab.start(request_cpus=110)
    assert log.read_text() == events


@pytest.mark.parametrize("scope", ["all", "one user"])
def test_no_starter_is_killed_if_one_may_have_more_to_end_than_processes(lab, scope):
    lab.start(count=2)
    lab.start(universe="local" if scope == "all" else "vanilla", user=lab.other_user)
    before = killed_starters(lab)

    lab.reset("--strategy", "fast-kill", *([] if scope == "all" else ["--user", lab.user]))

    assert (killed_starters(lab), len(lab.jobs())) == (before, 0 if scope == "all" else 1)


def test_a_copy_of_a_jobs_variables_is_no_evidence(lab):
    lab.start()
    variables = psutil.Process(lab.processes()[0]).environ()
    copied = {name: variables[name] for name in ("_CONDOR_JOB_AD", "_CONDOR_SCRATCH_DIR")}
    bystander = lab.bystander(environment=copied)

    report = lab.reset("--strategy", "fast-kill")

    assert bystander.poll() is None
    assert [f"pid {bystander.pid} " in text for text in report["suspects"]] == [True]


def test_reservations_alone_leave_the_jobs(lab):
    lab.start()
    jobs, processes = lab.jobs(), lab.processes()

    assert lab.reset("--only", "reservations")["jobs_removed"] == 0

    assert (lab.jobs(), lab.processes()) == (jobs, processes)


@pytest.mark.parametrize(
    ("daemon", "number"),
    [
        ("schedd", signal.SIGSTOP),
        *[
            pytest.param(daemon, number, marks=pytest.mark.long)
            for daemon, number in [
                ("master", signal.SIGKILL),
                ("startd", signal.SIGKILL),
                ("schedd", signal.SIGKILL),
                ("collector", signal.SIGSTOP),
                ("collector", signal.SIGKILL),
                ("negotiator", signal.SIGKILL),
            ]
        ],
    ],
)
def test_an_ailing_daemon_is_named_and_then_revived(lab, daemon, number):
    start_deaf_job(lab)
    psutil.Process(lab.daemon_pids()[daemon]).send_signal(number)

    status = lab.pbsreset("status")
    report = lab.reset()

    assert status.code == 1 and f"\n  {daemon}: " in status.out + status.err
    assert report["repaired"]
    lab.assert_empty()
    lab.assert_runs_a_job()


@pytest.mark.long
def test_a_collector_that_the_master_has_restarted_learns_of_the_daemons(lab):
    before = lab.daemon_pids()
    psutil.Process(before.pop("collector")).kill()
    wait_until(lambda: not lab.run("condor_status", "-any", check=False).code, "a new collector")

    lab.reset()

    assert before.items() < lab.daemon_pids().items()
    lab.assert_runs_a_job()
