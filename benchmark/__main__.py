"""`python -m benchmark run` measures, and `python -m benchmark report` shows the results."""

import argparse
import sys
from pathlib import Path

from benchmark import results, table
from benchmark.openpbs.host import Unfit
from benchmark.openpbs.sitting import sit
from benchmark.timing import Failed

_CASES = """cases: idle, running-150, running-1000, queued-10000, queued-50000, queued-100000,
array-100000, baseline-1000, baseline-10000, baseline-100000, few-to-baseline, few-to-defaults,
logs, crossover-running-N and crossover-queued-N. The first words of a name, as in 'crossover',
stand for all that begin so."""


def positive(text: str) -> float:
    if not 0 < float(text) < 1e6:
        raise ValueError(text)
    return float(text)


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def counts(text: str) -> list[int]:
    return [count(word) for word in text.split(",")]


def names(text: str) -> list[str]:
    return text.split(",")


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="python -m benchmark", description=__doc__)
    commands = top.add_subparsers(dest="command", required=True)
    about = (
        "Time pbsreset beside other ways to reset OpenPBS. This deletes PBS_HOME, with its jobs, "
        "settings and logs, and keeps loaded copies in PBS_HOME.benchmark for the next time. "
        "Run it as root on a host that you can throw away."
    )
    add = commands.add_parser("run", help="measure", description=about, epilog=_CASES).add_argument
    add("results", type=Path, help="a JSON file; what is run again is replaced, the rest is kept")
    add("cases", nargs="*", metavar="case", help="default: all")
    add("--destroy", required=True, metavar="SERVER", help="the PBS server that may be destroyed")
    add("--user", required=True, help="the ordinary user who owns the jobs")
    add("--only", type=names, default=[], metavar="A,B", help="only these contenders")
    add("--skip", type=names, default=[], metavar="A,B", help="not these contenders")
    add("--repeats", type=count, help="runs of each contender; default: set for each case")
    add("--scale", type=positive, default=1.0, help="multiply every load by this")
    add("--limit", type=positive, default=300.0, help="seconds until a run has failed (300)")
    add("--running", type=counts, default=[5, 30, 150, 600], metavar="N,N", help="for crossover")
    add("--queued", type=counts, default=[30, 300, 2000, 10000], metavar="N,N", help="likewise")
    add("--ptl-python", default=sys.executable, help="a Python that can import PTL")
    add("--load-only", action="store_true", help="only build the loaded copies")
    add = commands.add_parser("report", help="print the results as Markdown").add_argument
    add("results", type=Path)
    add("--chart", type=Path, help="also draw time against job count, into a .svg or .png")
    return top


def report(options: argparse.Namespace) -> None:
    if not (records := results.read(options.results)):
        raise ValueError(f"there are no results in {options.results}; use 'run' first")
    print(table.markdown(records))
    if options.chart:
        from benchmark import chart

        chart.draw(records, options.chart)


def main() -> int:
    options = parser().parse_args()
    try:
        if options.command == "run":
            return 0 if sit(options) else 1
        report(options)
    except (Unfit, Failed, ValueError, OSError) as error:
        print(f"benchmark: {error}", file=sys.stderr)
        return 3 if isinstance(error, Unfit) else 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
