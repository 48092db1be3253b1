"""One run: learns which tests are meant, sets the workers going, and ends them all."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pbsreset.core.installation import readable_errors
from pbsreset.errors import PbsResetError, UsageError
from pbsreset.private.isolation import checks
from pbsreset.private.isolation.host import IsolatedHost
from pbsreset.ptl import arguments, benchpress, folder, results
from pbsreset.ptl.account import Account
from pbsreset.ptl.benchpress import BenchpressLost, Ptl, RunConfig, Stopped
from pbsreset.ptl.results import LOAD, Results, Test
from pbsreset.ptl.workers import SharedState, Worker
from pbsreset.transport import signals

MOST_JOBS = 256


@dataclass(frozen=True)
class Outcome:
    results: Results
    account: Account
    cut_short: str | None


def inform(words: Sequence[str]) -> str:
    """What pbs_benchpress prints for -L and its like, which run no test."""
    with _config(words, 1, False) as (config, _), IsolatedHost() as host:
        # nose's empty base class, but from the module that mends nose for this Python.
        plugin = "--user-plugins=pbsreset.ptl.dropin=Plugin"
        environment = config.ptl.environment(host.environment)
        command = config.command([plugin, *words])
        done = host.run(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
        )
    if done.returncode:
        raise _usage_error(done.stderr)
    sys.stderr.write(done.stderr)
    return str(done.stdout)


def run(
    words: Sequence[str],
    place: Path,
    on_verdict: Callable[[Test, Results], None],
    *,
    jobs: int | None = None,
    hosts: int | None = None,
    failed: bool = False,
    drop_in: bool = True,
    timeout: float | None = None,
) -> Outcome:
    _check_numbers(jobs, hosts, timeout)
    place = place.absolute()
    earlier = results.read(place / folder.RESULTS) if failed else None
    if earlier:
        words, hosts = words or earlier.arguments, hosts or earlier.hosts
        drop_in, timeout = drop_in and earlier.drop_in, timeout or earlier.timeout
    elif not words:
        raise UsageError("choose the tests after --, as in: pbsreset ptl -- -t SmokeTest")
    with _config(words, hosts or 1, drop_in) as (config, stop), folder.opened(place) as kept:
        loaded = _load(config)
        files = {suite: one["file"] for suite, one in loaded["classes"].items()}
        chosen = [(suite, test) for suite in files for test in loaded["classes"][suite]["tests"]]
        asked = {"hosts": config.hosts, "drop_in": drop_in, "timeout": timeout}
        found = Results(chosen, {"arguments": list(words), **asked})
        for name, (status, why) in loaded["unloadable"].items():
            found.cases[name, LOAD] = results.own_case(status, why, time.time())
        if not (found.chosen or found.cases):
            raise UsageError("the arguments choose no test")
        if earlier:
            results.narrow_to_failed(found, earlier, files)
        shared, cut_short = SharedState(found, kept, on_verdict), None
        if found.chosen or found.cases:
            kept.write(found)
            kept.clear()
        if found.chosen:
            choice = benchpress.choice_of(found.chosen, files)
            # PTL's tests mostly sleep, so a core serves more than one host.
            jobs = min(jobs or 2 * len(os.sched_getaffinity(0)), len(shared.queue))
            cut_short = _work([Worker(config, shared, choice, timeout) for _ in range(jobs)], stop)
            kept.write(found)
        if shared.given_up and not cut_short:
            cut_short = f"--tc-failure-threshold stopped {', '.join(sorted(shared.given_up))}"
        return Outcome(found, shared.account, cut_short)


def _check_numbers(jobs: int | None, hosts: int | None, timeout: float | None) -> None:
    if jobs is not None and not 1 <= jobs <= MOST_JOBS:
        raise UsageError(f"--jobs must be from 1 to {MOST_JOBS}")
    if hosts is not None and not 1 <= hosts <= checks.MOST_HOSTS:
        raise UsageError(f"--hosts must be from 1 to {checks.MOST_HOSTS}")
    if timeout is not None and not 0 < timeout <= 7 * 24 * 3600:
        raise UsageError("--timeout must be above 0 and at most a week")


@contextmanager
def _config(
    words: Sequence[str], hosts: int, drop_in: bool
) -> Iterator[tuple[RunConfig, Callable[[], object]]]:
    """With the function that ends the run."""
    parsed, here = arguments.parse(words), Path.cwd()
    checks.check_machine(hosts - 1)
    ptl = Ptl()
    with readable_errors(), ExitStack() as stack:
        reading, writing = os.pipe()
        stack.callback(os.close, reading)
        stack.callback(os.close, writing)
        # A host writes to the current folder for real, so that must be one that does not matter.
        os.chdir(stack.enter_context(tempfile.TemporaryDirectory(prefix="pbsreset-ptl-")))
        stack.callback(os.chdir, here)
        yield RunConfig(ptl, parsed, here, hosts, drop_in, reading), lambda: os.write(writing, b".")


def _load(config: RunConfig) -> dict[str, Any]:
    log = Path.cwd() / "loading.log"
    try:
        with benchpress.loading(config, log) as process:
            return process.receive(benchpress.START_SECONDS)
    except BenchpressLost:
        raise _usage_error(log.read_text(errors="replace")) from None


def _usage_error(log: str) -> UsageError:
    """The errors in the log of a pbs_benchpress that gave up, and the last line of a traceback."""
    errors = [line.partition(" ERROR ")[2].strip() for line in log.splitlines()]
    # On this host PTL also complains that its users are missing.
    said = [line for line in errors if line and "sudo" not in line]
    if not said or "Traceback (most recent call last)" in log:
        said.append(results.last_line(log))
    return UsageError("pbs_benchpress says: " + "\n".join(said))


def _work(workers: Sequence[Worker], stop: Callable[[], object]) -> str | None:
    """Why the run was cut short, if it was."""
    with ThreadPoolExecutor(len(workers)) as pool:
        working = []
        try:
            working += [pool.submit(worker.work) for worker in workers]
            for future in wait(working, return_when=FIRST_EXCEPTION).done:
                future.result()
        except KeyboardInterrupt:
            return "interrupted"
        except Stopped:
            return "stopped, since as many tests have failed as the arguments allow"
        except PbsResetError as error:
            return f"a host failed: {error}"
        finally:
            with signals.postponed():
                stop()
                wait(working)
    return None
