"""Evidence that does not depend on looking into a process, or on our own clock."""

import calendar
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from pbsreset.schedulers.htcondor.onhost.jobs import Job, Scratch
from pbsreset.schedulers.pbs_family.onhost import lives, strays
from pbsreset.schedulers.pbs_family.onhost.lives import Life
from pbsreset.testing.contract.lab import is_alive, wait_until
from pbsreset.toolkit.onhost import killing, processes, procfs
from pbsreset.toolkit.onhost.census import vouches_for
from pbsreset.toolkit.onhost.marks import Mark, Ties

NOON = calendar.timegm((2024, 5, 1, 12, 0, 0))
EVENT = re.compile(rb"(?P<when>[^;]+);(?P<job>[^;]+);((?P<begins>began)|ended)")
LOCKER = """
import fcntl, sys
file = open(sys.argv[1], "w")
fcntl.lockf(file, fcntl.LOCK_EX)
print(flush=True)
sys.stdin.read()
"""


def write_log(folder, hours_east, lines):
    """`lines` maps each time to its text."""
    folder.mkdir(parents=True, exist_ok=True)
    stamped = [
        f"{time.strftime('%m/%d/%Y %H:%M:%S', time.gmtime(when + hours_east * 3600))};{text}\n"
        for when, text in lines.items()
    ]
    (folder / "20240501").write_text("".join(stamped))
    os.utime(folder / "20240501", (0, max(lines) + 0.5))


@pytest.fixture
def locker(tmp_path):
    """A process that holds the lock of a MoM whose home is tmp_path."""
    (tmp_path / "mom_priv").mkdir()
    words = [sys.executable, "-c", LOCKER, tmp_path / "mom_priv/mom.lock"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield processes.read(process.pid)


@pytest.mark.parametrize("hours_east", [0, 9, -3.5, 5.75, 14, -12])
def test_logs_of_any_time_zone_give_the_same_lives(tmp_path, hours_east):
    write_log(tmp_path / "mom_logs", hours_east, {NOON: "1.a;began", NOON + 7: "1.a;ended"})
    run = f"user=alice jobname=x start={NOON} exec_host=a/0"
    records = {
        NOON: f"S;1.a;{run}",
        NOON + 1: f"S;2.a;{run}",
        NOON + 2: "D;1.a;requestor=root",
        NOON + 3: "D;2.a;requestor=root",
        NOON + 4: "not a record",
        NOON + 7: f"E;1.a;{run} end={NOON + 7} Exit_status=0",
    }
    write_log(tmp_path / "server_priv/accounting", hours_east, records)

    assert lives.in_mom_log(str(tmp_path), EVENT, [NOON]) == [Life("1.a", "", NOON, NOON + 8)]
    assert lives.in_accounting(str(tmp_path), [NOON]) == [
        Life("1.a", "alice", NOON, NOON + 8),
        Life("2.a", "alice", NOON, NOON + 4),
    ]
    assert lives.in_accounting(str(tmp_path), [NOON - 60]) == []


@pytest.mark.parametrize(("clock_was_set", "is_tied"), [(True, True), (False, False)])
def test_a_step_of_the_clock_hides_no_orphan(tmp_path, locker, clock_was_set, is_tied):
    """By the files, all happened a day earlier than by the clock."""
    job, then = f"{os.getpid()}.a", int(time.time()) - 86400
    variables = {"PBS_JOBID": job, "PBS_JOBCOOKIE": tmp_path.name, "PATH": os.environ["PATH"]}
    started = ["setsid", "-w", "sh", "-c", "sleep 60 >/dev/null & echo $!"]
    orphan = processes.read(int(subprocess.check_output(started, env=variables)))
    try:
        wait_until(lambda: processes.read(orphan.pid).name == "sleep", "the orphan's program")
        write_log(tmp_path / "mom_logs", 0, {then - 30: f"{job};began", then + 30: f"{job};ended"})
        if clock_was_set:
            os.utime(tmp_path / "mom_priv/mom.lock", (0, processes.start_time(locker) - 86400))
        everyone = processes.table()
        everyone[orphan.pid] = orphan._replace(parent=1)
        found = strays.added_to([], str(tmp_path), EVENT, everyone)
        assert any(mark.job == job and mark.secrets for mark in found) == is_tied
    finally:
        os.kill(orphan.pid, 9)


def test_a_lock_vouches_for_its_holder_alone(tmp_path, locker):
    lock, ourselves = str(tmp_path / "mom_priv/mom.lock"), processes.read(os.getpid())
    Path(lock).write_text(f"{ourselves.pid}\n")
    assert vouches_for(lock, locker) and not vouches_for(lock, ourselves)


def test_a_pid_file_vouches_for_no_process_that_is_newer(tmp_path):
    file, ourselves = tmp_path / "pid", processes.read(os.getpid())._replace(session=0)
    file.write_text(f"{ourselves.pid}\n")
    assert vouches_for(str(file), ourselves)
    os.utime(file, (0, NOON))
    assert not vouches_for(str(file), ourselves)


@pytest.mark.parametrize("ad_folder", ["", "/scratch", "/htcondor"])
def test_htcondors_nested_scratch_folders_name_their_job(tmp_path, ad_folder):
    slot = tmp_path / "dir_42"
    for name in ("scratch", "htcondor"):
        (slot / name).mkdir(parents=True)
    Path(f"{slot}{ad_folder}/.job.ad").write_text('GlobalJobId = "s#7.0#1"\nOwner = "alice"\n')
    scratch = Scratch([str(tmp_path)], "s")
    assert {scratch.job(f"{slot}{part}") for part in ("", "/scratch")} == {Job("7.0", "alice")}


def test_a_cgroup_that_holds_init_ties_nothing():
    assert list(Ties([Mark("1", "", cgroups=["/", "", *procfs.cgroups(1)])]).scan()) == []


@pytest.mark.real
@pytest.mark.long
def test_a_cgroup_ties_a_process_that_has_nothing_else():
    tops = [Path("/sys/fs/cgroup", name) for name in ("", "unified")]
    top = next((top for top in tops if os.access(top / "cgroup.procs", os.W_OK)), None)
    if top is None:
        pytest.skip("needs a cgroup file system that can be written")
    group = top / f"pbsreset-test-{os.getpid()}"
    group.mkdir()
    member, neighbour = (subprocess.Popen(["sleep", "60"], env={}) for _ in range(2))
    try:
        (group / "cgroup.procs").write_text(str(member.pid))
        assert killing.kill_jobs([Mark("1", "", cgroups=[f"/{group.name}"])], 20) == 1
        assert not is_alive(member.pid) and is_alive(neighbour.pid)
    finally:
        for process in (member, neighbour):
            process.kill(), process.wait()
        group.rmdir()
