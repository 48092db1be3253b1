"""Odd jobs, odd settings, faults and callers, combined by a seed and judged by the witness.

SEEDS=5,100-199 runs other seeds. A seed means the same for as long as the catalogues do.
"""

import os
import random
import re

import pytest

from pbsreset.testing.contract.witness import Witness
from tests.seeded.callers import CALLERS, command_of
from tests.seeded.faults import FAULTS
from tests.seeded.jobs import JOBS
from tests.seeded.settings import SETTINGS

# Those that run by default take quick routes.
_QUICK_SEEDS, _LONG_SEEDS = (1, 4, 7), 60
# The arguments of each route, the feature that it needs, and how often it is drawn.
_ROUTES = {
    "auto": ([], "force", 3),
    "qdel": (["--strategy", "qdel"], "force", 2),
    "fast-kill": (["--strategy", "fast-kill"], "force", 2),
    "purge": (["--strategy", "purge"], "purge", 3),
    "to-baseline": (["--baseline", "saved"], "baselines", 3),
    "restore": (["--strategy", "restore", "--baseline", "saved"], "baselines", 2),
    "wipe": (["--strategy", "wipe"], "wipe", 1),
}
# PBS prints such a queue with the configuration, though it goes with its reservation.
_RESERVATION_QUEUE = re.compile(
    r"(#\n# Create and define queue R\d+\n#\n)?create queue R\d+\n(set queue R\d+ .*\n)*"
)


def seeds():
    if chosen := os.environ.get("SEEDS"):
        spans = [part.split("-") for part in chosen.split(",")]
        return [seed for span in spans for seed in range(int(span[0]), int(span[-1]) + 1)]
    marks = dict.fromkeys(range(_LONG_SEEDS), pytest.mark.long) | dict.fromkeys(_QUICK_SEEDS, ())
    return [pytest.param(seed, marks=marks[seed]) for seed in marks]


class Scenario:
    def __init__(self, lab, seed):
        self.lab, self.dice = lab, random.Random(seed)
        dice, routes = self.dice, [name for name in _ROUTES if _ROUTES[name][1] in lab.features]
        (self.route,) = dice.choices(routes, [_ROUTES[name][2] for name in routes])
        self.arguments = _ROUTES[self.route][0]
        self.jobs = JOBS.draw(dice, lab, dice.randint(1, 3))
        end_state = [] if "--baseline" in self.arguments else ["state-preserved"]
        self.settings = SETTINGS.draw(dice, lab, dice.randint(0, 3), end_state)
        self.faults = FAULTS.draw(dice, lab, dice.choice([0, 1, 1]))
        self.callers = CALLERS.draw(dice, lab, dice.randint(0, 3))
        # These are made before the jobs, and so are part of the baseline.
        self.early = [one for one in self.settings if not one.blocks_jobs and dice.random() < 0.6]
        self.found_dead, self.rivals = set(), []
        drawn = [*self.jobs, *self.settings, *self.faults, *self.callers]
        self.note(f"seed {seed}, {self.route}: {', '.join(one.name for one in drawn)}")

    def note(self, text):
        """Shown when the test fails."""
        print(text)

    def command(self):
        limit = ["--timeout", str(self.lab.timeout_seconds)]
        return command_of(
            self.lab, self.callers, self.lab.command(*self.arguments, *limit, "--json")
        )


@pytest.mark.parametrize("seed", seeds())
def test_whatever_comes_together_the_reset_succeeds_and_harms_nothing(lab, seed, monkeypatch):
    state = lab.scratch / "state"
    monkeypatch.setenv("PBSRESET_STATE_DIR", str(state))
    scenario = Scenario(lab, seed)
    witness = Witness(lab, scenario.route)
    expected = witness.defaults
    lab.set_kill_delay(1)
    for setting in scenario.early:
        setting.apply(lab)
    if "--baseline" in scenario.arguments:
        lab.reset("baseline", "save", "saved")
        expected = lab.configuration()
    for job in scenario.jobs:
        job.apply(lab)
    late = [one for one in scenario.settings if one not in scenario.early]
    for setting in late:
        setting.apply(lab)
    witness.look()
    witness.configuration = _RESERVATION_QUEUE.sub("", witness.configuration)
    for fault in scenario.faults:
        fault.apply(scenario)

    outcome = lab.run(*scenario.command(), check=False)

    assert outcome.code == 0, outcome
    assert [rival.wait(lab.timeout_seconds) for rival in scenario.rivals] in ([], [0])
    lab.assert_empty()
    assert lab.own(outcome.json["suspects"]) == []
    witness.assert_nothing_lost(expected, state, scenario.found_dead)
    assert not (state / "journal.json").exists()
    if expected or not any(one.blocks_jobs for one in late):
        lab.assert_runs_a_job()
