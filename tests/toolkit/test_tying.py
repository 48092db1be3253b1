"""Which real processes count as a job's, and which of them are killed."""

import os
import pwd
import subprocess
import time
from contextlib import suppress
from uuid import uuid4

import psutil
import pytest

from pbsreset.testing.contract.lab import is_alive, wait_until
from pbsreset.toolkit.onhost import killing, marks, processes
from pbsreset.toolkit.onhost.marks import Mark

ME = pwd.getpwuid(os.geteuid()).pw_name
LOOKS_LIKE_A_JOB = "TYING_TEST_JOB"
# Each prints its pid once it is what it is going to be.
SLEEP = "sh -c 'echo $$; exec sleep 60'"


@pytest.fixture
def start():
    """Runs shell text as a new session. Gives its leader, and the pids that the text prints."""
    leaders, everyone = [], []

    def run(text, pids=1, **environment):
        leader = subprocess.Popen(
            ["sh", "-c", text],
            env={"PATH": os.environ["PATH"], **environment},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        leaders.append(leader)
        printed = [int(leader.stdout.readline()) for _ in range(pids)]
        everyone.extend(map(psutil.Process, printed))
        return leader, printed

    yield run
    for process in everyone:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    for leader in leaders:
        leader.kill()
        leader.stdin.close(), leader.stdout.close()
        leader.wait()


@pytest.fixture
def secret():
    return uuid4().hex


def now():
    """A start time is known only to a clock tick."""
    return time.time() + 0.02


def kill(*evidence):
    return killing.kill_jobs(list(evidence), 20)


def test_a_session_goes_with_all_its_groups_and_its_neighbour_stays(start):
    leader, members = start(f"timeout 60 {SLEEP} & exec {SLEEP}", 2)
    assert len({os.getpgid(pid) for pid in members}) == 2
    _, (neighbour,) = start(f"exec {SLEEP}")
    # All count, though the kernel may hang up on the orphaned group before it is killed.
    assert kill(Mark("1", ME, sessions=[(leader.pid, now())])) == 3
    assert not any(map(is_alive, members)) and is_alive(neighbour)


@pytest.mark.parametrize("seconds_ago", [2, 3600])
def test_a_newer_session_with_a_recycled_id_survives(start, seconds_ago):
    leader, members = start(f"{SLEEP} & exec {SLEEP}", 2)
    assert kill(Mark("1", ME, sessions=[(leader.pid, time.time() - seconds_ago)])) == 0
    assert all(map(is_alive, members))


@pytest.mark.parametrize(("seconds_ago", "killed"), [(2, 1), (3600, 0)])
def test_a_session_without_its_leader_is_trusted_only_for_a_while(start, seconds_ago, killed):
    leader, (orphan,) = start(f"{SLEEP} &")
    leader.wait()
    assert kill(Mark("1", ME, sessions=[(leader.pid, time.time() - seconds_ago)])) == killed
    assert is_alive(orphan) == (not killed)


def test_a_recycled_pid_survives(start):
    _, (pid,) = start(f"exec {SLEEP}")
    started = processes.read(pid).started
    assert kill(Mark("1", ME, processes=[(pid, started - 1)])) == 0 and is_alive(pid)
    assert kill(Mark("1", ME, processes=[(pid, started)])) == 1 and not is_alive(pid)


def test_an_escapee_is_found_by_the_exact_secret(start, secret):
    leader, (escapee,) = start(f"setsid -f {SLEEP}", COOKIE=secret)
    leader.wait()
    near_misses = [{"COOKIE": secret + "0"}, {"MY_COOKIE": secret}, {"NOTE": f"COOKIE={secret}"}]
    others = [start(f"exec {SLEEP}", **variables)[1][0] for variables in near_misses]
    assert kill(Mark("1", ME, [f"COOKIE={secret}"])) == 1
    assert not is_alive(escapee) and all(map(is_alive, others))


def test_a_descendant_that_cleared_its_environment_and_left_the_session_goes(start, secret):
    _, members = start(f"env -i $(command -v setsid) {SLEEP} & exec {SLEEP}", 2, COOKIE=secret)
    assert len({os.getsid(pid) for pid in members}) == 2
    assert kill(Mark("1", ME, [f"COOKIE={secret}"])) == 2
    assert not any(map(is_alive, members))


def test_a_survey_pins_a_descendant_that_is_orphaned_later(start, secret):
    leader, (child,) = start(f"env -i $(command -v setsid) {SLEEP} & read line", COOKIE=secret)
    evidence = Mark("1", ME, [f"COOKIE={secret}"])
    (pinned,), *_ = marks.survey([evidence], LOOKS_LIKE_A_JOB, None)
    leader.stdin.close()
    leader.wait()
    assert kill(evidence) == 0 and kill(pinned) == 1 and not is_alive(child)


def test_a_lookalike_is_reported_and_not_tied(start, secret):
    _, (tied,) = start(f"exec {SLEEP}", COOKIE=secret, **{LOOKS_LIKE_A_JOB: "1"})
    _, (lookalike,) = start(f"exec {SLEEP}", **{LOOKS_LIKE_A_JOB: "1"})
    wait_until(
        lambda: {psutil.Process(pid).name() for pid in (tied, lookalike)} == {"sleep"}, "exec"
    )
    evidence = [Mark("1", ME, [f"COOKIE={secret}"])]
    pinned, alive, suspects, own_job = marks.survey(evidence, LOOKS_LIKE_A_JOB, None)
    assert (alive, own_job) == ({"1": [f"pid {tied} (sleep)"]}, None)
    assert f"pid {lookalike} (sleep) with {LOOKS_LIKE_A_JOB}='1'" in suspects
    assert kill(*pinned) == 1 and is_alive(lookalike)


def test_one_users_survey_leaves_out_other_and_unknown_owners(start):
    leaders = {user: start(f"exec {SLEEP}")[0].pid for user in (ME, "someone-else", "")}
    evidence = [Mark(f"of {user}", user, sessions=[(pid, now())]) for user, pid in leaders.items()]
    pinned, *_ = marks.survey(evidence, LOOKS_LIKE_A_JOB, ME)
    assert [pid for mark in pinned for pid, _ in mark.processes] == [leaders[ME]]


def test_a_job_that_goes_on_forking_is_killed_to_the_last(start, secret):
    loop = "echo $$; for _ in $(seq 300); do setsid -f sleep 20; done; exec sleep 20"
    start(loop, COOKIE=secret)

    def survivors():
        found = psutil.process_iter(["environ"])
        return [one for one in found if (one.info["environ"] or {}).get("COOKIE") == secret]

    wait_until(lambda: len(survivors()) > 3, "the job to fork")
    assert kill(Mark("1", ME, [f"COOKIE={secret}"])) > 3
    assert survivors() == []
