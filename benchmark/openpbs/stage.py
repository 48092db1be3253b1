"""Sets the scene for a run. Each state is built once, and kept as a cold copy of the home."""

from __future__ import annotations

import os
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path

from benchmark.openpbs import submit
from benchmark.openpbs.host import TIMEOUT_SECONDS, Host
from benchmark.openpbs.observer import Observer, complaint, ports_scarce, settings
from benchmark.shell import run
from benchmark.timing import wait_until

BASELINE = "benchmark"
PBSRESET = Path(sys.executable).with_name("pbsreset")

_LOG_LINE = b"01/01/2020 00:00:00;0100;Server@host;Req;;Type 21 request received, sock=18\n"
_LOG_FILES = 20


class Stage:
    def __init__(self, host: Host, say: Callable[[str], None]) -> None:
        self.host = host
        self.observer = Observer(host)
        self.init_script = host.exec_dir / "libexec" / "pbs_init.d"
        self._say = say
        self._folder = Path(f"{host.home}.benchmark")
        self._folder.mkdir(mode=0o700, exist_ok=True)
        # The copies of the home outlive this command. What pbsreset saved does not: it may change.
        self._records = self._folder / "pbsreset"
        _remove(self._records)
        self._records.mkdir(mode=0o700)
        self._live_records = self._records / "live"
        os.environ["PBSRESET_STATE_DIR"] = str(self._live_records)
        self._settings: dict[str, dict[str, str]] = {}

    def fresh(self) -> str:
        """As first installed."""
        return self.state("fresh", None, self._install)

    def site(self) -> str:
        """With room for every job to run at once."""
        room = "set node @default resources_available.ncpus = 100000"
        return self.state("site", self.fresh, lambda: self.host.qmgr(room))

    def queued(self, count: int) -> str:
        name = f"queued-{count}-{self.host.user.pw_name}"
        return self.state(name, self.site, lambda: self._queue_many(count))

    def paused(self) -> str:
        """With the settings of the queued states, but no job."""
        return self.state(
            "paused", self.site, lambda: self.host.qmgr("set server scheduling = False")
        )

    def array(self, count: int) -> str:
        def build() -> None:
            self.host.qmgr(f"set server max_array_size = {count}")
            qsub = ["qsub", "-f", "-J", f"1-{count}", "-o", "/dev/null", "-e", "/dev/null"]
            as_user = ["runuser", "-u", self.host.user.pw_name, "--", "env", "--chdir=/"]
            run(*as_user, *qsub, "--", "/bin/sleep", "3600")

        return self.state(f"array-{count}-{self.host.user.pw_name}", self.paused, build)

    def state(self, name: str, parent: Callable[[], str] | None, build: Callable[[], None]) -> str:
        copy = self._folder / name
        if not copy.exists():
            if parent:
                self.enter(parent())
            self._say(f"building the state {name}")
            build()
            self.host.shut_down()
            _remove(draft := self._folder / "draft")
            draft.mkdir()
            shutil.copy(self.host.conf, draft / "pbs.conf")
            run("cp", "-a", self.host.home, draft / "home")
            draft.rename(copy)
        return name

    def enter(self, state: str, jobs: int = 0) -> None:
        """Start every daemon anew, on a copy of that state."""
        self._clear()
        shutil.copy(self._folder / state / "pbs.conf", self.host.conf)
        run("cp", "-a", self._folder / state / "home", self.host.home)
        self.host.start()
        observer = self.observer
        wait_until(
            lambda: observer.dead_daemon() or complaint(observer.listing(), None, jobs),
            TIMEOUT_SECONDS,
        )

    def record(self, state: str, *arguments: str) -> None:
        """Have pbsreset, given these arguments, record a state that it is to come back to."""
        if state not in self._settings:
            self.enter(state)
            expected = settings(self.observer.listing())
            run(PBSRESET, *arguments)
            self._live_records.rename(self._records / state)
            self._settings[state] = expected

    def expect(self, recorded: str | None) -> None:
        """The end state is that one, or else has the present settings."""
        if recorded:
            run("cp", "-al", self._records / recorded, self._live_records)
        self.observer.expected = (
            self._settings[recorded] if recorded else settings(self.observer.listing())
        )

    def settle(self) -> None:
        """No contender pays for the load's unwritten pages or its connections."""
        os.sync()
        wait_until(ports_scarce, TIMEOUT_SECONDS)
        self.observer.rest()

    def submit(self, count: int) -> None:
        library = self.host.exec_dir / "lib" / "libpbs.so"
        run(sys.executable, submit.__file__, library, self.host.user.pw_name, str(count))

    def start_jobs(self, count: int) -> None:
        self.host.qmgr("set server scheduling = False")
        self.submit(count)
        self.host.qmgr("set server scheduling = True")

        limit = 30 + count / 2

        def starting(seen: int) -> str | None:
            return None if seen >= count else f"only {seen} of {count} jobs run"

        wait_until(lambda: starting(len(list(self.host.job_processes()))), limit)
        wait_until(lambda: starting(run("qstat", "-f").count("\n    session_id = ")), limit)
        # qstat sleeps if it is run twice in one second, and some contenders run it.
        time.sleep(1)

    def add_logs(self, size: int) -> None:
        logs = self._folder / f"logs-{size}"
        if not logs.exists():
            _remove(draft := self._folder / "draft")
            draft.mkdir()
            text = _LOG_LINE * -(-size // _LOG_FILES // len(_LOG_LINE))
            for day in range(1, _LOG_FILES + 1):
                (draft / f"202001{day:02}").write_bytes(text)
            draft.rename(logs)
        for log in logs.iterdir():
            (self.host.home / "server_logs" / log.name).hardlink_to(log)

    def _install(self) -> None:
        self._clear()
        run(self.init_script, "start", timeout=TIMEOUT_SECONDS)
        self.observer.expected = None
        wait_until(self.observer, TIMEOUT_SECONDS)

    def _queue_many(self, count: int) -> None:
        self.host.qmgr("set server scheduling = False")
        file = self.host.home / "datastore" / "postgresql.auto.conf"
        default = file.read_text()
        file.write_text(default + "synchronous_commit = off\n")
        run("sh", "-c", f"kill -HUP {self.host.pid('postgres')}")
        self.submit(count)
        # The datastore reads this again when it is next started, before any contender runs.
        file.write_text(default)

    def _clear(self) -> None:
        self.host.kill()
        scratch = Path("/var/tmp").glob(f"pbs.*.{self.host.server}*")
        _remove(self.host.home, self._live_records, *scratch)


def _remove(*paths: Path) -> None:
    run("rm", "-rf", "--one-file-system", "--", *paths)
