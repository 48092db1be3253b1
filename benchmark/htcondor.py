"""Times pbsreset beside `condor_rm -all` on a large DAG, in a private pool on loopback."""

from __future__ import annotations

import argparse
import json
import os
import pwd
import shutil
import subprocess
import sys
from contextlib import closing, suppress
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path

import psutil

from benchmark import results, timing
from benchmark.htcondor_pool import PrivatePool
from benchmark.results import Notes, Record
from benchmark.timing import Case, Contender, Failed

_NODES, _IDLE, _RUNNING = 100_000, 1000, 100
_LOAD_SECONDS = 900
_OURS, _THEIRS = "pbsreset", "condor_rm"
# For each case: its title, what its jobs do first, and the least that theirs / ours may be.
_CASES = {
    "htcondor-ordinary": ("HTCondor: a DAG of ordinary jobs", ":", 1 / 1.5),
    "htcondor-ignoring": ("HTCondor: a DAG of jobs that ignore SIGTERM", "trap '' TERM", 10),
}


class Dag:
    """Brings the pool to the same load before each run, and sees when all of it has gone."""

    def __init__(self, pool: PrivatePool, user: str, size: dict[str, int], prelude: str) -> None:
        self._pool, self._user, self._size, self._prelude = pool, user, size, prelude
        self._folder = pool.root / "dag"
        self._loaded: list[psutil.Process] = []

    def load(self) -> None:
        self._pool.start()
        self._write_files()
        submit = ["condor_submit_dag", "-maxidle", str(self._size["idle"]), "big.dag"]
        self._pool.run(*submit, user=self._user, cwd=self._folder)
        timing.wait_until(self._not_loaded, _LOAD_SECONDS)
        self._loaded = self._job_processes()

    def observe(self) -> str | None:
        """The cheap check comes first, so that watching takes little from the contender."""
        while self._loaded:
            with suppress(psutil.NoSuchProcess):
                if self._loaded[-1].status() != psutil.STATUS_ZOMBIE:
                    return f"process {self._loaded[-1].pid} lives"
            self._loaded.pop()
        if states := self._states():
            return f"{len(states)} jobs are in the queue"
        return f"{len(left)} processes live" if (left := self._job_processes()) else None

    def _write_files(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        (self._folder / "begun").mkdir(parents=True)
        texts = {
            "node.sh": f"{self._prelude}\n: > {self._folder}/begun/$$\nexec sleep 1800\n",
            "node.sub": f"executable = /bin/sh\narguments = {self._folder}/node.sh\n"
            "transfer_executable = false\nrequest_memory = 1\nrequest_disk = 1\nqueue\n",
            "big.dag": "".join(f"JOB n{n} node.sub\n" for n in range(self._size["nodes"])),
        }
        for name, text in texts.items():
            (self._folder / name).write_text(text)
        for folder in (self._folder, self._folder / "begun"):
            shutil.chown(folder, self._user)

    def _states(self) -> list[str]:
        return self._pool.run("condor_q", "-allusers", "-af", "JobStatus").split()

    def _not_loaded(self) -> str | None:
        begun = len(os.listdir(self._folder / "begun"))
        if begun < self._size["running"]:
            return f"{begun} jobs have begun"
        idle = self._states().count("1")
        return f"{idle} jobs are idle" if idle < self._size["idle"] else None

    def _job_processes(self) -> list[psutil.Process]:
        found = []
        for process in self._pool.processes():
            with suppress(psutil.NoSuchProcess):
                name = process.name()
                if name in ("condor_dagman", "condor_shadow", "condor_starter", "sh", "sleep"):
                    found.append(process)
        return found


def contenders(pool: PrivatePool, slow: bool) -> list[Contender]:
    def ours() -> Notes:
        words = [sys.executable, "-m", "pbsreset", "--scheduler", "htcondor", "--json"]
        return {"strategy": json.loads(pool.run(*words))["strategy"]}

    def theirs() -> None:
        pool.run("condor_rm", "-all")

    # A run that is stopped at the limit gives no figure, so one is enough.
    return [Contender(_OURS, ours), Contender(_THEIRS, theirs, most_runs=1 if slow else None)]


def verdict(record: Record, least: float, limit: float) -> tuple[str, bool]:
    """A contender that was stopped counts as having taken just the time allowed."""
    ours, theirs = record.seconds(_OURS), record.seconds(_THEIRS)
    if ours is None or any(run.failure for run in record.of(_OURS)):
        return "pbsreset failed", False
    if theirs is None and not all("time limit" in str(r.failure) for r in record.of(_THEIRS)):
        return "condor_rm failed", False
    shown = [
        f"{one.median:.2f} s ({one.low:.2f} to {one.high:.2f}, n={one.count})"
        if one
        else f"stopped at {limit:g} s"
        for one in (ours, theirs)
    ]
    ratio = (theirs.median if theirs else limit) / ours.median
    text = f"pbsreset {shown[0]}, condor_rm -all {shown[1]}: {ratio:.2f} times as fast"
    return f"{text}, target {least:.2f}", ratio >= least


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="python -m benchmark.htcondor", description=__doc__)
    add = top.add_argument
    add("results", type=Path, nargs="?", help="a JSON file; other cases in it are kept")
    add("--user", help="the ordinary user who owns the jobs; needed as root")
    add("--case", choices=list(_CASES), action="append", help="default: both")
    add("--scale", type=float, default=1.0, help="multiply the load by this")
    add("--repeats", type=int, default=3, help="runs of each contender (3)")
    add("--limit", type=float, default=60.0, help="seconds until a contender is stopped (60)")
    return top


def measure(options: argparse.Namespace, user: str) -> bool:
    full = {"nodes": _NODES, "idle": _IDLE, "running": _RUNNING}
    size = {name: max(1, round(count * options.scale)) for name, count in full.items()}
    sitting, all_met = datetime.now(timezone.utc).isoformat(timespec="seconds"), True
    if options.results:
        results.read(options.results)
    with closing(PrivatePool(size["running"])) as pool:
        machine = results.machine(HTCondor=pool.run("condor_version").split()[1])
        for name in options.case or _CASES:
            title, prelude, least = _CASES[name]
            dag, record = Dag(pool, user, size, prelude), Record(title, size, machine)
            case = Case(
                name=name,
                title=title,
                load=dag.load,
                observer=dag.observe,
                contenders=contenders(pool, slow=least > 1),
                repeats=options.repeats,
            )
            for run in timing.runs(case, options.limit):
                said = run.failure or f"{run.seconds:.2f} s"
                print(f"{name}: {run.contender}: {said}", file=sys.stderr)
                record.runs.append(replace(run, sitting=sitting))
                if options.results:
                    results.save(options.results, name, record)
            text, met = verdict(record, least, options.limit)
            print(f"{title}: {text}: {'met' if met else 'MISSED'}")
            all_met &= met
    return all_met


def main() -> int:
    top = parser()
    options = top.parse_args()
    if not (0 < options.scale <= 10 and options.repeats > 0 and options.limit > 0):
        top.error("--scale, --repeats and --limit must be above 0, and --scale at most 10")
    user = options.user or pwd.getpwuid(os.geteuid()).pw_name
    if user not in {account.pw_name for account in pwd.getpwall() if account.pw_uid}:
        top.error("HTCondor takes no jobs from root; name an ordinary user with --user")
    try:
        return 0 if measure(options, user) else 1
    except (Failed, ValueError, OSError, subprocess.SubprocessError) as error:
        print(f"{error} {getattr(error, 'stderr', None) or ''}".strip(), file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
