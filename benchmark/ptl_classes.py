"""Runs twelve classes of OpenPBS's tests under PTL alone, with the drop-in, and twelve at once.

Every side runs on isolated hosts, so it needs root, and leaves this machine's PBS alone.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmark import results
from benchmark.ptl_smoke import read_log

_CLASSES = """TestNodeSleepState TestHookSmokeTest TestHostResources TestResvStaleVnode
    TestSchedulerInterface TestPythonRestartSettings TestHolidays TestPartition
    Test_acl_host_server Test_acl_host_queue Test_acl_groups TestPbsModifyvnodeStateChanges"""
_SIDES = {
    "ptl": ["--jobs", "1", "--no-drop-in"],
    "pbsreset": ["--jobs", "1"],
    "pbsreset-jobs-12": ["--jobs", "12"],
}
_TITLES = {
    "ptl-classes": "Classes of PTL's tests: set-up and tear-down",
    "ptl-classes-whole": "Classes of PTL's tests: the whole run",
}
_COMMAND = [sys.executable, "-m", "pbsreset", "ptl"]


def _run(side: str, classes: list[str], folder: Path) -> tuple[float, float, int]:
    """The seconds of set-up and tear-down, those of the whole command, and the number of tests."""
    words = [*_COMMAND, *_SIDES[side], "--results", str(folder), "--", "-t", ",".join(classes)]
    began = time.monotonic()
    # Exit code 1 is a failed test, which the comparison judges.
    if subprocess.run(words, stdout=sys.stderr).returncode not in (0, 1):
        sys.exit(f"{side} did not run")
    wall = time.monotonic() - began
    logs = [log.read_text(errors="replace").splitlines() for log in folder.glob("hosts/*.log")]
    if not (tests := sum(" test name: " in line for log in logs for line in log)):
        sys.exit(f"no test ran; see {folder}")
    return sum(read_log(log).overhead for log in logs), wall, tests


def _save(file: Path, case: str, seconds: dict[str, float], size: dict[str, int]) -> None:
    """A side that was not run keeps its earlier figure."""
    earlier = results.read(file).get(case)
    runs = [run for run in earlier.runs if run.contender not in seconds] if earlier else []
    sitting = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    for side, figure in seconds.items():
        how = " ".join(["pbsreset ptl", *_SIDES[side]])
        runs.append(results.Run(side, how, figure, sitting=sitting))
    results.save(file, case, results.Record(_TITLES[case], size, results.machine(), runs))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmark.ptl_classes", description=__doc__)
    parser.add_argument("classes", nargs="*", metavar="CLASS", default=_CLASSES.split())
    parser.add_argument("--only", choices=list(_SIDES), action="append", help="run just this side")
    parser.add_argument("--json", type=Path, metavar="FILE", help="add the results to this file")
    parser.add_argument("--logs", type=Path, metavar="DIR", help="where each side's results go")
    options = parser.parse_args()
    try:
        if options.json:
            results.read(options.json)
            options.json.parent.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    logs = options.logs or Path(tempfile.mkdtemp(prefix="ptl-classes-"))
    found = {side: _run(side, options.classes, logs / side) for side in options.only or _SIDES}
    print(f"{'seconds':18}{'set-up and tear-down':>22}{'whole run':>12}")
    for side, (overhead, wall, _) in found.items():
        print(f"{side:18}{overhead:22.1f}{wall:12.1f}", flush=True)
    if options.json:
        size = {"classes": len(options.classes), "tests": max(one[2] for one in found.values())}
        # With twelve hosts on few cores, the sum of their set-ups is mostly waiting for a core.
        serial = {side: one[0] for side, one in found.items() if side != "pbsreset-jobs-12"}
        _save(options.json, "ptl-classes", serial, size)
        _save(options.json, "ptl-classes-whole", {s: one[1] for s, one in found.items()}, size)
    folders = [str(logs / side) for side in _SIDES if (logs / side).exists()]
    return subprocess.run([*_COMMAND, "--compare", *folders]).returncode if folders[1:] else 0


if __name__ == "__main__":
    sys.exit(main())
