"""Compares the verdicts of runs with the drop-in and without."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pbsreset.errors import UsageError
from pbsreset.ptl import folder, results
from pbsreset.ptl.results import NOT_RUN, SET_UP, TEAR_DOWN, Saved, Test


@dataclass(frozen=True)
class Comparison:
    """Each list names tests as CLASS.TEST."""

    sides: tuple[str, str]
    classes: int
    same: int
    differing: dict[str, tuple[list[str], list[str]]]
    """With each side's verdicts. The second side had one that the first never had."""
    varying: dict[str, tuple[list[str], list[str]]]
    """The first side disagrees with itself, and has had every verdict of the second."""
    on_one_side: list[str]


def compare(paths: Sequence[Path]) -> Comparison:
    """PTL alone against the drop-in. Among runs of one kind, the first against the others."""
    if len(paths) < 2:
        raise UsageError("--compare needs the results of at least two runs")
    runs = [results.read(path / folder.RESULTS if path.is_dir() else path) for path in paths]
    groups = [run for run in runs if not run.drop_in], [run for run in runs if run.drop_in]
    sides = "under PTL alone", "with the drop-in"
    if not all(groups):
        groups, sides = (runs[:1], runs[1:]), ("in the first run", "later")
    fixtures = {test for run in runs for test in run.verdicts if test[1] in (SET_UP, TEAR_DOWN)}
    first, second = (_verdicts(group, fixtures) for group in groups)
    both = sorted(first.keys() & second.keys())
    differing, varying = {}, {}
    for test in both:
        if not set(second[test]) <= set(first[test]):
            differing[".".join(test)] = first[test], second[test]
        elif len(set(first[test])) > 1:
            varying[".".join(test)] = first[test], second[test]
    return Comparison(
        sides,
        classes=len({suite for suite, _ in both}),
        same=len(both) - len(differing) - len(varying),
        differing=differing,
        varying=varying,
        on_one_side=sorted(map(".".join, first.keys() ^ second.keys())),
    )


def _verdicts(runs: Sequence[Saved], fixtures: set[Test]) -> dict[Test, list[str]]:
    """A fixture that passes leaves no record, so it has passed wherever a test of its class ran."""
    found: dict[Test, list[str]] = {}
    for run in runs:
        ran = {test: verdict for test, verdict in run.verdicts.items() if verdict != NOT_RUN}
        classes = {suite for suite, _ in ran.keys() - fixtures}
        passed = {fixture: "PASS" for fixture in fixtures if fixture[0] in classes}
        for test, verdict in (passed | ran).items():
            found.setdefault(test, []).append(verdict)
    return found
