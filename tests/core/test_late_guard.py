"""The production guard, when the disk is full and only the dead server knows of other hosts."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

_FULL = """
import os
from complete import Complete
from pbsreset.plugin import Problem, ProblemKind, SchedulerError

class Full(Complete):
    def other_hosts(self):
        return [] if (self.home / "stopped").exists() else ["far"]

    def look(self):
        if (self.home / "stopped").exists():
            raise SchedulerError("no server")
        return super().look()

    def health(self):
        problem = Problem("spool", "no space", kind=ProblemKind.FULL_DISK)
        full = [problem] if (self.home / "output").exists() else []
        return [*super().health(), *full]

    def repair(self):
        if os.environ["TOY_TROUBLE"] and (self.home / "output").exists():
            raise SchedulerError("no space")
        (self.home / "stopped").unlink(missing_ok=True)
        return ["started the daemon"]

    def cut_output(self, jobs):
        (self.home / "output").unlink()
        return ["output"]
"""


@pytest.mark.parametrize(("trouble", "code"), [("", 3), ("needs room to start", 1)])
def test_exit_3_never_follows_a_kill(toy, trouble, code):
    shutil.copy(Path(__file__).with_name("complete.py"), toy.site)
    toy.install("full", _FULL, schedulers={"full": "full:Full"})
    secret = os.urandom(8).hex()
    for name in ("1.job", "stopped", "output"):
        (toy.home / name).write_text(secret)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={"TOY_JOB": secret}) as job:
        outcome = toy.run(
            "--remote-command", "none", scheduler="full", environment={"TOY_TROUBLE": trouble}
        )
        assert outcome.code == code and "may be a production system" in outcome.err
        assert (job.poll() is None) == (toy.home / "output").exists() == (code == 3)
    assert toy.state() == (3, "on")
