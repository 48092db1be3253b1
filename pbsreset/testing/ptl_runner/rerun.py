"""Decides what --failed runs, and what it leaves for the next --failed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from pbsreset.testing.ptl_runner.results import (
    FAILURES,
    LOAD,
    NOT_RUN,
    SET_UP,
    TEAR_DOWN,
    Results,
    Saved,
    Test,
)


def narrow(results: Results, earlier: Saved, files: Mapping[str, str]) -> None:
    """Keep the chosen tests that `earlier` owes, and note the rest. `files` has each class's."""
    owed = {test for test, verdict in earlier.verdicts.items() if verdict in (*FAILURES, NOT_RUN)}
    owed |= earlier.postponed
    unloaded = [name for name, step in owed if step == LOAD]
    results.chosen = [
        test
        for test in results.chosen
        if owed & {test, (test[0], TEAR_DOWN)} or _is_among(test, files, unloaded)
    ]
    fixtures = {(suite, step) for suite, _ in results.chosen for step in (SET_UP, TEAR_DOWN)}
    left = owed - {*results.chosen, *results.cases, *fixtures}
    # Forget what the same arguments no longer choose: it was removed or renamed.
    if left and results.run["arguments"] != earlier.arguments:
        results.run["postponed"] = {"arguments": earlier.arguments, "tests": sorted(left)}


def _is_among(test: Test, files: Mapping[str, str], names: Sequence[str]) -> bool:
    """Each name is that of a class, a file or a package's folder."""
    return any(name == test[0] or Path(files[test[0]]).is_relative_to(name) for name in names)
