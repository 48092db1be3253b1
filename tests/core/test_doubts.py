"""A process that may be a job's and cannot be looked into fails every reset until it has gone."""

import os
import pwd
import subprocess
import time
from contextlib import suppress

import psutil
import pytest

from pbsreset.testing.contract.lab import is_alive, wait_until

# It knows when a job ran only while the job is there, and may not look into one process.
_FORGETFUL = """
import toy
from pbsreset.plugin import Mark
from pbsreset.toolkit.onhost import processes
processes.is_unreadable = lambda pid: pid == {pid}
class Forgetful(toy.Toy):
    def job_marks(self):
        marks = [Mark(job.stem, {user!r}, lives=[{life}]) for job in self.home.glob("*.job")]
        return {{self.session.hosts.here: marks}}
"""


@pytest.fixture
def orphan():
    script = "/bin/sleep 300 >/dev/null 2>&1 & echo $!"
    pid = subprocess.check_output(["sh", "-c", script], env={}, start_new_session=True)
    process = psutil.Process(int(pid))
    yield process
    with suppress(psutil.NoSuchProcess):
        process.kill()


def test_the_next_reset_fails_too_although_the_job_has_gone(toy, orphan):
    if orphan.ppid() != 1:
        pytest.skip("orphans do not go to init here")
    user, life = pwd.getpwuid(os.geteuid()).pw_name, (time.time() - 60, time.time() + 1)
    source = _FORGETFUL.format(pid=orphan.pid, user=user, life=life)
    toy.install("forgetful", source, schedulers={"forgetful": "forgetful:Forgetful"})
    for _ in range(2):
        outcome = toy.run(scheduler="forgetful")
        assert outcome.code == 1 and f"pid {orphan.pid} " in outcome.err
        assert toy.state() == (0, "on") and is_alive(orphan.pid)
    orphan.kill()
    wait_until(lambda: not is_alive(orphan.pid), "the orphan to end")
    assert toy.run(scheduler="forgetful").code == 0
    assert not os.path.exists(f"{toy.home}.pbsreset/journal.json")
