"""What every scheduler's driver provides, and what can be built on that alone."""

import json
import os
import pwd
import shutil
import subprocess
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest

from pbsreset.toolkit.onhost import procfs

FEATURES = {
    "arrays": "job arrays",
    "baselines": "baselines",
    "canary": "canary jobs",
    "escapees": "a way to tie a process that left its session to its job",
    "force": "forced removal",
    "history": "job history",
    "purge": "purges",
    "reservations": "reservations",
    "survivors": "processes that outlive their finished job",
    "two_users": "two ordinary users",
    "wipe": "wipes",
}
# On a slow machine, such as an emulated one, every limit of the tests is this many times as long.
TIME_FACTOR = int(os.environ.get("PBSRESET_TEST_TIME_FACTOR", "1"))
# Whatever goes wrong, nothing that a test starts outlives this.
LIFETIME_SECONDS = 600 * TIME_FACTOR


class Job(NamedTuple):
    id: str
    state: str
    """queued, held, waiting, running, suspended, exiting, finished, or the scheduler's own word."""
    user: str


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def wait_until(condition, what, seconds=60):
    """Return the first true value of `condition()`."""
    seconds *= TIME_FACTOR
    deadline, pause = time.monotonic() + seconds, 0.02
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(pause)
        pause = min(pause * 1.5, 1)
    return value


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def identity(user):
    """Arguments for subprocess that make a command run as `user`."""
    account = pwd.getpwnam(user) if user else None
    if account is None or account.pw_uid == os.geteuid():
        return {}
    return {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}


class Lab(ABC):
    """One test's use of a scheduler. The `lab` fixture makes one, and calls `open` and `close`."""

    scheduler: str
    """The value for --scheduler."""
    real = True
    timeout_seconds = 240
    features: frozenset[str] = frozenset()
    home: Path
    user: str
    other_user: str
    """The same as `user` without the feature two_users."""

    def __init__(self):
        assert self.features <= FEATURES.keys()
        self.environment = {}
        """Added to the environment of every command, and of the test's own process."""
        self.undo = ExitStack()
        self.scratch = Path(tempfile.mkdtemp(prefix="lab-"))
        """A folder in which every user's jobs can write."""
        self.scratch.chmod(0o1777)
        self.tag = f"{self.scratch}/job/"
        """Part of the command line of every job's shell, and of `sleep`."""
        self.sleep = self.sleeper("job")
        """A shell command that sleeps for longer than any test, and that `processes` finds."""

    @abstractmethod
    def open(self):
        """Start the daemons that are down, and leave the scheduler empty and running jobs."""

    @abstractmethod
    def enqueue(self, script: Path, count: int, user: str, state: str, **options) -> list[str]:
        """Submit `exec /bin/sh SCRIPT` so that it will run, or stay queued or held; give the ids.

        With the feature arrays, the option `array=N` makes each job an array of N.
        """

    @abstractmethod
    def jobs(self) -> list[Job]:
        """Every job that the scheduler lists, subjobs and history too. Fail if it cannot say."""

    @abstractmethod
    def remove_jobs(self):
        """Get rid of all jobs, without pbsreset and in whatever state a test left the daemons."""

    @abstractmethod
    def configuration(self) -> str:
        """Text that is equal exactly when the configuration is."""

    @abstractmethod
    def change_configuration(self):
        """Make one harmless change that `configuration` shows. Take it back through `undo`."""

    @abstractmethod
    def daemon_pids(self) -> dict[str, int]:
        """The live daemons that a reset which keeps the home must not restart or crash."""

    @abstractmethod
    def log_files(self) -> list[Path]: ...

    def default_configuration(self) -> str:
        """What `configuration` gives after a wipe. Asked before a test changes anything."""
        return self.configuration()

    def set_kill_delay(self, seconds):  # noqa: B027
        """Optional: shorten the wait between SIGTERM and SIGKILL, to save time."""

    def leftovers(self) -> list[str]:
        """What an empty scheduler has none of, besides jobs: reservations, job files on a host."""
        return []

    def own(self, lines) -> list[str]:
        """Without the lines that report a job process of another installation on this machine."""
        return list(lines)

    def close(self):
        with ExitStack() as stack:
            stack.callback(shutil.rmtree, self.scratch)
            stack.push(self.undo)
            stack.callback(self.remove_jobs)
            self.kill_processes(f"{self.scratch}/")

    def require(self, *features):
        for feature in features:
            if feature not in self.features:
                pytest.skip(f"{type(self).__name__} lacks {FEATURES[feature]}")

    def run(self, *words, user=None, stdin="", check=True, environment=None, seconds=300):
        # Files rather than pipes, since a daemon that a command starts may keep them open.
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            with self.spawn(
                *words, user=user, environment=environment, stdout=out, stderr=err
            ) as process:
                try:
                    process.communicate(stdin.encode(), timeout=seconds * TIME_FACTOR)
                finally:
                    process.kill()
            out.seek(0), err.seek(0)
            texts = [file.read().decode(errors="replace") for file in (out, err)]
        outcome = Outcome(process.returncode, *texts)
        assert not (check and outcome.code), f"{words}: {outcome}"
        return outcome

    def spawn(self, *words, user=None, environment=None, **options):
        variables = {**os.environ, **self.environment}
        if switch := identity(user):
            variables |= {"HOME": pwd.getpwnam(user).pw_dir, "USER": user, "LOGNAME": user}
        return subprocess.Popen(
            [str(word) for word in words],
            env=variables | (environment or {}),
            **{"cwd": self.scratch, "stdin": subprocess.PIPE, **switch, **options},
        )

    def command(self, *arguments):
        """The words that run pbsreset on this scheduler, for `run` or `spawn`."""
        return [sys.executable, "-m", "pbsreset", *arguments, "--scheduler", self.scheduler]

    def pbsreset(self, *arguments, **options):
        # A reset that hangs should fail soon, and in its own words.
        seconds = self.timeout_seconds * TIME_FACTOR
        limit = [] if "--timeout" in arguments else ["--timeout", str(seconds)]
        return self.run(*self.command(*arguments, *limit), check=False, **options)

    def reset(self, *arguments, **options):
        """Run pbsreset, require success, and return its report."""
        outcome = self.pbsreset(*arguments, "--json", **options)
        assert outcome.code == 0 and outcome.json["ok"], outcome
        return outcome.json

    def sleeper(self, name):
        """A command like `sleep`, found by `processes(name)`. Names below job/ count as jobs'."""
        link = self.scratch / name / "sleep"
        if not link.exists():
            link.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
            link.symlink_to(shutil.which("sleep"))
        return f"{link} {LIFETIME_SECONDS}"

    def script(self, text):
        """A file that any user can run with sh, and whose shell counts as a job's process."""
        descriptor, name = tempfile.mkstemp(dir=self.tag, suffix=".sh")
        with open(descriptor, "w") as file:
            file.write(text + "\n")
        os.chmod(name, 0o755)
        return Path(name)

    def submit(self, text=None, count=1, user=None, state="running", **options):
        """Submit a shell script, by default one that sleeps. Does not wait for it to start."""
        script = self.script(text or f"exec {self.sleep}")
        return self.enqueue(script, count, user or self.user, state, **options) if count else []

    def start(self, text=None, count=1, user=None, **options):
        """Like `submit`, and wait until each job's script has begun and the scheduler says so."""
        begun = Path(tempfile.mkdtemp(dir=self.scratch))
        begun.chmod(0o1777)
        text = f": > {begun}/$$\n{text or f'exec {self.sleep}'}"
        wanted, before = count * options.get("array", 1), self.count("running")
        ids = self.submit(text, count, user, **options)
        wait_until(lambda: len(os.listdir(begun)) >= wanted, f"{wanted} jobs to begin", 120)
        if "array" in options:
            wait_until(lambda: self.count("running") >= before + wanted, "subjobs to be listed")
        else:
            self.wait_for_state(ids, "running")
        return ids

    def count(self, state):
        return sum(job.state == state for job in self.jobs())

    def wait_for_state(self, ids, state):
        wait_until(
            lambda: set(ids) <= {job.id for job in self.jobs() if job.state == state},
            f"{ids[:5]} to be {state}",
        )

    def processes(self, name="job"):
        """Pids of the live processes of all jobs, or of the `sleeper` of that name."""
        return self._processes_with(f"{self.scratch}/{name}/")

    def _processes_with(self, text):
        # Tests poll this, and psutil's cmdline takes several times as long.
        return [pid for pid in psutil.pids() if text.encode() in procfs.read(pid, "cmdline")]

    def kill_processes(self, text):
        def none_left():
            for pid in (pids := self._processes_with(text)):
                with suppress(psutil.NoSuchProcess):
                    psutil.Process(pid).kill()
            return not pids

        wait_until(none_left, f"processes of {text} to die")

    def bystander(self, user=None, environment=None):
        """A process of the jobs' user, in a session of its own, that belongs to no job."""
        process = self.spawn(
            *self.sleeper("bystander").split(),
            user=user or self.user,
            environment=environment,
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
        self.undo.callback(process.wait)
        self.undo.callback(process.kill)
        return process

    def assert_empty(self):
        """At once, with no waiting: exit 0 promises it."""
        assert [psutil.Process(pid).cmdline() for pid in self.processes()] == []
        assert self.leftovers() == []
        assert self.jobs() == []

    def assert_runs_a_job(self):
        """Another user's job runs. It may stay in the history."""
        proof = Path(tempfile.mktemp(dir=self.scratch))
        (job,) = self.submit(f"id -un > {proof}.new; mv {proof}.new {proof}", user=self.other_user)
        wait_until(proof.exists, f"new job {job} to run")
        assert proof.read_text().strip() == self.other_user
        wait_until(
            lambda: all(one.state == "finished" for one in self.jobs() if one.id == job),
            f"new job {job} to end",
        )
