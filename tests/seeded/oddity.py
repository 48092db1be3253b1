"""One odd thing that a seeded scenario may draw."""

from collections.abc import Callable
from typing import NamedTuple


class Oddity(NamedTuple):
    name: str
    apply: Callable
    needs: frozenset[str]
    """Features of the lab, its scheduler's name, 'real', or 'state-preserved'."""
    blocks_jobs: bool
    """Whether no new job can run while it lasts."""
    dies_with_server: bool
    """Whether the scheduler itself forgets it in a crash."""


class Catalogue(list):
    def add(self, *needs, name=None, blocks_jobs=False, dies_with_server=False):
        def register(function):
            label = name or function.__name__.replace("_", "-")
            self.append(Oddity(label, function, frozenset(needs), blocks_jobs, dies_with_server))
            return function

        return register

    def draw(self, dice, lab, count, also=()):
        has = {*lab.features, lab.scheduler, "real" if lab.real else "standin", *also}
        possible = [one for one in self if one.needs <= has]
        return dice.sample(possible, min(count, len(possible)))
