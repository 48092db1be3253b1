"""Drives a fresh stand-in, through the same commands as a real OpenPBS."""

import compileall
import os
import pwd
from pathlib import Path

from pbsreset import standin
from pbsreset.testing.contract.lab import FEATURES
from tests.labs.openpbs import OpenPBSCommands

# Compile the stand-in once. In a clone nothing else does, so each test's copy would do it anew.
compileall.compile_dir(Path(standin.__file__).parent, quiet=2)


class StandInLab(OpenPBSCommands):
    real = False
    patience_seconds = 30
    features = frozenset(FEATURES) - {"two_users"}
    user = other_user = pwd.getpwuid(os.geteuid()).pw_name

    def open(self):
        from pbsreset.standin.installation import StandIn

        self.standin = self.undo.enter_context(StandIn())
        self.environment = dict(self.standin.environment)
        self.home, self.bin = Path(self.standin.home), Path(self.standin.bin)
        self.conf = Path(self.environment["PBS_CONF_FILE"])

    def qmgr(self, directive, undo=None, **options):
        return super().qmgr(directive, **options)

    def own(self, lines):
        # An orphan without the variable names a job of ours even if another stand-in left it.
        ours = {f"pid {pid} " for pid in self.processes()}
        lines = [one for one in lines if "an orphan" not in one or one.startswith(tuple(ours))]
        return [line for line in lines if "PBS_JOBID=" not in line or self.standin.server in line]

    def remove_jobs(self):
        """They go with the stand-in."""


LAB = StandInLab
