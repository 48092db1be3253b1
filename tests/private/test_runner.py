"""`pbsreset private` with a toy scheduler: what the command gets, and that nothing is left."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from pbsreset.private import folders, owner
from pbsreset.testing.contract.lab import wait_until
from pbsreset.toolkit import locks
from pbsreset.toolkit.onhost import private_tags
from tests.labs.playground import Playground

WAITING = ["sh", "-c", "echo $PBSRESET_PRIVATE; exec cat"]


class Machine(Playground):
    def __init__(self, folder):
        super().__init__(folder)
        source = Path(__file__).with_name("own_toy.py").read_text()
        self.install("own_toy", source, schedulers={"own": "own_toy:OwnToy"})
        self.base, self.daemon = folder / "base", folder / "daemon"
        self.daemon.symlink_to(shutil.which("sleep"))
        self.environment |= {"PBSRESET_PRIVATE_DIR": str(self.base), "TOY_DAEMON": str(self.daemon)}

    def private(self, *words, how=None, **environment):
        words = ["private", "--scheduler", "own", *words]
        return (how or self.run)(*words, scheduler=None, environment=environment)

    def listed(self):
        return self.run("private", "--list", "--json", scheduler=None).json["private"]

    def daemons(self):
        everyone = psutil.process_iter(["cmdline"])
        return [one for one in everyone if (one.info["cmdline"] or [])[:1] == [str(self.daemon)]]

    def left(self):
        return [*self.daemons(), *self.base.glob("running/*")]


@pytest.fixture
def machine(tmp_path):
    machine = Machine(tmp_path)
    yield machine
    for daemon in machine.daemons():
        daemon.kill()


def test_the_command_is_aimed_at_it_and_its_exit_code_is_passed_on(machine):
    script = 'cut -d" " -f1 $PBSRESET_PRIVATE/facts; echo $TOY_HOME ${TOY_SERVER-no} $1; exit 7'
    words = ["--cpus", "5", "--", "sh", "-c", script, "sh", "--json"]
    done = machine.private(*words, TOY_SERVER="production")
    cpus, home, server, argument = done.out.split()
    assert (done.code, cpus, server, argument) == (7, "5", "no", "--json")
    assert machine.base in Path(home).parents
    assert (machine.left(), machine.state()) == ([], (3, "on"))
    assert machine.daemon.with_name("cleaned").exists()


def test_it_goes_by_itself_when_its_owner_is_killed(machine):
    with machine.private("--", *WAITING, how=machine.spawn) as owner:
        folder = Path(owner.stdout.readline().strip())
        wait_until(machine.daemons, "the daemon")
        (entry,) = machine.listed()
        assert (entry["owner"], entry["abandoned"]) == (owner.pid, False)
        assert entry["environment"]["TOY_HOME"] == str(folder / "home")
        owner.kill()
        wait_until(lambda: not machine.left(), "it to go")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_signal_during_the_start_leaves_nothing(machine, number):
    with machine.private("--", "true", how=machine.spawn, TOY_START_SECONDS="500") as owner:
        wait_until(machine.daemons, "the daemon")
        owner.send_signal(number)
        wait_until(lambda: not machine.left(), "it to go")


def test_the_exit_code_is_passed_on_to_a_caller_that_ignores_its_children(machine):
    private = [sys.executable, "-m", "pbsreset", "private", "--scheduler", "own"]
    done = subprocess.run(
        [*private, "--", "sh", "-c", "exit 5"],
        env=os.environ | machine.environment,
        preexec_fn=lambda: signal.signal(signal.SIGCHLD, signal.SIG_IGN),
    )
    assert done.returncode == 5 and not machine.left()


def test_the_next_run_removes_one_whose_keeper_was_killed_and_no_other(machine):
    with machine.private("--", *WAITING, how=machine.spawn) as other:
        other.stdout.readline()
        living = set(wait_until(lambda: machine.daemons() and machine.left(), "the daemon"))
        with machine.private("--", *WAITING, how=machine.spawn, TOY_TRACEABLE="env") as owner:
            owner.stdout.readline()
            for process in [*psutil.Process(owner.pid).children()[::-1], owner]:
                if process is owner or "pbsreset.private.keeper" in process.cmdline():
                    process.kill()
        wait_until(lambda: any(one["abandoned"] for one in machine.listed()), "the keeper's end")
        assert len({one["ports"][0] for one in machine.listed()}) == 2
        assert machine.private("--", "true").code == 0
        assert set(machine.left()) == living


def test_a_folder_of_the_users_own_is_not_taken_for_an_abandoned_one(machine):
    theirs = machine.base / "running/experiment"
    for folder in (machine.base, theirs.parent, theirs):
        folder.mkdir(mode=0o755)
    assert machine.private("--", "true").code == 0
    assert machine.left() == [theirs]


def test_a_folder_that_its_owner_removes_just_then_is_not_abandoned(machine, monkeypatch):
    monkeypatch.setenv("PBSRESET_PRIVATE_DIR", str(machine.base))
    folder, try_lock = folders.Folder.create("toy", os.getpid()), locks.try_lock

    def lock_too_late(descriptor, *arguments):
        if os.readlink(f"/proc/self/fd/{descriptor}") == str(folder.path):
            folder.remove()
        return try_lock(descriptor, *arguments)

    monkeypatch.setattr(locks, "try_lock", lock_too_late)

    assert (folders.abandoned(), machine.left()) == ([], [])


def test_an_interrupted_start_does_not_advise_a_reset(machine):
    with machine.private("--", "true", how=machine.spawn, TOY_START_SECONDS="500") as owner:
        wait_until(machine.daemons, "the daemon")
        owner.terminate()
        said = owner.communicate()[1]
    assert "interrupted" in said and "run pbsreset again" not in said


def test_a_failed_start_says_where_its_logs_are(machine):
    done = machine.private("--", "echo", "ran", TOY_FAILS="1")
    (kept,) = machine.base.glob("failed/*")
    assert (done.code, done.out, machine.left()) == (1, "", [])
    assert f"the toy is broken\nthe logs are in {kept}" in done.err


def test_a_plugin_that_finds_the_machines_scheduler_is_stopped(machine):
    done = machine.private("--", "echo", "ran", TOY_ASTRAY=str(machine.home))
    assert (done.code, done.out, machine.state(), machine.left()) == (3, "", (3, "on"), [])
    assert "is not the private scheduler" in done.err


@pytest.mark.parametrize(
    ("words", "code", "said"),
    [
        (["--hosts", "2"], 2, "need --isolate"),
        (["--cpus", "0"], 2, "--cpus must be from 1"),
        (["--baseline", "no/such.txt"], 2, "no baseline file no/such.txt"),
        (["--scheduler", "toy"], 3, "does not support private schedulers"),
        (["--", "no-such-program"], 127, "cannot run no-such-program"),
    ],
)
def test_bad_input_is_named(machine, words, code, said):
    done = machine.private(*words)
    assert (done.code, said in done.err, machine.left()) == (code, True, [])


def test_a_script_that_is_named_like_a_baseline_is_not_taken_for_its_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("site").write_text("#!/bin/sh\n")
    assert owner.order(baseline="site")["baseline_name"] == "site"
    Path("site").write_text("format = 1\n")
    assert owner.order(baseline="site")["baseline_file"] == str(tmp_path / "site")


def run_pytest(machine, workers, **environment):
    """At each import, its conftest.py notes the private scheduler that is in place."""
    folder = machine.home.parent
    (folder / "conftest.py").write_text(
        "import os\nprint(os.environ['PBSRESET_PRIVATE'], file=open('imported', 'a'))"
    )
    (folder / "test_it.py").write_text("def test_it(): pass")
    words = [f"-n{workers}", "-opbsreset_private=true", "-opbsreset_scheduler=own", "test_it.py"]
    return subprocess.run(
        [sys.executable, "-m", "pytest", *words],
        cwd=folder,
        env={**os.environ, **machine.environment, **environment},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("workers", [0, 1])
def test_pytest_imports_no_test_after_a_failed_start(machine, workers):
    done = run_pytest(machine, workers, TOY_FAILS="1")
    assert done.returncode and "pbsreset: the toy is broken" in done.stderr
    assert not (machine.home.parent / "imported").exists()


@pytest.mark.parametrize("workers", [0, 1])
def test_pytest_fails_and_says_so_if_it_cannot_be_removed(machine, workers):
    done = run_pytest(machine, workers, TOY_STAYS="1")
    assert done.returncode == 1 and "1 passed" in done.stdout
    assert len(set((machine.home.parent / "imported").read_text().split())) == 1 + workers
    assert re.search(f"could not remove {machine.base}.*: the toy is stuck", done.stdout)


def test_each_scheduler_suspects_only_its_own_jobs():
    one, two = (f"/base/{private_tags.PREFIX}0000000{digit}/site" for digit in "12")
    jobs = [os.fsencode(f"\0PBS_JOBID=1\0TMPDIR={place}/tmp\0") for place in ("/var", one, two)]
    for index, ours in enumerate(["", one, two]):
        assert [job for job in jobs if private_tags.is_of_our_scheduler(ours, job)] == [jobs[index]]
