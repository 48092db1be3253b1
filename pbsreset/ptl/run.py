"""One run: learns which tests are meant, sets the workers going, and ends them all."""

from __future__ import annotations

import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pbsreset.core.installation import readable_errors
from pbsreset.errors import PbsResetError, UsageError
from pbsreset.private.isolation import checks
from pbsreset.ptl import arguments, benchpress, fingerprints, folder, planning, results, sources
from pbsreset.ptl.benchpress import BenchpressLost, RunConfig, Stopped
from pbsreset.ptl.installation import START_SECONDS, Ptl
from pbsreset.ptl.planning import HostLayout, Queue, TestClass
from pbsreset.ptl.results import LOAD, Results, Saved, Test
from pbsreset.ptl.workers import Assignment, Listener, SharedState, Worker
from pbsreset.transport import signals

MOST_JOBS = 256


@dataclass(frozen=True)
class Options:
    """The command's own options. docs/ptl.md explains each."""

    results: str | None = None
    jobs: int | None = None
    hosts: int | None = None
    failed: bool = False
    drop_in: bool = True
    timeout: float | None = None
    stock_timing: bool = False
    keep: bool = False
    shard: str | None = None

    def __post_init__(self) -> None:
        if self.jobs is not None and not 1 <= self.jobs <= MOST_JOBS:
            raise UsageError(f"--jobs must be from 1 to {MOST_JOBS}")
        if self.hosts is not None and not 1 <= self.hosts <= checks.MOST_HOSTS:
            raise UsageError(f"--hosts must be from 1 to {checks.MOST_HOSTS}")
        if self.timeout is not None and not 0 < self.timeout <= 7 * 24 * 3600:
            raise UsageError("--timeout must be above 0 and at most a week")
        if self.shard is not None:
            planning.parse_shard(self.shard)

    @property
    def place(self) -> Path:
        """The folder of results. Shards may share a current folder, so each has its own."""
        number = f"-{planning.parse_shard(self.shard)[0]}" if self.shard else ""
        return Path(self.results or folder.DEFAULT + number)


@dataclass(frozen=True)
class Outcome:
    results: Results
    cut_short: str | None = None


def inform(words: Sequence[str]) -> str:
    """What pbs_benchpress prints for -L and its like, which run no test."""
    with ExitStack() as stack:
        config, _ = stack.enter_context(_configured(words, Options()))
        out, err = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(2))
        process = stack.enter_context(benchpress.without_pbs(config))
        process.begin([*words, *config.sources.everything()], out, err)
        has_failed = process.exit_code()
        text, errors = (
            os.pread(file.fileno(), file.tell(), 0).decode(errors="replace") for file in (out, err)
        )
    if has_failed:
        raise _usage_error(errors)
    sys.stderr.write(errors)
    return text


def run(words: Sequence[str], options: Options, listener: Listener) -> Outcome:
    place = options.place.absolute()
    earlier = results.read(place / folder.RESULTS) if options.failed else None
    if earlier:
        words = words or earlier.arguments
        options = replace(
            options,
            hosts=options.hosts or earlier.hosts,
            drop_in=options.drop_in and earlier.drop_in,
            timeout=options.timeout or earlier.timeout,
            stock_timing=options.stock_timing or earlier.stock_timing,
        )
    elif not words:
        raise UsageError("choose the tests after --, as in: pbsreset ptl -- -t SmokeTest")
    elif options.shard:
        with readable_errors():
            folder.mark_outdated(place)
    with _configured(words, options) as (config, stop), folder.opened(place) as kept:
        times = kept.times or folder.Folder(config.folder / folder.DEFAULT).times
        fixed_layout = planning.chosen_layout(options.hosts, config.arguments.named_hosts)
        with _Crew(config, stop, fixed_layout or HostLayout()) as crew:
            classes, modules, found = _load(config, words, options)
            files = {suite: one.file for suite, one in classes.items()}
            if earlier:
                results.narrow_to_failed(found, earlier, files)
            if not (found.chosen or found.cases):
                return Outcome(found)
            _narrow_to_shard(found, classes, times, options.shard, earlier)
            if shard := found.run.get("shard"):
                parameters = config.arguments.file_parameters
                shard["tested"] = shard.get("tested", {}) | fingerprints.of_subject(
                    config.ptl, files.values(), modules, parameters
                )
            kept.write(found)
            kept.clear()
            if not found.chosen:
                return Outcome(found)
            listener.tests_found(sources.origins(files[suite] for suite, _ in found.chosen))
            queue = Queue(found.chosen, classes, times, fixed_layout)
            choice = benchpress.choice_of(found.chosen, files)
            shared = SharedState(config, queue, choice, found, kept, listener)
            # PTL's tests mostly sleep, so a core serves more than one host.
            jobs = min(options.jobs or 2 * len(os.sched_getaffinity(0)), queue.most_workers)
            if jobs > 1:
                queue.put_long_tests_first()
            cut_short = crew.work(
                shared, queue, jobs, lambda test: listener.shell_opens(test, found)
            )
        kept.write(found)
    given_up = {group.suite for group in queue.groups if group.is_given_up}
    if stopped := sorted(given_up & {suite for suite, _ in found.not_run}):
        cut_short = cut_short or f"--tc-failure-threshold stopped {', '.join(stopped)}"
    return Outcome(found, cut_short)


@contextmanager
def _configured(
    words: Sequence[str], options: Options
) -> Iterator[tuple[RunConfig, Callable[[], object]]]:
    """Yield the run's configuration, and a function that ends the run."""
    parsed, here = arguments.parse(words), Path.cwd()
    checks.check_machine((options.hosts or 1) - 1)
    ptl = Ptl()
    found = sources.Sources(parsed, here, ptl.tests)
    with readable_errors(), ExitStack() as stack:
        reading, writing = os.pipe()
        stack.callback(os.close, reading)
        stack.callback(os.close, writing)
        # A host writes to the current folder for real, so that must be one that does not matter.
        os.chdir(stack.enter_context(tempfile.TemporaryDirectory(prefix="pbsreset-ptl-")))
        stack.callback(os.chdir, here)
        config = RunConfig(
            ptl,
            parsed,
            found,
            here,
            reading,
            drop_in=options.drop_in,
            timeout=options.timeout,
            keep=options.keep,
            # A run without the drop-in is the one to compare with, so it gets no short cut at all.
            stock_timing=options.stock_timing or not options.drop_in,
        )
        yield config, lambda: os.write(writing, b".")


def _load(
    config: RunConfig, words: Sequence[str], options: Options
) -> tuple[dict[str, TestClass], list[str], Results]:
    """The chosen classes, the imported files, and results of only what could not be loaded."""
    log = Path.cwd() / "loading.log"
    try:
        with benchpress.without_pbs(config) as process:
            process.begin_with_agent(config.sources.choice(), log, drop_in=False)
            loaded = process.receive(START_SECONDS)
    except BenchpressLost:
        raise _usage_error(log.read_text(errors="replace")) from None
    classes = {
        suite: TestClass(**fields, waits=sources.written_waits(fields["file"], suite))
        for suite, fields in loaded["classes"].items()
    }
    if not config.arguments.reverts_between_tests:
        classes = {suite: replace(one, is_divisible=False) for suite, one in classes.items()}
    chosen = [(suite, test) for suite, one in classes.items() for test in one.tests]
    asked = {name: getattr(options, name) for name in results.KEPT_OPTIONS}
    found = Results(chosen, {"arguments": list(words), **asked})
    for name, failure in loaded["unloadable"].items():
        case = results.own_case(failure["status"], failure["why"], time.time())
        found.add((name, LOAD), {"case": case, "cause": failure["cause"]})
    if not (found.chosen or found.cases):
        raise UsageError("the arguments choose no test")
    return classes, loaded["modules"], found


def _narrow_to_shard(
    found: Results,
    classes: Mapping[str, TestClass],
    times: Mapping[str, float],
    shard: str | None,
    earlier: Saved | None,
) -> None:
    if earlier and earlier.shard:
        # --failed in a shard's folder: its tests were split already.
        found.run["shard"] = earlier.shard
    elif shard:
        number, count = planning.parse_shard(shard)
        parts = planning.shards(found.chosen, classes, times, count)
        own = parts[number - 1]
        others = sorted(set(found.chosen) - own)
        found.run["shard"] = {"name": f"{number}/{count}", "own": sorted(own), "others": others}
        found.run["shard"]["tested"] = {"plan": fingerprints.of_plan(parts)}
        found.chosen = [test for test in found.chosen if test in own]


def _usage_error(log: str) -> UsageError:
    """The errors in the log of a pbs_benchpress that gave up, and the last line of a traceback."""
    errors = [line.partition(" ERROR ")[2].strip() for line in log.splitlines()]
    # On this host PTL also complains that its users are missing.
    said = [line for line in errors if line and "sudo" not in line]
    if not said or "Traceback (most recent call last)" in log:
        said.append(results.last_line(log))
    return UsageError("pbs_benchpress says: " + "\n".join(said))


class _Crew:
    """The workers' threads. On the way out it ends them all, which removes their hosts."""

    def __init__(self, config: RunConfig, stop: Callable[[], object], usual: HostLayout) -> None:
        self._config, self._stop, self._usual = config, stop, usual
        self._pool = ThreadPoolExecutor(MOST_JOBS + 1)
        self._assignment: Future[Assignment | None] = Future()

    def __enter__(self) -> _Crew:
        """Most runs need the usual hosts, so one worker starts them while the tests load."""
        self._first = self._pool.submit(
            Worker(self._config).work_ahead, self._usual, self._assignment
        )
        return self

    def __exit__(self, *_: object) -> None:
        with signals.postponed():
            self._stop()
            if not self._assignment.done():
                self._assignment.set_result(None)
            self._pool.shutdown()

    def work(
        self, shared: SharedState, queue: Queue, jobs: int, announce: Callable[[Test], None]
    ) -> str | None:
        """Why the run was cut short, if it was."""
        try:
            first = queue.join(self._usual, only_there=True)
            self._assignment.set_result(Assignment(shared, *first) if first else None)
            working: set[Future[Any]] = {self._first} if first else set()
            while len(working) < jobs:
                working.add(self._pool.submit(Worker(self._config).work, shared))
            while working:
                ended = wait({*working, shared.kept}, return_when=FIRST_COMPLETED).done
                if shared.kept.done():
                    self._stop()
                    test, process = shared.kept.result()
                    announce(test)
                    process.open_shell()
                    return "stopped at the first failure, for --keep"
                for future in ended:
                    future.result()
                working -= ended
        except KeyboardInterrupt:
            return "interrupted"
        except Stopped:
            return "stopped, since as many tests have failed as the arguments allow"
        except PbsResetError as error:
            return f"a host failed: {error}"
        finally:
            shared.released.set()
        return None
