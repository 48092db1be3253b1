"""The command `ptl`: its options, its progress and its summary."""

from __future__ import annotations

from argparse import REMAINDER, ArgumentParser
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pbsreset.cli import terminal
from pbsreset.cli.commands import Output
from pbsreset.errors import UsageError
from pbsreset.results import counted

if TYPE_CHECKING:
    from pbsreset.ptl.results import Results, Test

OPTIONS = {
    *("words", "jobs", "hosts", "failed", "results", "drop_in", "timeout", "keep", "shard"),
    *("stock_timing", "compare", "merge"),
}
# What the summary shows of a failure's message. Its log has all of it.
_MOST_LINES, _LONGEST_LINE = 20, 300


def add_options(parser: ArgumentParser, folder: Callable[[str], str]) -> None:
    add = parser.add_argument
    add("--jobs", "-j", metavar="N", type=int, help="tests at once; default: two for each core")
    add("--failed", action="store_true", help="only what failed or did not run last time")
    add("--keep", action="store_true", help="stop at the first failure, with a shell on its host")
    add("--results", metavar="DIR", type=folder, help="default ptl-results")
    add("--timeout", metavar="SECONDS", type=float, help="for each test after its setUp")
    hosts = "N hosts in all, the server's included, for every class; default: by its @requirements"
    add("--hosts", metavar="N", type=int, help=hosts)
    add("--shard", metavar="K/N", help="run only part K of N, into ptl-results-K")
    add("--merge", metavar="RESULTS", nargs="+", type=folder, help="join the shards' results")
    add("--no-drop-in", dest="drop_in", action="store_false", help="leave every revert to PTL")
    add("--stock-timing", action="store_true", help="do not shorten the daemons' start-up pauses")
    add("--compare", metavar="RESULTS", nargs="+", type=folder, help="compare runs' verdicts")
    add("words", metavar="-- ARGUMENTS", nargs=REMAINDER, help="pbs_benchpress's, such as -t NAME")


def ptl(
    words: Sequence[str] = (),
    compare: Sequence[str] = (),
    merge: Sequence[str] = (),
    **options: Any,
) -> Output:
    words = words[1:] if words and words[0] == "--" else words
    if compare:
        if words or merge or options:
            raise UsageError("--compare takes no other option")
        return _comparison(compare)
    from pbsreset.ptl import arguments, folder, run

    chosen = run.Options(**options)
    if merge:
        if words or options.keys() - {"results"}:
            raise UsageError("--merge takes no other option than --results")
        return _summary(*folder.merge(list(map(Path, merge)), chosen.place), chosen.place)
    if arguments.parse(words).only_informs:
        text = run.inform(words)
        return Output({"ok": True, "text": text}, text.splitlines())
    with terminal.progress_line() as progress:
        outcome = run.run(words, chosen, _Display(progress, chosen.place))
    return _summary(outcome.results, outcome.cut_short, chosen.place)


class _Display:
    """Shows a run on stderr as it goes."""

    def __init__(self, progress: Callable[[str], None] | None, place: Path) -> None:
        self._progress, self._place = progress, place
        self._show_progress("loading the tests and starting the hosts")

    def _show_progress(self, text: str) -> None:
        if self._progress:
            self._progress(text)

    def _say(self, *lines: str) -> None:
        if self._progress:
            terminal.erase_progress()
        terminal.say("\n".join(lines))

    def _give_up_terminal(self, *lines: str) -> None:
        self._show_progress("")
        self._say(*lines)
        self._progress = None

    def tests_found(self, origins: Sequence[str]) -> None:
        self._say(f"running the tests in {', '.join(origins)}")

    def running(self, tests: Sequence[Test], results: Results) -> None:
        # With the classes' names, few of several tests would fit on the line.
        names = ", ".join(test[1] if tests[1:] else ".".join(test) for test in tests)
        self._show_progress(f"{_done(results)}, {len(results.failures)} failed: {names}")

    def verdict(self, test: Test, results: Results) -> None:
        from pbsreset.ptl.results import seconds_of, status_of

        case = results.cases[test]
        self._say(
            f"[{_done(results)}] {status_of(case)} {'.'.join(test)} ({seconds_of(case):.1f} s)"
        )

    def debugger_opens(self) -> None:
        self._give_up_terminal("pdb has the terminal, and the test no time limit")

    def shell_opens(self, test: Test, results: Results) -> None:
        self._give_up_terminal(
            *_failure(test, results, self._place),
            "this shell is on that test's host; leave it to remove the host",
        )


def _done(results: Results) -> str:
    return f"{len(results.chosen) - len(results.not_run)}/{len(results.chosen)}"


def _failure(test: Test, results: Results, place: Path) -> list[str]:
    from pbsreset.ptl import folder
    from pbsreset.ptl.results import status_of

    cause, lines = results.cause_of(test), []
    for file, number, source in cause.places:
        lines += [
            f"{file}:{number}",
            *(f"    {line}" for line in source.splitlines()[:_MOST_LINES]),
        ]
    message = cause.message.splitlines()
    lines += [line[:_LONGEST_LINE] for line in message[:_MOST_LINES]]
    if hidden := len(message[_MOST_LINES:]):
        lines.append(f"... and {counted(hidden, 'more line')}")
    if (logs := folder.Folder(place).logs_of(test)).exists():
        lines.append(f"logs: {logs}")
    return [f"{status_of(results.cases[test])} {'.'.join(test)}", *(f"  {one}" for one in lines)]


def _summary(results: Results, cut_short: str | None, place: Path) -> Output:
    from pbsreset.ptl.results import LOAD

    counts, seconds = results.counts(), results.seconds
    lines = [line for test in results.failures for line in _failure(test, results, place)]
    postponed = list(map(".".join, results.run.get("postponed", {}).get("tests", ())))
    if postponed:
        lines.append(f"left for the next --failed, since not chosen now: {len(postponed)}")
    if not (results.chosen or results.cases or "shard" in results.run):
        lines.append("no chosen test failed last time")
    else:
        lines += results.account.lines() if results.run["drop_in"] else []
        lines += [cut_short] if cut_short else []
        figures = {**counts, "not run": len(results.not_run)}
        shown = ", ".join(f"{word}: {number}" for word, number in figures.items())
        lines += [f"{shown}; in {seconds:.0f} s", f"results and logs are in {place}"]
    fields = {
        "ok": not (results.failures or results.not_run or cut_short),
        "error": cut_short,
        "counts": counts,
        "failures": list(map(".".join, results.failures)),
        "causes": {".".join(test): asdict(results.cause_of(test)) for test in results.failures},
        "not_run": list(map(".".join, results.not_run)),
        "unloadable": [
            f"{test[0]}: {results.cause_of(test).headline}"
            for test in results.failures
            if test[1] == LOAD
        ],
        "postponed": postponed,
        "account": asdict(results.account),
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
