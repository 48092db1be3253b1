"""Runs the chosen cases, and saves the results after every run."""

import re
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from datetime import datetime, timezone
from importlib.metadata import version
from pathlib import Path

from benchmark import results, timing
from benchmark.openpbs.cases import Cases
from benchmark.openpbs.host import Host, Unfit, claimed
from benchmark.openpbs.stage import Stage
from benchmark.openpbs.warm import WarmProcess
from benchmark.results import Record
from benchmark.shell import run
from benchmark.timing import Case, Failed


def say(text: str) -> None:
    print(f"{datetime.now():%H:%M:%S} {text}", file=sys.stderr, flush=True)


def chosen(cases: Sequence[Case], names: Sequence[str]) -> list[Case]:
    """A name also stands for the cases whose names go on from it with a hyphen."""
    found: dict[str, Case] = {}
    for name in names:
        matches = {case.name: case for case in cases if f"{case.name}-".startswith(f"{name}-")}
        if not matches:
            raise Unfit(f"there is no case {name}; there are: {', '.join(c.name for c in cases)}")
        found |= matches
    return list(found.values() if names else cases)


def anonymous(text: str, host: Host) -> str:
    text = re.sub(r"(?<![\w])/[^\s'\",;:]+", "PATH", text)
    return re.sub(rf"\b{re.escape(host.server.partition('.')[0])}\b[\w.-]*", "HOST", text)


def sit(options: Namespace) -> bool:
    """Whether every case could be loaded. A contender's failure is a result like any other."""
    results.read(options.results)
    host = claimed(options.destroy, options.user)
    stage = Stage(host, say)
    with (
        closing(WarmProcess(sys.executable)) as product,
        closing(WarmProcess(options.ptl_python)) as ptl,
    ):
        ladders = {"running": options.running, "queued": options.queued}
        every = list(Cases(stage, product, ptl, options.scale).all(ladders))
        cases = chosen(every, options.cases)
        known = {one.name for case in every for one in case.contenders}
        if unknown := {*options.only, *options.skip} - known:
            raise Unfit(
                f"there is no contender {min(unknown)}; there are: {', '.join(sorted(known))}"
            )
        if options.load_only:
            for count in {case.size["queued"] for case in cases if "queued" in case.size}:
                stage.queued(count)
            complete = True
        else:
            sitting = _Sitting(host, options)
            complete = sum(map(sitting.measure, cases)) == len(cases)
    stage.enter(stage.fresh())
    return complete


class _Sitting:
    def __init__(self, host: Host, options: Namespace) -> None:
        self._host = host
        self._options = options
        self._began = f"{datetime.now(timezone.utc):%Y-%m-%dT%H:%M:%SZ}"
        self._machine = results.machine(
            pbsreset=version("pbsreset"), OpenPBS=run("qstat", "--version").split()[-1]
        )
        self._machine["sendmail"] = "yes" if Path("/usr/sbin/sendmail").exists() else "none"
        if options.scale != 1:
            self._machine["scale"] = f"{options.scale:g}"
        try:
            run(options.ptl_python, "-c", "import ptl.utils.pbs_testsuite")
            self._has_ptl = True
        except (Failed, OSError):
            self._has_ptl = False

    def measure(self, case: Case) -> bool:
        options = self._options
        names = {one.name for one in case.contenders}
        wanted = (names & set(options.only or names)) - set(options.skip)
        if not wanted:
            return True
        record = Record(case.title, dict(case.size), self._machine)
        earlier = results.read(options.results).get(case.name)
        if earlier and earlier.title == case.title:
            record.runs = [kept for kept in earlier.runs if kept.contender in names - wanted]
        if not self._has_ptl:
            # This case starts from PTL's own end state, so nobody can run it.
            lost = wanted if "ptl-between-tests" in names else wanted & {"ptl-cleanup-jobs"}
            record.skipped = dict.fromkeys(sorted(lost), "PTL cannot be imported")
            wanted -= lost
            for name in lost:
                say(f"{case.name}: skipping {name}; see --ptl-python")
        field = [one for one in case.contenders if one.name in wanted]
        case = replace(case, contenders=field, repeats=options.repeats or case.repeats)
        if not field:
            results.save(options.results, case.name, record)
        try:
            for taken in timing.runs(case, options.limit):
                outcome = taken.failure or f"{taken.seconds:.3f} s"
                say(f"{case.name}: {taken.contender}: {outcome} {_rounded(taken.notes)}")
                failure = taken.failure and anonymous(taken.failure, self._host)
                record.runs.append(replace(taken, failure=failure, sitting=self._began))
                results.save(options.results, case.name, record)
        except Failed as error:
            say(f"{case.name}: could not be loaded: {error}")
            return False
        return True


def _rounded(notes: results.Notes) -> str:
    shown = (f"{k} {v if isinstance(v, str) else round(v, 3)}" for k, v in notes.items())
    return f"({', '.join(shown)})" if notes else ""
