"""Measures the README's figures in one run, and judges each as a ratio. Run it as root.

It needs Slurm with accounting and OpenPBS installed, and touches neither of the machine's own.
"""

from __future__ import annotations

import argparse
import compileall
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple

import pbsreset
from benchmark import results, slurm, slurm_accounting, suite, table, timing
from benchmark.openpbs import headline as openpbs
from benchmark.openpbs.headline import IN_A_TEST_RUN, INIT_SCRIPT
from benchmark.results import Record
from benchmark.slurm_accounting import BY_HAND, MANY_NODES, MOST_MEGABYTES, ONE_NODE
from benchmark.slurm_cluster import HandMadeSlurm
from benchmark.targets import Entry, Records
from benchmark.timing import Case, Contender, Failed
from pbsreset.testing import IsolatedHost

_LIMIT_SECONDS = 400.0
_OURS, _MEMORY = "pbsreset", "slurm-memory"


class Row(NamedTuple):
    title: str
    ours: Entry
    rival: str
    theirs: Entry
    least: float
    """The target: the least that their time over ours may be."""

    def seconds(self, records: Records) -> tuple[float, float] | None:
        """The two medians. None if either is missing, or any of their runs has failed."""
        medians = []
        for case, contender in (self.ours, self.theirs):
            found = records[case].seconds(contender) if case in records else None
            if not found or any(run.failure for run in records[case].of(contender)):
                return None
            medians.append(found.median)
        return medians[0], medians[1]


def _row(title: str, case: str, rival: str, least: float, theirs: Entry | None = None) -> Row:
    return Row(title, (case, _OURS), rival, theirs or (case, rival), least)


GAINS = [
    _row("30 one-job tests on a private Slurm, start and resets included", "suite", suite.STOCK, 3),
    _row("The same, each waiting for sacct", "suite-accounting", suite.STOCK, 5),
    _row("A private OpenPBS, until its node is free", "private-start", INIT_SCRIPT, 8),
    _row("10,000 queued jobs on a private OpenPBS", "private-queued", "qdel", 10),
    _row(
        "10,000 queued jobs on the machine's OpenPBS",
        "machine-queued",
        "restarting an empty one",
        2.5,
        ("machine-restart", INIT_SCRIPT),
    ),
    _row("500 running Slurm jobs, to a baseline", "slurm-running-baseline", "scancel", 15),
    _row("10,000 held Slurm jobs, to a baseline", "slurm-held-baseline", "scancel", 15),
]
"""The rows of the chart."""
ROWS = [
    *GAINS,
    Row(
        "A job and a setting on two hosts, in a test run",
        ("hosts-2-test-run", IN_A_TEST_RUN),
        "one host",
        ("hosts-1-test-run", IN_A_TEST_RUN),
        0.5,
    ),
    _row("The same, as a command", "hosts-2", "one host", 0.5, ("hosts-1", _OURS)),
    _row("3 Slurm nodes, until sacct shows a first job", "slurm-accounting", BY_HAND, 1),
    Row("32 Slurm nodes", ("slurm-nodes", MANY_NODES), "one node", ("slurm-nodes", ONE_NODE), 0.5),
]


def _slurm_loads(scale: float) -> Iterator[Case]:
    with closing(HandMadeSlurm(max(1, round(slurm.MANY * scale)))) as cluster:
        for case in slurm.removals(cluster, scale):
            if case.name.endswith("-baseline"):
                rivals = [replace(one, most_runs=1) for one in case.contenders[1:]]
                yield replace(case, contenders=[case.contenders[0], *rivals])


def _slurm_cluster(_scale: float) -> Iterator[Case]:
    with closing(slurm_accounting.HandMadeCluster()) as cluster:
        yield from slurm_accounting.cases(cluster)
    weigh = Contender(_OURS, lambda: {"megabytes": slurm_accounting.megabytes()[0]})
    title = "Slurm: 3 nodes with accounting, weighed after a job"
    yield Case(_MEMORY, title, lambda: None, lambda: None, [weigh], 1, already_clean=True)


class Part(NamedTuple):
    """Cases that are measured in a process of their own."""

    cases: Callable[[float], Iterator[Case]]
    openpbs_hosts: int = 0
    """If it needs an OpenPBS, on how many isolated hosts."""
    stock_timing: bool = False


_PARTS = {
    "suite": Part(suite.cases),
    "machine-openpbs": Part(openpbs.on_the_machines, 1, stock_timing=True),
    "private-openpbs": Part(openpbs.on_a_private_one, 1),
    "one-host": Part(openpbs.after_a_test, 1),
    "two-hosts": Part(openpbs.after_a_test, 2),
    "slurm-cluster": Part(_slurm_cluster),
    "slurm-loads": Part(_slurm_loads),
}


def markdown(records: Records) -> str:
    heads = ["Case", "pbsreset (s)", "Against", "That (s)", "Times as fast", "Target", "Met"]
    rows = []
    for row in ROWS:
        cells = ["", row.rival, "", "", f"{row.least:g}", "not measured"]
        if seconds := row.seconds(records):
            ours, theirs, ratio = map(table.figure, [*seconds, seconds[1] / seconds[0]])
            is_met = seconds[1] / seconds[0] >= row.least
            cells = [
                ours,
                row.rival,
                theirs,
                ratio,
                f"{row.least:g}",
                "yes" if is_met else "**no**",
            ]
        rows.append([row.title, *cells])
    parts = [table.laid_out(heads, rows), table.figures(records)]
    if size := (records[_MEMORY].noted(_OURS, "megabytes") if _MEMORY in records else None):
        weight = f"{size.high:.0f} MB as PSS; the target is under {MOST_MEGABYTES}"
        parts.insert(1, f"A private Slurm with 3 nodes and accounting takes {weight}.")
    return "\n\n".join(parts)


def _measure_here(options: argparse.Namespace) -> None:
    machine = results.machine(**({"scale": f"{options.scale:g}"} if options.scale != 1 else {}))
    for case in _PARTS[options.parts[0]].cases(options.scale):
        record = Record(case.title, machine=machine)
        repeated = replace(case, repeats=options.repeats or case.repeats)
        for run in timing.runs(repeated, _LIMIT_SECONDS):
            said = run.failure or f"{run.seconds:.3f} s"
            print(
                f"{datetime.now():%H:%M:%S} {case.name}: {run.contender}: {said}", file=sys.stderr
            )
            record.runs.append(replace(run, sitting=options.sitting))
            results.save(options.results, case.name, record)


def _measure(name: str, options: argparse.Namespace, sitting: str) -> bool:
    part, file = _PARTS[name], options.results.resolve()
    words = [sys.executable, "-m", "benchmark.headline", str(file), name, f"--sitting={sitting}"]
    words += [f"--scale={options.scale}", f"--repeats={options.repeats}"]
    if not part.openpbs_hosts:
        return not subprocess.run(words).returncode
    with IsolatedHost(hosts=part.openpbs_hosts - 1, share=[file.parent]) as host:
        # Root's login scripts, which are the machine's, would slow each ssh.
        script = f"useradd --create-home {openpbs.USER} && usermod --shell /bin/sh root"
        for one in host.names:
            host.run(["sh", "-c", script], on=one, check=True, stdout=subprocess.DEVNULL)
        host.start_scheduler("openpbs", stock_timing=part.stock_timing)
        return not host.run(words).returncode


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmark.headline", description=__doc__)
    add = parser.add_argument
    add("results", type=Path, help="a JSON file; what is run again is replaced, the rest is kept")
    add("parts", nargs="*", metavar="part", help=f"default: all of {', '.join(_PARTS)}")
    add("--chart", type=Path, help="also draw the README's chart, into a .svg or .png")
    add("--report", action="store_true", help="measure nothing, and show the file's results")
    add("--scale", type=float, default=1.0, help="multiply the loads by this")
    add("--repeats", type=int, default=0, help="runs of pbsreset; default: set for each case")
    # The run that a part belongs to. With it, this process is that part's own.
    add("--sitting", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(_PARTS):
        parser.error(f"there is no part {min(unknown)}; there are: {', '.join(_PARTS)}")
    if not (0 < options.scale <= 10 and options.repeats >= 0):
        parser.error("--scale must be above 0 and at most 10, and --repeats not negative")
    return options


def main() -> int:
    options = _options()
    results.read(options.results)
    if options.sitting:
        _measure_here(options)
        return 0
    os.environ["PATH"] += ":/usr/sbin"
    # As an install does. An editable one would compile some modules anew in every process.
    compileall.compile_dir(Path(pbsreset.__file__).parent, quiet=1)
    sitting = datetime.now(timezone.utc).isoformat(timespec="seconds")
    wanted = [] if options.report else options.parts or _PARTS
    failed = [name for name in wanted if not _measure(name, options, sitting)]
    records = results.read(options.results)
    print(markdown(records))
    if options.chart:
        from benchmark import chart

        gains = [(row.title, row.rival, *found) for row in GAINS if (found := row.seconds(records))]
        chart.draw_gains(gains, options.chart)
    if failed:
        raise Failed(f"could not finish {', '.join(failed)}")
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (Failed, ValueError, OSError, pbsreset.PbsResetError) as error:
        sys.exit(f"benchmark: {error}")
