from random import Random

import pytest

from tests.baselines import changes

SEEDS = [1, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(2, 41))]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.thorough
def test_both_routes_return_to_a_random_baseline(site, seed):
    random, count = Random(seed), 20 if site.lab.real else 4
    changes.make(site, random, count)
    site.save(copy=True)
    # The server may since have withdrawn a MoM's copy, to send it anew.
    if site.lab.real:
        site.await_hook_copies()
    saved = site.shown()
    assert site.diff() == []
    for strategy in ("qdel", "restore"):
        changes.make(site, random, count)
        assert site.shown() != saved
        print(strategy, *site.diff(), sep="\n  ")
        site.reset(strategy)
        site.assert_shows(saved)
        assert site.diff() == []


@pytest.mark.parametrize("seed", range(1, 9))
@pytest.mark.long
def test_a_purge_keeps_a_random_configuration(site, seed):
    site.lab.submit(state="held")
    changes.make(site, Random(seed), 20 if site.lab.real else 4)
    if site.lab.real:
        site.await_hook_copies()
    before = site.shown()

    assert site.lab.reset("--strategy", "purge")["jobs_removed"] == 1

    if site.lab.real:
        site.await_hook_copies()
    site.assert_shows(before)
