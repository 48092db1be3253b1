"""What pbsreset is meant to achieve, judged from the results."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from benchmark.results import Record

Records = Mapping[str, Record]
Entry = tuple[str, str]
"""A case, and a contender in it."""

_FASTER = [
    (("running-150", "pbsreset-library"), ("running-150", "ptl-cleanup-jobs"), 10),
    (("running-150", "pbsreset"), ("running-150", "qdel"), 2),
    (("running-1000", "pbsreset"), ("running-1000", "qdel"), 10),
    (("running-1000", "pbsreset"), ("running-1000", "kill"), 1),
    (("running-1000", "pbsreset"), ("running-1000", "kill-with-mom"), 1),
    (("queued-10000", "pbsreset"), ("queued-10000", "qdel"), 8),
    (("baseline-10000", "pbsreset"), ("queued-10000", "qdel"), 15),
    (("few-to-baseline", "pbsreset-library"), ("few-to-baseline", "ptl-between-tests"), 15),
    (("few-to-defaults", "pbsreset"), ("few-to-defaults", "stop-delete-start"), 10),
    (("ptl-smoke", "pbsreset"), ("ptl-smoke", "ptl"), 8),
    (("ptl-classes", "pbsreset"), ("ptl-classes", "ptl"), 12),
    (("ptl-classes-whole", "pbsreset-jobs-12"), ("ptl-classes-whole", "ptl"), 10),
    (("ptl-nine", "pbsreset-jobs-12"), ("ptl-nine", "ptl"), 12),
    (("ptl-one-test", "pbsreset"), ("ptl-one-test", "ptl"), 5),
]
_MOST_MEGABYTES = 150
_MOST_CONNECTIONS = 6
_AUTO_SLACK = 1.5


@dataclass(frozen=True)
class Verdict:
    subject: Entry
    measure: str
    value: float | None
    """None if a figure that it needs is missing."""
    relation: str
    bound: float
    others: tuple[Entry, ...] = ()

    def met(self, records: Records) -> bool | None:
        """One failed run of pbsreset misses the target, however quick the others were."""
        case, contender = self.subject
        if any(run.failure for run in records[case].of(contender)):
            return False
        if self.value is None:
            return None
        return {
            "at least": self.value >= self.bound,
            "at most": self.value <= self.bound,
            "under": self.value < self.bound,
        }[self.relation]


def verdicts(records: Records) -> list[Verdict]:
    every = [
        *_idle(records),
        *_faster(records),
        *_growth(records),
        *_any_load(records),
        *_memory(records),
        *_crossovers(records),
    ]
    return [one for one in every if one.subject[0] in records]


def _median(records: Records, entry: Entry) -> float | None:
    case, contender = entry
    summary = records[case].seconds(contender) if case in records else None
    return summary.median if summary else None


def _highest(records: Records, entry: Entry, note: str) -> float | None:
    case, contender = entry
    summary = records[case].noted(contender, note) if case in records else None
    return summary.high if summary else None


def _ratio(one: float | None, other: float | None) -> float | None:
    return one / other if one and other else None


def _idle(records: Records) -> Iterator[Verdict]:
    library, command = ("idle", "pbsreset-library"), ("idle", "pbsreset")
    others = (("idle", "three-queries"), ("idle", "python-start"))
    queries, start = (_median(records, entry) for entry in others)
    ratio = _ratio(_median(records, library), queries)
    yield Verdict(library, "time / three-queries", ratio, "at most", 1.5, others[:1])
    connections = _highest(records, library, "connections")
    yield Verdict(library, "connections", connections, "at most", _MOST_CONNECTIONS)
    ratio = _ratio(_median(records, command), queries and start and 1.5 * queries + start)
    measure = "time / (1.5 three-queries + python-start)"
    yield Verdict(command, measure, ratio, "at most", 1, others)


def _faster(records: Records) -> Iterator[Verdict]:
    for ours, theirs, factor in _FASTER:
        ratio = _ratio(_median(records, theirs), _median(records, ours))
        yield Verdict(ours, f"times as fast as {theirs[1]}", ratio, "at least", factor, (theirs,))


def _growth(records: Records) -> Iterator[Verdict]:
    for contender in ("pbsreset", "pbsreset-restore"):
        large, small = ("baseline-100000", contender), ("baseline-1000", contender)
        ratio = _ratio(_median(records, large), _median(records, small))
        yield Verdict(large, "time / time for a hundredth of the jobs", ratio, "under", 2, (small,))


def _any_load(records: Records) -> Iterator[Verdict]:
    for ours in [
        ("queued-50000", "pbsreset"),
        ("array-100000", "pbsreset"),
        ("array-100000", "pbsreset-to-baseline"),
    ]:
        restore = (ours[0], "pbsreset-restore")
        ratio = _ratio(_median(records, ours), _median(records, restore))
        yield Verdict(ours, "time / restore", ratio, "at most", _AUTO_SLACK, (restore,))


def _memory(records: Records) -> Iterator[Verdict]:
    for entry in [
        ("queued-100000", "pbsreset"),
        ("baseline-100000", "pbsreset"),
        ("logs", "pbsreset-restore"),
    ]:
        peak = _highest(records, entry, "megabytes")
        yield Verdict(entry, "peak memory in MB", peak, "under", _MOST_MEGABYTES)


def rungs(records: Records, kind: str) -> dict[str, Record]:
    """The crossover cases with jobs of that kind, smallest first."""
    names = [name for name in records if name.startswith(f"crossover-{kind}-")]
    return {name: records[name] for name in sorted(names, key=lambda n: records[n].size[kind])}


def _crossovers(records: Records) -> Iterator[Verdict]:
    for case, record in (rungs(records, "running") | rungs(records, "queued")).items():
        routes = [(case, name) for name in record.contenders() if name != "pbsreset"]
        times = {route: time for route in routes if (time := _median(records, route))}
        if times:
            auto, best = (case, "pbsreset"), min(times, key=times.__getitem__)
            ratio = _ratio(_median(records, auto), times[best])
            measure = f"time / best route ({best[1].removeprefix('pbsreset-')})"
            yield Verdict(auto, measure, ratio, "at most", _AUTO_SLACK, (best,))
