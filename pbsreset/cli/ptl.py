"""The command `ptl`: its options, its progress and its summary."""

from __future__ import annotations

from argparse import REMAINDER, ArgumentParser
from collections.abc import Callable, Sequence
from dataclasses import asdict
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pbsreset.cli import terminal
from pbsreset.cli.commands import Output
from pbsreset.errors import UsageError
from pbsreset.results import counted

if TYPE_CHECKING:
    from pbsreset.ptl.results import Results, Test
    from pbsreset.ptl.run import Outcome

OPTIONS = {"words", "jobs", "hosts", "failed", "results", "drop_in", "timeout", "compare"}
_RESULTS = "ptl-results"
_LONGEST_REASON = 160


def add_options(parser: ArgumentParser, folder: Callable[[str], str]) -> None:
    add = parser.add_argument
    add("--jobs", "-j", metavar="N", type=int, help="classes at once; default: two for each core")
    add("--hosts", metavar="N", type=int, help="hosts with a MoM for each class; default 1")
    add("--failed", action="store_true", help="only what failed or did not run last time")
    add("--results", metavar="DIR", type=folder, help=f"default {_RESULTS}")
    add("--timeout", metavar="SECONDS", type=float, help="for each test after its setUp")
    add("--no-drop-in", dest="drop_in", action="store_false", help="leave every revert to PTL")
    add("--compare", metavar="RESULTS", nargs="+", type=folder, help="compare runs' verdicts")
    add("words", metavar="-- ARGUMENTS", nargs=REMAINDER, help="pbs_benchpress's, such as -t NAME")


def ptl(words: Sequence[str] = (), compare: Sequence[str] = (), **options: Any) -> Output:
    words = words[1:] if words and words[0] == "--" else words
    if compare:
        if words or options:
            raise UsageError("--compare takes no other option")
        return _comparison(compare)
    from pbsreset.ptl import arguments, run

    if arguments.parse(words).only_informs:
        text = run.inform(words)
        return Output({"ok": True, "text": text}, text.splitlines())
    place = Path(options.pop("results", _RESULTS))
    with terminal.progress_line() as progress:
        if progress:
            progress("loading the tests and starting the hosts")
        outcome = run.run(words, place, partial(_tell, progress), **options)
    return _summary(outcome, place)


def _tell(progress: Callable[[str], None] | None, test: Test, results: Results) -> None:
    from pbsreset.ptl.results import seconds_of, status_of

    case, total = results.cases[test], len(results.chosen)
    done = f"{total - len(results.not_run)}/{total}"
    if progress:
        terminal.erase_progress()
        progress(f"{done} tests, {len(results.failures)} failed")
    terminal.say(f"[{done}] {status_of(case)} {'.'.join(test)} ({seconds_of(case):.1f} s)")


def _summary(outcome: Outcome, place: Path) -> Output:
    from pbsreset.ptl.results import LOAD, last_line, reason_of, status_of

    results, counts = outcome.results, outcome.results.counts()
    seconds = (datetime.now() - results.began).total_seconds()
    lines, unloadable = [], []
    for test in results.failures:
        reason = last_line(reason_of(results.cases[test]))[:_LONGEST_REASON]
        lines.append(f"{status_of(results.cases[test])} {'.'.join(test)}: {reason}")
        unloadable += [f"{test[0]}: {reason}"] if test[1] == LOAD else []
    postponed = list(map(".".join, results.run.get("postponed", {}).get("tests", ())))
    if postponed:
        lines.append(f"left for the next --failed, since not chosen now: {len(postponed)}")
    if not (results.chosen or results.cases):
        lines.append("no chosen test failed last time")
    else:
        lines += outcome.account.lines() if results.run["drop_in"] else []
        lines += [outcome.cut_short] if outcome.cut_short else []
        figures = {**counts, "not run": len(results.not_run)}
        shown = ", ".join(f"{word}: {number}" for word, number in figures.items())
        lines += [f"{shown}; in {seconds:.0f} s", f"results and logs are in {place}"]
    fields = {
        "ok": not (results.failures or results.not_run or outcome.cut_short),
        "error": outcome.cut_short,
        "counts": counts,
        "failures": list(map(".".join, results.failures)),
        "not_run": list(map(".".join, results.not_run)),
        "unloadable": unloadable,
        "postponed": postponed,
        "account": asdict(outcome.account),
        "seconds": seconds,
        "results": str(place),
    }
    return Output(fields, lines)


def _comparison(paths: Sequence[str]) -> Output:
    from pbsreset.ptl.comparison import compare

    found = compare(list(map(Path, paths)))
    lines = [
        f"{word}: {test}: "
        + "; ".join(f"{', '.join(seen)} {side}" for seen, side in zip(verdicts, found.sides))
        for word, tests in (("varies", found.varying), ("differs", found.differing))
        for test, verdicts in tests.items()
    ]
    lines += [f"ran on one side only: {test}" for test in found.on_one_side]
    total = found.same + len(found.varying) + len(found.differing)
    lines.append(
        f"{counted(total, 'test')} of {counted(found.classes, 'class')} ran on both sides; "
        f"same: {found.same}, vary {found.sides[0]}: {len(found.varying)}, "
        f"differ: {len(found.differing)}"
    )
    if found.differing:
        classes = sorted({test.partition(".")[0] for test in found.differing})
        lines.append(f"to run their classes again: -t {','.join(classes)}")
    return Output({"ok": bool(total) and not found.differing, **asdict(found)}, lines)
