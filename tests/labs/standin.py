"""Drives a fresh stand-in, through the same commands as a real OpenPBS."""

import compileall
import os
import pwd
import re
from pathlib import Path

import psutil

from pbsreset import standin
from pbsreset.standin import tags
from pbsreset.testing.contract.lab import FEATURES
from tests.labs.openpbs import OpenPBSCommands

# Compile the stand-in once. In a clone nothing else does, so each test's copy would do it anew.
compileall.compile_dir(Path(standin.__file__).parent, quiet=2)


class StandInLab(OpenPBSCommands):
    real = False
    timeout_seconds = 90
    features = frozenset(FEATURES) - {"two_users"}
    user = other_user = pwd.getpwuid(os.geteuid()).pw_name
    standin = None

    def open(self):
        from pbsreset.standin.installation import StandIn

        if self.standin:
            return
        self._pids_seen = set()
        self.standin = self.undo.enter_context(StandIn())
        self.environment = dict(self.standin.environment)
        self.home, self.bin = Path(self.standin.home), Path(self.standin.bin)
        self.conf = Path(self.environment["PBS_CONF_FILE"])

    def qmgr(self, directive, undo=None, **options):
        return super().qmgr(directive, **options)

    def processes(self, name="job"):
        found = super().processes(name)
        self._pids_seen.update(found)
        return found

    def own(self, lines):
        # Parallel tests run as the same user, so pbsreset rightly reports their orphans too.
        # Keep every line about a process that this test has started, in whatever way.
        ours = {
            *self._pids_seen,
            *self._processes_with(f"{self.scratch}/"),
            *tags.wearers(self.standin.root, tags.PROGRAM, tags.JOB),
            *(child.pid for child in psutil.Process().children(recursive=True)),
        }

        def is_foreign(line):
            pid = re.search(r"\bpid (\d+) ", line)
            has_foreign_id = "PBS_JOBID=" in line and self.standin.server not in line
            return ("an orphan" in line or has_foreign_id) and not (pid and int(pid[1]) in ours)

        return [line for line in lines if not is_foreign(line)]

    def remove_jobs(self):
        """They go with the stand-in."""


LAB = StandInLab
