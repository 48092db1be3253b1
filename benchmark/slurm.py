"""Times pbsreset beside scancel and hand-written routes, on a Slurm of the caller's own."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path

import psutil

import pbsreset
from benchmark import results, shell, slurm_accounting, timing
from benchmark.results import Notes, Record
from benchmark.slurm_cluster import HandMadeSlurm
from benchmark.timing import Case, Contender, Failed

_PBSRESET = [sys.executable, "-m", "pbsreset"]
_OURS, _FORCED, _SCANCEL = "pbsreset", "pbsreset --strategy fast-kill", "scancel"
_BATCH_KILL, _KILL_FIRST = "scancel -b -f -s KILL", "kill, then scancel"
_BY_HAND, _AFRESH = "by hand", "kill everything, start afresh"
# For each case: one of ours, what it is held against, and the least that theirs / ours may be.
_TARGETS: dict[str, list[tuple[str, str, float]]] = {
    "slurm-ignoring": [(_OURS, _SCANCEL, 15), (_FORCED, _SCANCEL, 15)],
    "slurm-running": [(_OURS, _SCANCEL, 5), (_OURS, _BATCH_KILL, 1), (_OURS, _KILL_FIRST, 1)],
    "slurm-running-baseline": [(_OURS, _SCANCEL, 15)],
    "slurm-held-baseline": [(_OURS, _SCANCEL, 15)],
    "slurm-idle": [(_OURS, _BY_HAND, 1 / 1.5)],
    "slurm-private": [(_OURS, _BY_HAND, 1 / 1.25)],
    "slurm-accounting": [(slurm_accounting.OURS, slurm_accounting.BY_HAND, 1)],
    "slurm-nodes": [(slurm_accounting.MANY_NODES, slurm_accounting.ONE_NODE, 1 / 2)],
}
_MEMORY = "slurm-memory"
_FEW, MANY, _HELD = 100, 500, 10_000
_IDLE_REPEATS = 15


def _command(name: str, *arguments: str) -> Contender:
    def act() -> Notes:
        said = shell.run(*_PBSRESET, "--scheduler", "slurm", "--json", *arguments)
        return {"strategy": json.loads(said)["strategy"]}

    return Contender(name, act)


def _rival(name: str, act: Callable[[], object]) -> Contender:
    """Each takes ten seconds or more, so one run has to do."""

    def once() -> None:
        act()

    return Contender(name, once, most_runs=1)


def removals(slurm: HandMadeSlurm, scale: float) -> Iterator[Case]:
    few, many, held = (max(1, round(count * scale)) for count in (_FEW, MANY, _HELD))

    def scancel(*options: str) -> None:
        shell.run("scancel", *options, "--user", slurm.user, check=False)

    def kill_first() -> None:
        for process in slurm.job_processes():
            with suppress(psutil.NoSuchProcess):
                if process.name() != "slurmstepd":
                    process.kill()
        scancel()

    def save_baseline() -> None:
        is_set_up = (slurm.root / "slurm.conf").exists()
        if not (is_set_up and pbsreset.list_baselines(scheduler="slurm")):
            slurm.load_idle()
            pbsreset.save_baseline("saved", scheduler="slurm")

    plain = _rival(_SCANCEL, scancel)
    by_hand = [_rival(_BATCH_KILL, lambda: scancel("-b", "-f", "-s", "KILL"))]
    by_hand.append(_rival(_KILL_FIRST, kill_first))
    to_baseline = [replace(_command(_OURS, "--baseline", "saved"), prepare=save_baseline), plain]
    to_baseline.append(Contender(_AFRESH, slurm.start_afresh))
    yield Case(
        "slurm-ignoring",
        f"Slurm: {few} running jobs that ignore SIGTERM",
        lambda: slurm.load_running(few, "trap '' TERM"),
        slurm.observe,
        [_command(_OURS), _command(_FORCED, "--strategy", "fast-kill"), plain],
    )
    for name, ending, contenders in [
        ("slurm-running", "", [_command(_OURS), plain, *by_hand]),
        ("slurm-running-baseline", ", to a baseline", to_baseline),
    ]:
        title = f"Slurm: {many} running jobs{ending}"
        yield Case(name, title, lambda: slurm.load_running(many, ":"), slurm.observe, contenders)
    title = f"Slurm: {held:,} held jobs, to a baseline"
    yield Case(
        "slurm-held-baseline", title, lambda: slurm.load_held(held), slurm.observe, to_baseline
    )


def _nothing_to_do(slurm: HandMadeSlurm) -> Case:
    def ours() -> None:
        pbsreset.reset(scheduler="slurm")

    def by_hand() -> None:
        for words in (["squeue"], ["sinfo"], ["scontrol", "ping"]):
            shell.run(*words)

    def load() -> None:
        if not (slurm.root / "state").exists() or slurm.observe() or shell.run("squeue", "-htall"):
            slurm.load_idle()
        ours()

    def four_queries() -> None:
        """What it takes to see jobs, reservations, triggers and nodes, with no work on them."""
        for query in ("squeue", "scontrol show res", "strigger --get", "scontrol show node"):
            shell.run(*query.split())

    contenders = [Contender(_OURS, ours, "library"), Contender(_BY_HAND, by_hand)]
    contenders.append(Contender("the four queries alone", four_queries))
    title = "Slurm: nothing to do, beside squeue, sinfo and scontrol ping"
    return Case("slurm-idle", title, load, slurm.observe, contenders, _IDLE_REPEATS, True)


def _private_start(slurm: HandMadeSlurm) -> Case:
    proof = slurm.root / "proof"
    first_job = (
        f"sbatch -o /dev/null --wrap 'touch {proof}'; until [ -e {proof} ]; do sleep .02; done"
    )

    def until_proof(*prefix: str, start: Callable[[], None] = lambda: None) -> Notes:
        began = time.time()
        start()
        shell.run(*prefix, "sh", "-ec", first_job)
        return {"own_seconds": proof.stat().st_mtime - began}

    def load() -> None:
        slurm.stop()
        proof.unlink(missing_ok=True)

    private = [*_PBSRESET, "private", "--scheduler", "slurm", "--no-accounting", "--"]
    contenders = [
        Contender(_OURS, lambda: until_proof(*private)),
        Contender(_BY_HAND, lambda: until_proof(start=slurm.start)),
    ]
    title = "Slurm: a private one, until its first batch job has run"
    return Case("slurm-private", title, load, lambda: None, contenders, already_clean=True)


def verdict(record: Record, target: tuple[str, str, float], limit: float) -> tuple[str, bool]:
    """A rival that was stopped counts as having taken just the time allowed."""
    our_name, their_name, least = target
    ours, theirs = record.seconds(our_name), record.seconds(their_name)
    if ours is None or any(run.failure for run in record.of(our_name)):
        return f"{our_name} failed", False
    stopped = ("time limit", "had not returned")
    if not (
        theirs or all(any(s in str(r.failure) for s in stopped) for r in record.of(their_name))
    ):
        return f"{their_name} failed", False
    shown = f"{theirs.median:.3f} s" if theirs else f"stopped at {limit:g} s"
    ratio = (theirs.median if theirs else limit) / ours.median
    text = f"{our_name} {ours.median:.3f} s (n={ours.count}), {their_name} {shown}"
    return f"{text}: {ratio:.2f} times as fast, target {least:.2f}", ratio >= least


def _cases(scale: float) -> Generator[tuple[Case, str], None, None]:
    """Each with Slurm's version. Only one hand-made Slurm can have SLURM_CONF at a time."""
    with closing(HandMadeSlurm(max(1, round(MANY * scale)))) as slurm:
        for case in [*removals(slurm, scale), _nothing_to_do(slurm), _private_start(slurm)]:
            yield case, slurm.version
    with closing(slurm_accounting.HandMadeCluster()) as cluster:
        for case in slurm_accounting.cases(cluster):
            yield case, cluster.version


def measure(options: argparse.Namespace) -> bool:
    sitting, all_met = datetime.now(timezone.utc).isoformat(timespec="seconds"), True
    if options.results:
        results.read(options.results)
    with closing(_cases(options.scale)) as cases:
        for case, version in cases:
            if options.case and case.name not in options.case:
                continue
            record = Record(case.title, machine=results.machine(Slurm=version))
            repeats = options.repeats or case.repeats
            for run in timing.runs(replace(case, repeats=repeats), options.limit):
                said = run.failure or f"{run.seconds:.3f} s {run.notes.get('strategy', '')}"
                print(f"{case.name}: {run.contender}: {said}", file=sys.stderr)
                record.runs.append(replace(run, sitting=sitting))
                if options.results:
                    results.save(options.results, case.name, record)
            for target in _TARGETS[case.name]:
                text, met = verdict(record, target, options.limit)
                print(f"{case.title}: {text}: {'met' if met else 'MISSED'}")
                all_met &= met
    if _MEMORY in (options.case or [_MEMORY]):
        text, met = slurm_accounting.memory_verdict()
        print(f"{text}: {'met' if met else 'MISSED'}")
        all_met &= met
    return all_met


def main() -> int:
    top = argparse.ArgumentParser(prog="python -m benchmark.slurm", description=__doc__)
    add = top.add_argument
    add("results", type=Path, nargs="?", help="a JSON file; other cases in it are kept")
    add("--case", choices=[*_TARGETS, _MEMORY], action="append", help="default: all")
    add("--scale", type=float, default=1.0, help="multiply the loads by this")
    add("--repeats", type=int, help="runs of each quick contender (3, or 15 with nothing to do)")
    add("--limit", type=float, default=45.0, help="seconds until a contender is stopped (45)")
    options = top.parse_args()
    if not (0 < options.scale <= 10 and (options.repeats or 1) > 0 and options.limit > 0):
        top.error("--scale, --repeats and --limit must be above 0, and --scale at most 10")
    try:
        return 0 if measure(options) else 1
    except (
        Failed,
        ValueError,
        OSError,
        subprocess.SubprocessError,
        pbsreset.PbsResetError,
    ) as error:
        print(error, file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
