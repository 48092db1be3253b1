"""The stand-in's lab hides reports of other tests' processes, and none of its own."""

import pytest

from pbsreset.testing.contract.hiding import DETACHED, is_named
from pbsreset.testing.contract.lab import wait_until

pytestmark = pytest.mark.standin


def test_a_reported_orphan_that_is_no_jobs_reaches_the_assertions(lab):
    lab.start()
    lab.run("setsid", "-w", "sh", "-c", f"{lab.sleeper('stray')} {DETACHED} &")
    (pid,) = wait_until(lambda: lab.processes("stray"), "the orphan")

    assert is_named(pid, lab.own(lab.reset()["suspects"]))
