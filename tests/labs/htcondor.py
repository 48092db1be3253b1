"""A private pool of the real HTCondor, started once from the condor_master on PATH."""

import atexit
import os
import pwd
import re
import shutil
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from benchmark.htcondor_pool import FOLDERS, PrivatePool
from pbsreset.testing.contract.lab import Job, Lab, wait_until

_STATES = {1: "queued", 2: "running", 3: "exiting", 4: "finished", 5: "held", 7: "suspended"}
_TO_STAY = {"running": "", "queued": "requirements = false", "held": "hold = true"}
_DAEMONS = {"master", "collector", "negotiator", "schedd", "startd", "procd"}
_SUBMITTER = "somebody@lab"
# Jobs are matched and DAGs begin without the pauses that a busy pool needs.
SETTINGS = "NEGOTIATOR_MIN_INTERVAL = 0\nNEGOTIATOR_CYCLE_DELAY = 0\n"


class GivenPool(PrivatePool):
    """The one that `pbsreset private` has started."""

    def __init__(self):
        self.root, self.user = Path(os.environ["PBSRESET_PRIVATE"]), None
        self.config, self.environment = Path(os.environ["CONDOR_CONFIG"]), {}
        self.folders = {name: self.root / "condor" / name.lower() for name in FOLDERS}
        self._master = shutil.which("condor_master")


@cache
def _shared_pool():
    if os.environ.get("PBSRESET_PRIVATE"):
        return GivenPool()
    pool = PrivatePool(slots=110, settings=SETTINGS)
    atexit.register(pool.close)
    return pool


def _users():
    if os.geteuid():
        return [pwd.getpwuid(os.geteuid()).pw_name]
    accounts = sorted(pwd.getpwall(), key=lambda account: account.pw_uid)
    return [one.pw_name for one in accounts if 1000 <= one.pw_uid < 60000][-2:]


class HTCondorLab(Lab):
    scheduler = "htcondor"
    features = frozenset({"baselines", "canary", "escapees", "force", "wipe"})

    def __init__(self, pool=None):
        users = _users()
        assert users, "root needs an ordinary user to submit jobs"
        self.user, self.other_user = users[0], users[-1]
        if len(users) > 1:
            self.features |= {"two_users"}
        super().__init__()
        self.pool = pool or _shared_pool()
        self.home = self.pool.folders["SPOOL"]
        self.environment |= self.pool.environment

    def open(self):
        if self.daemon_pids().keys() != _DAEMONS:
            self.pool.start()

    def run(self, *words, user=None, **options):
        # Without a service account, HTCondor's tools do not let root use a personal pool.
        owner = self.pool.user if str(words[0]).startswith("condor_") else None
        return super().run(*words, user=user or owner, **options)

    def description(self, script, **commands):
        """A submit description without its queue statement."""
        commands = {"executable": "/bin/sh", "arguments": script, **commands}
        lines = ["transfer_executable = false", "request_memory = 1", "request_disk = 1"]
        return "\n".join([*lines, *(f"{name} = {value}" for name, value in commands.items()), ""])

    def enqueue(self, script, count, user, state, **commands):
        text = f"{self.description(script, **commands)}{_TO_STAY[state]}\nqueue {count}\n"
        cluster = self.run("condor_submit", "-terse", "-", user=user, stdin=text).out.split(".")[0]
        return [f"{cluster}.{number}" for number in range(count)]

    def jobs(self):
        rows = self.run("condor_q", "-allusers", "-af:j", "JobStatus", "Owner").out.splitlines()
        return [
            Job(job, _STATES.get(int(status), status), user)
            for job, status, user in map(str.split, rows)
        ]

    def leftovers(self):
        found = [f"{name} {pid}" for pid, name in self._daemons() if name == "starter"]
        found += self.run("condor_q", "-allusers", "-factory", "-af", "ClusterId").out.split()
        return found + os.listdir(self.pool.folders["EXECUTE"])

    def remove_jobs(self):
        healthy = self.daemon_pids().keys() == _DAEMONS and not any(
            psutil.Process(pid).status() == psutil.STATUS_STOPPED
            for pid in self.daemon_pids().values()
        )
        with suppress(AssertionError):
            if healthy:
                self.run("condor_rm", "-all", check=False)
                wait_until(lambda: not self.jobs() and not self.leftovers(), "the jobs to go", 3)
                return
        self.pool.stop()

    def configuration(self):
        """The files, and the one kind of setting that lives in the spool: a user's priority."""
        priorities = self.run("condor_userprio", "-allusers", "-negotiator", "-long").out
        number = re.search(rf'^Name(\d+) = "{_SUBMITTER}"', priorities, re.MULTILINE)
        factor = number and re.search(
            rf"^PriorityFactor{number[1]} = (.*)", priorities, re.MULTILINE
        )
        return f"{self.pool.config.read_text()}{factor and factor[1]}"

    def change_configuration(self):
        self.run("condor_userprio", "-setfactor", _SUBMITTER, "77")
        self.undo.callback(self._forget_priority)
        wait_until(lambda: self.configuration().endswith("77.0"), "the priority to be set")

    def _forget_priority(self):
        self.run("condor_userprio", "-delete", _SUBMITTER, check=False)

    def _daemons(self):
        """Without their forks, such as those in which the schedd answers a query."""
        for process in self.pool.processes():
            with suppress(psutil.Error):
                name, parent = process.name(), process.parent()
                if name.startswith("condor_") and not (parent and parent.name() == name):
                    yield process.pid, os.path.basename(process.exe()).removeprefix("condor_")

    def daemon_pids(self):
        return {name: pid for pid, name in self._daemons() if name in _DAEMONS}

    def log_files(self):
        logs = [*self.pool.folders["LOG"].glob("*Log*"), *self.pool.folders["LOG"].glob("*history")]
        return logs + list(self.home.glob("history*"))

    def dag_folder(self):
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        folder.chmod(0o777)
        return folder


LAB = HTCondorLab
