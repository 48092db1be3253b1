"""Times OpenPBS's own tests under pbs_benchpress alone and under `pbsreset ptl`.

Every side runs on isolated hosts, so it needs root, and leaves this machine's PBS alone.
With --json and --logs, the slow side can be run first, by itself: --only ptl.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmark import results
from benchmark.ptl_smoke import read_log
from pbsreset.private.isolation.host import IsolatedHost
from pbsreset.ptl.installation import START_SECONDS, Ptl

_SHORT_TEST = "TestQselect.test_qselect_buffer_overflow"
_NINE = """TestPbsnodes Test_RootOwnedScript TestSchedAllPart TestqstatStateCount
    TestResvConfirmHook TestRunJobHook TestSchedPreemptEnforceResumption TestTrillionJobid
    TestReservationRequests"""
_TWELVE = """TestNodeSleepState TestHookSmokeTest TestHostResources TestResvStaleVnode
    TestSchedulerInterface TestPythonRestartSettings TestHolidays TestPartition
    Test_acl_host_server Test_acl_host_queue Test_acl_groups TestPbsModifyvnodeStateChanges"""
_ALONE = "ptl"
_OPTIONS = {"pbsreset": ["--jobs", "1"], "pbsreset-jobs-12": ["--jobs", "12"]}
_COMMAND = [sys.executable, "-m", "pbsreset", "ptl"]
# nose's empty plugin. Importing it from there puts back the names that PTL needs of older Pythons.
_NO_DROP_IN = "pbsreset.ptl.dropin=Plugin"


@dataclass(frozen=True)
class Case:
    record: str
    title: str
    tests: list[str]
    sides: tuple[str, ...]
    rounds: int = 1
    overhead_record: str | None = None
    """Where the time of set-up and tear-down goes, if it is of interest."""


_CASES = {
    "one-test": Case("ptl-one-test", "One short PTL test", [_SHORT_TEST], (_ALONE, "pbsreset"), 3),
    "nine": Case("ptl-nine", "Nine PTL classes", _NINE.split(), (_ALONE, "pbsreset-jobs-12")),
    "twelve": Case(
        "ptl-classes-whole",
        "Twelve PTL classes",
        _TWELVE.split(),
        (_ALONE, *_OPTIONS),
        overhead_record="ptl-classes",
    ),
}


def _timed(words: list[str], **options: Any) -> float:
    began = time.monotonic()
    # Exit code 1 is a failed test, which the comparison judges.
    if subprocess.run(words, stdin=subprocess.DEVNULL, **options).returncode not in (0, 1):
        sys.exit(f"{' '.join(words)} did not run")
    return time.monotonic() - began


def _alone(tests: list[str], folder: Path, rounds: int) -> list[float]:
    """Plain pbs_benchpress, on a PBS that is running already and that PTL has used before."""
    ptl = Ptl()
    (folder / "hosts").mkdir(parents=True)
    with IsolatedHost(share=[folder]) as host:
        ptl.add_users(host)
        host.start_scheduler("openpbs", timeout=START_SECONDS, stock_timing=True)

        def run(chosen: list[str]) -> float:
            words = [sys.executable, str(ptl.benchpress), "-t", ",".join(chosen)]
            words += ["--tc-failure-threshold=0", "--cumulative-tc-failure-threshold=0"]
            words += [f"--user-plugins={_NO_DROP_IN}", f"--db-name={folder}/ptl_test_results.json"]
            with (folder / "hosts/1.log").open("wb") as log:
                environment = ptl.environment(host.environment)
                return _timed(host.command(words), env=environment, stdout=log, stderr=log)

        run([_SHORT_TEST])
        return [run(tests) for _ in range(rounds)]


def _with_pbsreset(side: str, tests: list[str], folder: Path, rounds: int) -> list[float]:
    """After one short test, which builds the template. So the tests' times are not yet known."""

    def run(chosen: list[str]) -> float:
        shutil.rmtree(folder, ignore_errors=True)
        words = [*_COMMAND, *_OPTIONS[side], "--results", str(folder), "--", "-t", ",".join(chosen)]
        return _timed(words, stdout=sys.stderr)

    run([_SHORT_TEST])
    return [run(tests) for _ in range(rounds)]


def _save(file: Path, name: str, title: str, side: str, seconds: list[float], tests: int) -> None:
    """The other sides keep their earlier figures."""
    earlier = results.read(file).get(name)
    runs = [run for run in earlier.runs if run.contender != side] if earlier else []
    how = "pbs_benchpress" if side == _ALONE else " ".join(["pbsreset ptl", *_OPTIONS[side]])
    sitting = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    runs += [results.Run(side, how, one, sitting=sitting) for one in seconds]
    results.save(file, name, results.Record(title, {"tests": tests}, results.machine(), runs))


def _measure(case: Case, side: str, folder: Path, file: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    if side == _ALONE:
        seconds = _alone(case.tests, folder, case.rounds)
    else:
        seconds = _with_pbsreset(side, case.tests, folder, case.rounds)
    logs = [log.read_text(errors="replace").splitlines() for log in folder.glob("hosts/*.log")]
    if not (tests := sum(" test name: " in line for log in logs for line in log)):
        sys.exit(f"no test ran; see {folder}")
    _save(file, case.record, case.title, side, seconds, tests)
    # With twelve hosts on few cores, the sum of their set-ups is mostly waiting for a core.
    if case.overhead_record and side != "pbsreset-jobs-12":
        overhead = sum(read_log(log).overhead for log in logs)
        title = f"{case.title}: set-up and tear-down"
        _save(file, case.overhead_record, title, side, [overhead], tests)


def _print(record: results.Record) -> None:
    print(f"{record.title}, median seconds")
    medians = {side: one.median for side in record.contenders() if (one := record.seconds(side))}
    alone = medians.get(_ALONE)
    for side, median in medians.items():
        ratio = f"{alone / median:8.1f} times as fast" if alone and side != _ALONE else ""
        print(f"  {side:18}{median:8.1f}{ratio}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmark.ptl_classes", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help=f"{', '.join(_CASES)}, or CLASS,CLASS,...")
    add("--only", choices=[_ALONE, *_OPTIONS], action="append", help="run just this side")
    add("--json", type=Path, metavar="FILE", help="add the results to this file")
    add("--logs", type=Path, metavar="DIR", help="each side's results replace DIR/CASE/SIDE")
    options = parser.parse_args()
    logs = (options.logs or Path(tempfile.mkdtemp(prefix="ptl-classes-"))).absolute()
    file = (options.json or logs / "results.json").absolute()
    try:
        results.read(file)
        file.parent.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    has_differed = False
    with contextlib.ExitStack() as stack:
        # pbs_benchpress imports what it finds in the current folder, and writes there.
        stack.callback(os.chdir, Path.cwd())
        os.chdir(stack.enter_context(tempfile.TemporaryDirectory()))
        Path.cwd().chmod(0o755)
        for name in options.cases or _CASES:
            chosen = Case("ptl-chosen", name, name.split(","), (_ALONE, "pbsreset-jobs-12"))
            case = _CASES.get(name, chosen)
            folders = {side: logs / case.record / side for side in case.sides}
            for side in (one for one in case.sides if one in (options.only or case.sides)):
                _measure(case, side, folders[side], file)
            for key, record in results.read(file).items():
                if key in (case.record, case.overhead_record):
                    _print(record)
            if len(measured := [one for one in folders.values() if one.exists()]) > 1:
                has_differed |= bool(subprocess.run([*_COMMAND, "--compare", *measured]).returncode)
    return int(has_differed)


if __name__ == "__main__":
    sys.exit(main())
