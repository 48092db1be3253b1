"""The cases: what is loaded, which end state is wanted, and who competes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

from benchmark.openpbs import contenders as ways
from benchmark.openpbs.stage import BASELINE, Stage
from benchmark.openpbs.warm import WarmProcess
from benchmark.timing import Case, Contender

_TO_BASELINE = ("--baseline", BASELINE)
_SAVE = ("baseline", "save", BASELINE)
_FEW_JOBS = 2
_FEW_SETTINGS = (
    "set server max_user_run = 10",
    "set server job_history_enable = True",
    "create queue extra queue_type = execution, enabled = True, started = True",
    "set node @default resources_available.ncpus = 4",
)
# Above these counts the qdel strategy is far from the best route, and takes too long to show it.
_MOST_FOR_QDEL = {"running": 300, "queued": 3000}


@dataclass(frozen=True)
class Cases:
    stage: Stage
    product: WarmProcess
    ptl: WarmProcess
    scale: float

    def all(self, ladders: dict[str, Sequence[int]]) -> Iterator[Case]:
        yield self._idle()
        yield self._running_150()
        yield self._running_1000()
        yield from self._queued()
        yield from self._against_a_restore()
        yield self._few_to_baseline()
        yield self._few_to_defaults()
        yield self._logs()
        for kind, counts in ladders.items():
            yield from (self._rung(kind, count) for count in counts)

    def _idle(self) -> Case:
        stage = self.stage

        @cache
        def start() -> None:
            stage.enter(stage.site())
            stage.expect(None)

        def load() -> None:
            start()
            stage.settle()

        asking = [ways.library(self.product, load), ways.command(), ways.three_queries(stage)]
        return Case(
            name="idle",
            title="nothing to do",
            load=load,
            observer=stage.observer,
            contenders=[
                *(ways.counting_connections(stage, one) for one in asking),
                ways.python_start(),
            ],
            repeats=15,
            already_clean=True,
        )

    def _running_150(self) -> Case:
        stage = self.stage

        def field(load: Callable[[], None]) -> list[Contender]:
            return [
                ways.command(),
                ways.library(self.product, load),
                ways.removal(stage, "qdel", scheduling=True),
                ways.removal(stage, "qdel-force", scheduling=True),
                ways.removal(stage, "kill", scheduling=True),
                # Above 100 jobs it waits for a line in the server's log, for up to 100 seconds.
                replace(ways.ptl(stage, self.ptl, "ptl_cleanup_jobs", stage.site), most_runs=1),
            ]

        return self._jobs("running-150", "running", 150, field)

    def _running_1000(self) -> Case:
        field = [
            ways.command(),
            ways.removal(self.stage, "kill", scheduling=True),
            ways.removal(self.stage, "kill-with-mom", scheduling=True),
            ways.removal(self.stage, "qdel", scheduling=True, most=1),
        ]
        return self._jobs("running-1000", "running", 1000, lambda _: field)

    def _queued(self) -> Iterator[Case]:
        field = [
            ways.command(),
            ways.removal(self.stage, "qdel-force-quiet", scheduling=False),
            ways.removal(self.stage, "qdel", scheduling=False, most=1),
        ]
        yield self._jobs("queued-10000", "queued", 10_000, lambda _: field)
        yield self._jobs(
            "baseline-10000", "queued", 10_000, lambda _: [ways.command(*_TO_BASELINE)], True
        )
        both = [ways.command(*_TO_BASELINE, strategy=s, memory=True) for s in ("auto", "restore")]
        for count in (1000, 100_000):
            yield self._jobs(f"baseline-{count}", "queued", count, lambda _: both, True)
        watched = [ways.command("--timeout", "900", memory=True)]
        yield self._jobs("queued-100000", "queued", 100_000, lambda _: watched, repeats=1)

    def _against_a_restore(self) -> Iterator[Case]:
        stage = self.stage
        queued, subjobs = (max(2, round(count * self.scale)) for count in (50_000, 100_000))

        def loader(state: Callable[[], str], jobs: int) -> Callable[[], None]:
            def load() -> None:
                stage.record(stage.paused(), *_SAVE)
                stage.enter(state(), jobs)
                stage.expect(stage.paused())
                stage.settle()

            return load

        field = [ways.command(), ways.command(*_TO_BASELINE, strategy="restore")]
        yield Case(
            name="queued-50000",
            title=f"{queued:,} queued, state preserved",
            load=loader(lambda: stage.queued(queued), queued),
            observer=stage.observer,
            contenders=field,
            size={"queued": queued},
        )
        yield Case(
            name="array-100000",
            title=f"an array of {subjobs:,}",
            load=loader(lambda: stage.array(subjobs), 1),
            observer=stage.observer,
            contenders=[*field, replace(ways.command(*_TO_BASELINE), name="pbsreset-to-baseline")],
        )

    def _rung(self, kind: str, count: int) -> Case:
        routes = ["auto", "fast-kill", "restore"]
        if count <= _MOST_FOR_QDEL[kind]:
            routes.append("qdel")
        field = [ways.command(*_TO_BASELINE, strategy=route) for route in routes]
        return self._jobs(f"crossover-{kind}-{count}", kind, count, lambda _: field, True, 1)

    def _jobs(
        self,
        name: str,
        kind: str,
        full_count: int,
        field: Callable[[Callable[[], None]], Sequence[Contender]],
        to_baseline: bool = False,
        repeats: int = 3,
    ) -> Case:
        stage, count = self.stage, max(1, round(full_count * self.scale))

        def load() -> None:
            if to_baseline:
                stage.record(stage.site(), *_SAVE)
            if kind == "queued":
                stage.enter(stage.queued(count), count)
            else:
                stage.enter(stage.site())
                stage.start_jobs(count)
            stage.expect(stage.site() if to_baseline else None)
            stage.settle()

        end = "to a baseline" if to_baseline else "state preserved"
        return Case(
            name=name,
            title=f"{count:,} {kind}, {end}",
            load=load,
            observer=stage.observer,
            contenders=field(load),
            repeats=repeats,
            size={kind: count},
        )

    def _few_to_baseline(self) -> Case:
        stage = self.stage

        def after_first_set_up() -> str:
            return stage.state("ptl", stage.fresh, lambda: self.ptl.prepare("ptl_between_tests"))

        load = self._after_a_test(after_first_set_up, _SAVE)
        return Case(
            name="few-to-baseline",
            title="a few jobs and settings, to a baseline",
            load=load,
            observer=stage.observer,
            contenders=[
                ways.ptl(stage, self.ptl, "ptl_between_tests", after_first_set_up),
                ways.library(self.product, load, baseline=BASELINE),
            ],
        )

    def _few_to_defaults(self) -> Case:
        options = ("--no-preserve-state",)
        return Case(
            name="few-to-defaults",
            title="a few jobs and settings, to the defaults, after the first time",
            load=self._after_a_test(self.stage.fresh, ("--yes", *options)),
            observer=self.stage.observer,
            contenders=[ways.command(*options), ways.reinstall(self.stage)],
        )

    def _after_a_test(
        self, state: Callable[[], str], recording: Sequence[str]
    ) -> Callable[[], None]:
        """Two running jobs, two queued ones, and four changes to the configuration."""
        stage = self.stage

        def load() -> None:
            stage.record(state(), *recording)
            stage.enter(state())
            stage.host.qmgr(*_FEW_SETTINGS)
            stage.start_jobs(_FEW_JOBS)
            stage.host.qmgr("set server scheduling = False")
            stage.submit(_FEW_JOBS)
            stage.expect(state())
            stage.settle()

        return load

    def _logs(self) -> Case:
        stage, size = self.stage, round(2e9 * self.scale)

        def load() -> None:
            stage.record(stage.site(), *_SAVE)
            stage.enter(stage.site())
            stage.add_logs(size)
            stage.expect(stage.site())
            stage.settle()

        return Case(
            name="logs",
            title=f"{size / 1e9:g} GB of logs, to a baseline",
            load=load,
            observer=stage.observer,
            contenders=[ways.command(*_TO_BASELINE, strategy="restore", memory=True)],
            repeats=2,
        )
