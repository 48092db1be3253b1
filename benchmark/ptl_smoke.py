"""Runs OpenPBS's smoke suite with and without the PTL drop-in, and compares verdicts and times.

It DESTROYS this host's jobs and PBS configuration, and PTL deletes files in /tmp.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from benchmark import results

_SUITE = "SmokeTest"
_SIDES = {"ptl": [], "pbsreset": ["--user-plugins", "pbsreset.testing.ptl=DropIn"]}
_HOW = {"ptl": "PTL's own set-up and tear-down", "pbsreset": "the PTL drop-in"}
_PHASES = ("setUpClass", "setUp", "tearDown", "tearDownClass")
_VERDICTS = ("ok", "FAILED", "ERROR", "SKIPPED", "TIMEDOUT")
_LINE = re.compile(r"(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3}) \w+ +(.*)")
_WARM_UP = "test_submit_job"


@dataclass
class Outcome:
    wall: float = 0.0
    phases: dict[str, float] = field(default_factory=lambda: dict.fromkeys(_PHASES, 0.0))
    verdicts: dict[str, str] = field(default_factory=dict)
    left_to_ptl: int = 0
    """How often the drop-in had to fall back."""

    @property
    def overhead(self) -> float:
        return sum(self.phases.values())


def read_log(lines: Iterable[str]) -> Outcome:
    """PTL's own log is the clock, so that nothing of ours runs on its side."""
    outcome, test, phase, since = Outcome(), None, None, datetime.min
    for match in filter(None, map(_LINE.match, lines)):
        now, text = datetime.strptime(match[1], "%Y-%m-%d %H:%M:%S,%f"), match[2].strip()
        if entered := re.fullmatch(r"Entered \w+ (setUpClass|setUp|tearDown)", text):
            following = entered[1]
        elif re.fullmatch(r"Completed \w+ (setUp|tearDown)", text):
            # The drop-in saves its baseline after this line, and says when it is done.
            following = "after setUp" if text.endswith("setUp") else None
        elif text.startswith("pbsreset: saved") and phase == "after setUp":
            phase, following = "setUp", None
        elif named := re.match(r"test name: (\w+)", text):
            test, following = named[1], None
            phase = None if phase == "tearDownClass" else phase
        elif text in _VERDICTS and test:
            outcome.verdicts[test], following = text, "tearDownClass"
        elif text == "Cleaning up temporary files":
            following = None
        else:
            outcome.left_to_ptl += text.startswith("pbsreset leaves")
            continue
        if phase in outcome.phases:
            outcome.phases[phase] += (now - since).total_seconds()
        phase, since = following, now
    return outcome


def run(side: str, benchpress: Path, tests: list[str], log: Path) -> Outcome:
    suite = benchpress.parents[1] / "tests" / "pbs_smoketest.py"
    chosen = ",".join(f"{_SUITE}.{test}" for test in tests) or _SUITE
    words = [str(benchpress), "-f", str(suite), "-t", chosen, "--tc-failure-threshold=0"]
    words += _SIDES[side]
    with tempfile.TemporaryDirectory() as folder, log.open("wb") as file:
        Path(folder).chmod(0o755)
        began = time.monotonic()
        subprocess.run(words, cwd=folder, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
        wall = time.monotonic() - began
    with log.open(errors="replace") as lines:
        outcome = read_log(lines)
    if not outcome.verdicts:
        sys.exit(f"no test ran; see {log}")
    outcome.wall = wall
    return outcome


def differences(outcomes: dict[str, Outcome]) -> list[str]:
    lines = []
    for test in sorted({test for outcome in outcomes.values() for test in outcome.verdicts}):
        verdicts = {side: one.verdicts.get(test, "not run") for side, one in outcomes.items()}
        if len(set(verdicts.values())) > 1:
            lines.append(f"{test}: " + ", ".join(f"{v} with {s}" for s, v in verdicts.items()))
    return lines


def _print(outcomes: dict[str, Outcome]) -> None:
    print(f"{'seconds':10}" + "".join(f"{name:>15}" for name in ("wall", *_PHASES, "all four")))
    for side, one in outcomes.items():
        figures = (one.wall, *one.phases.values(), one.overhead)
        print(f"{side:10}" + "".join(f"{figure:15.1f}" for figure in figures))
    for side, one in outcomes.items():
        others = [f"{test} {verdict}" for test, verdict in one.verdicts.items() if verdict != "ok"]
        print(f"{side}: {len(one.verdicts) - len(others)} ok", *others, sep=", ")
    if len(outcomes) == len(_SIDES):
        ours, theirs = outcomes["pbsreset"], outcomes["ptl"]
        print(f"set-up and tear-down are {theirs.overhead / ours.overhead:.1f} times faster")
        print(f"steps that the drop-in left to PTL: {ours.left_to_ptl}")
        print(*differences(outcomes) or ["every verdict is the same"], sep="\n")


def _save(file: Path, outcomes: dict[str, Outcome], sitting: str) -> None:
    """A side that was not run keeps its earlier figures."""
    earlier = results.read(file).get("ptl-smoke")
    runs = [run for run in earlier.runs if run.contender not in outcomes] if earlier else []
    for side, one in outcomes.items():
        notes: results.Notes = {"wall": one.wall, **one.phases, **one.verdicts}
        runs.append(results.Run(side, _HOW[side], one.overhead, notes=notes, sitting=sitting))
    size = {"tests": max(len(one.verdicts) for one in outcomes.values())}
    title = "PTL's smoke suite: set-up and tear-down"
    results.save(file, "ptl-smoke", results.Record(title, size, results.machine(), runs))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmark.ptl_smoke", description=__doc__)
    parser.add_argument("tests", nargs="*", metavar="TEST", help="such as test_submit_job")
    parser.add_argument("--yes", action="store_true", help="this host's PBS may be destroyed")
    parser.add_argument("--only", choices=list(_SIDES), help="run one side alone")
    parser.add_argument("--json", type=Path, metavar="FILE", help="add the results to this file")
    parser.add_argument("--logs", type=Path, metavar="DIR", help="where PTL's logs go")
    options = parser.parse_args()
    if not options.yes:
        parser.error("this destroys the jobs and configuration of this host's PBS; add --yes")
    if not (found := shutil.which("pbs_benchpress")):
        parser.error("pbs_benchpress is not on PATH; install PTL, and add its bin folder")
    try:
        if options.json:
            results.read(options.json)
            options.json.parent.mkdir(parents=True, exist_ok=True)
        logs = options.logs or Path(tempfile.mkdtemp(prefix="ptl-smoke-"))
        logs.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(f"PTL's logs go to {logs}", file=sys.stderr)
    benchpress, sitting = Path(found).resolve(), time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    outcomes = {}
    for side in [options.only] if options.only else _SIDES:
        # Neither side is charged for PTL's first rewrite of pbs.conf, or for the other's leavings.
        run("ptl", benchpress, [_WARM_UP], logs / "warm-up.log")
        outcomes[side] = run(side, benchpress, options.tests, logs / f"{side}.log")
    _print(outcomes)
    if options.json:
        _save(options.json, outcomes, sitting)
    return 1 if differences(outcomes) else 0


if __name__ == "__main__":
    sys.exit(main())
