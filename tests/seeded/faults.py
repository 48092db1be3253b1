"""Faults that strike before the reset that is judged. Each is given the whole scenario."""

import os
import signal
import subprocess
import time
from contextlib import suppress

import psutil

from pbsreset.testing.contract.lab import is_alive, wait_until
from tests.faults.test_interruptions import SIGNAL_AT_STEP
from tests.seeded.oddity import Catalogue

FAULTS = Catalogue()
_QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
_ENDINGS = [signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT]


def _a_daemon(scenario, spared=()):
    pids = scenario.lab.daemon_pids()
    name = scenario.dice.choice(sorted(pids.keys() - spared))
    scenario.note(name)
    return name, pids[name]


@FAULTS.add()
def dead_daemon(scenario):
    is_fragile = any(one.dies_with_server for one in scenario.settings)
    _, pid = _a_daemon(scenario, ["pbs_server"] if is_fragile else [])
    # The daemons that it has started are restarted with it.
    family = {pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))}
    scenario.found_dead |= {
        name for name, one in scenario.lab.daemon_pids().items() if one in family
    }
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not is_alive(pid), "its death")


@FAULTS.add()
def frozen_daemon(scenario):
    _, pid = _a_daemon(scenario)
    os.kill(pid, signal.SIGSTOP)
    scenario.lab.undo.callback(lambda: is_alive(pid) and os.kill(pid, signal.SIGCONT))


@FAULTS.add()
def signal_at_a_step(scenario):
    lab, dice = scenario.lab, scenario.dice
    steps = lab.reset(*scenario.arguments, "--dry-run")["steps"] or ["none"]
    number, step = dice.choice(_ENDINGS), dice.choice(steps)
    scenario.note(f"{number.name} at '{step}'")
    python, _, _, *words = lab.command(*scenario.arguments)
    outcome = lab.run(python, "-c", SIGNAL_AT_STEP, int(number), step, *words, check=False)
    assert "Traceback" not in outcome.err, outcome


@FAULTS.add()
def signal_at_any_moment(scenario):
    # Most live routes take less than a second, and a restart several.
    number, seconds = scenario.dice.choice(_ENDINGS), 0.2 + scenario.dice.expovariate(1)
    scenario.note(f"{number.name} after {seconds:.2f} s")
    with scenario.lab.spawn(*scenario.command(), **_QUIET) as reset:
        with suppress(subprocess.TimeoutExpired):
            reset.wait(seconds)
        reset.send_signal(number)


@FAULTS.add()
def rival_reset(scenario):
    rival = scenario.lab.spawn(*scenario.command(), **_QUIET)
    scenario.rivals.append(rival)
    scenario.lab.undo.callback(rival.communicate)
    scenario.lab.undo.callback(rival.kill)
    time.sleep(scenario.dice.uniform(0, 0.3))
