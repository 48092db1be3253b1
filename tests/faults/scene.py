"""An installation with something to lose, the ways to break it, and what must hold afterwards."""

import os
import shutil
import signal
import tempfile
import uuid
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from pbsreset.testing.contract.lab import is_alive, wait_until
from pbsreset.testing.contract.witness import files_under, whole_lines
from tests.labs.openpbs import LOCKS

DAEMONS = [*LOCKS, "datastore"]
PID_FILES = {**LOCKS, "datastore": "datastore/postmaster.pid"}
ROUTES = {
    "qdel": ["--strategy", "qdel"],
    "fast-kill": ["--strategy", "fast-kill"],
    "purge": ["--strategy", "purge"],
    "to-baseline": ["--baseline", "saved"],
    "restore": ["--strategy", "restore", "--baseline", "saved"],
    "wipe": ["--strategy", "wipe"],
}


class Scene:
    def __init__(self, lab):
        self.lab = lab
        self.state = lab.scratch / "state"
        self.archives = self.state / "archives"
        self.bystander = lab.bystander()
        self.planted, self.earlier_lines = [], set()
        self.expected = None

    def prepare(self, route):
        """Note what the configuration must be after this route, and make it matter."""
        if route == "wipe":
            self.expected = self.lab.default_configuration()
            return
        self.lab.hook("tick", "periodic", "import pbs\npbs.event().accept()\n", freq=600)
        self.expected = self.lab.configuration()
        if "--baseline" in ROUTES[route]:
            self.lab.reset("baseline", "save", "saved")

    def load(self, route="qdel"):
        lab = self.lab
        if route in ("to-baseline", "restore", "wipe"):
            lab.change_configuration()
        lab.submit(state="held")
        lab.start(f"(setsid {lab.sleep} &); exec {lab.sleep}", count=2)
        wait_until(lambda: len(lab.processes()) >= 4, "the escapees")
        for file in lab.log_files():
            self.planted.append(f"planted {uuid.uuid4()}".encode())
            with file.open("ab") as log:
                log.write(self.planted[-1] + b"\n")
        self.earlier_lines |= whole_lines(lab.log_files())

    def archive_elsewhere(self):
        """Returns the arguments that put archives on another file system."""
        self.archives = Path(tempfile.mkdtemp(dir="/dev/shm"))
        self.lab.undo.callback(shutil.rmtree, self.archives)
        return ["--archive-dir", str(self.archives)]

    def pid(self, daemon):
        return int((self.lab.home / PID_FILES[daemon]).read_text().split()[0])

    def kill(self, *daemons):
        for daemon in daemons:
            main = psutil.Process(self.pid(daemon))
            victims = [main, *(main.children() if daemon == "datastore" else [])]
            for victim in victims:
                with suppress(psutil.NoSuchProcess):
                    victim.kill()
            wait_until(lambda: not any(is_alive(one.pid) for one in victims), "its death")  # noqa: B023

    def freeze(self, daemon):
        main = psutil.Process(self.pid(daemon))
        for victim in [main, *(main.children() if daemon == "datastore" else [])]:
            victim.suspend()
            self.lab.undo.callback(_thaw, victim.pid)

    def keep_spare_home(self):
        """For a test that ruins the home: whatever happens, the next test gets a working one."""
        lab, remove_jobs = self.lab, self.lab.remove_jobs

        def mend():
            if lab.real and lab.pbsreset("status").code:
                lab.reset("--no-preserve-state")
            remove_jobs()

        lab.remove_jobs = mend

    def assert_logs_whole(self):
        files = [*self.lab.log_files(), *files_under(self.archives)]
        lines = Counter(line for file in files for line in file.read_bytes().split(b"\n"))
        assert [lines[line] for line in self.planted] == [1] * len(self.planted)
        assert self.earlier_lines - lines.keys() == set()

    def assert_reached(self):
        lab = self.lab
        lab.assert_empty()
        assert lab.daemon_pids().keys() == LOCKS.keys()
        for daemon in DAEMONS:
            assert psutil.Process(self.pid(daemon)).status() != psutil.STATUS_STOPPED
        assert self.bystander.poll() is None
        assert self.expected is None or lab.configuration() == self.expected
        assert "synchronous" not in (lab.home / "datastore/postgresql.auto.conf").read_text()
        assert not (self.state / "journal.json").exists()
        self.assert_logs_whole()


def _thaw(pid):
    if is_alive(pid):
        os.kill(pid, signal.SIGCONT)
