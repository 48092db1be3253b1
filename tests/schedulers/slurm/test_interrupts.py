"""A reset that is ended while slurmctld restarts does not make its pause permanent."""

import signal
import sys

import pytest

pytestmark = pytest.mark.real("slurm")

# The real command. Its signal comes when the new slurmctld answers, before its settings are back.
INTERRUPTED_IN_THE_RESTART = """
import signal, sys
from pbsreset.cli.main import main
from pbsreset.schedulers.slurm.cluster import SlurmCluster
revive = SlurmCluster.revive
def revive_and_interrupt(cluster):
    SlurmCluster.revive = revive
    done = revive(cluster)
    signal.raise_signal(int(sys.argv[1]))
    return done
SlurmCluster.revive = revive_and_interrupt
sys.exit(main(["--scheduler", "slurm"]))
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda one: one.name)
def test_the_next_reset_keeps_partitions_up_and_a_new_one_too(lab, number):
    lab.change_configuration()
    before = lab.configuration().splitlines()
    lab.submit(state="held")
    words = sys.executable, "-c", INTERRUPTED_IN_THE_RESTART, int(number)
    assert lab.run(*words, check=False).code == (-9 if number == signal.SIGKILL else 1)
    lab.scontrol("create", "partitionname=new", "nodes=ALL")

    lab.reset()

    assert {"debug=up", "new=up"} <= set(lab.slurm("sinfo", "-ho", "%R=%a").split())
    assert set(before) <= set(lab.configuration().splitlines())
    lab.assert_empty()
