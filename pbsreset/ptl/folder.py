"""The folder of a run's results. Each run replaces the last one's, but keeps its times."""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from pbsreset.errors import Refused, UsageError
from pbsreset.private.isolation.host import IsolatedHost
from pbsreset.ptl.results import Results, Test, merged, seconds_of
from pbsreset.schedulers.openpbs.onhost import conf
from pbsreset.toolkit import locks
from pbsreset.toolkit.onhost import files, paths

DEFAULT = "ptl-results"
RESULTS, JUNIT, FAILED, HOSTS = "ptl_test_results.json", "junit.xml", "failed", "hosts"
_TIMES, _TIMES_FORMAT = "times.json", 1
"""It also marks the folder as pbsreset's."""
_OUTDATED = "outdated"
"""An empty file, there from a shard's start until it first writes its results."""
_LOGS = ("*_logs*/*", "server_priv/accounting/*")
# Of each log, the end is kept. A test that logs in a loop must not fill the user's disk.
_MOST_BYTES = 20_000_000


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.times: dict[str, float] = {}
        """Each test's seconds when it last ran, by CLASS.TEST."""
        self._numbers = count(1)
        # Ignore a damaged file of times: they only decide the tests' order.
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            saved = json.loads((path / _TIMES).read_bytes())
            if saved["format"] == _TIMES_FORMAT:
                self.times = {name: float(one) for name, one in saved["seconds"].items()}

    def clear(self) -> None:
        for name in (FAILED, HOSTS):
            with suppress(FileNotFoundError):
                shutil.rmtree(self.path / name)
        (self.path / HOSTS).mkdir()

    def new_host_log(self) -> Path:
        return self.path / HOSTS / f"{next(self._numbers)}.log"

    def logs_of(self, test: Test) -> Path:
        return self.path / FAILED / re.sub(r"[^\w.-]", "_", ".".join(test))

    def write(self, results: Results, keep_times: bool = False) -> None:
        # A shard leaves the times to the merge, or the shards of the next run would split unalike.
        if not (keep_times or "shard" in results.run):
            self.times |= {".".join(test): seconds_of(one) for test, one in results.cases.items()}
        times = json.dumps({"format": _TIMES_FORMAT, "seconds": self.times}, indent=0)
        for name, content in {
            _TIMES: times.encode(),
            RESULTS: results.as_json().encode(),
            JUNIT: results.as_junit(),
        }.items():
            files.write(str(self.path / name), content, 0o644)
        (self.path / _OUTDATED).unlink(missing_ok=True)


@contextmanager
def opened(path: Path) -> Iterator[Folder]:
    try:
        path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDONLY)
    except OSError as error:
        raise Refused(f"cannot keep results in {path}: {error.strerror}") from None
    try:
        if not locks.try_lock(descriptor):
            raise Refused(f"another run is writing to {path}; choose other --results")
        if any(path.iterdir()) and not (path / _TIMES).exists():
            raise Refused(f"{path} holds other files; give --results a new or empty folder")
        yield Folder(path)
    finally:
        os.close(descriptor)


def mark_outdated(path: Path) -> None:
    """Keep an earlier run's results out of a merge, should this run fail before it has its own."""
    if (path / RESULTS).exists():
        with opened(path):
            files.write(str(path / _OUTDATED), b"", 0o644)


def merge(shards: Sequence[Path], path: Path) -> tuple[Results, str | None]:
    """Join these folders into that at `path`. Returns the results, and what is amiss with them."""
    shards = list(dict.fromkeys(one.resolve() for one in shards))
    if any(
        one.is_relative_to(path.resolve() / logs) or one == path.resolve()
        for one in shards
        for logs in (FAILED, HOSTS)
    ):
        raise UsageError(f"the merge would replace the shard in {path}; choose other --results")
    if outdated := [str(one) for one in shards if (one / _OUTDATED).exists()]:
        raise UsageError(
            f"the latest run in {', '.join(outdated)} did not get as far as its tests, so the "
            "results there are older; run each such shard again, or leave its folder out"
        )
    results = merged([one / RESULTS for one in shards])
    with opened(path) as whole:
        # A shard that has yet to run must find the times by which the others were split.
        for shard in () if results.not_run else shards:
            whole.times = Folder(shard).times | whole.times
        whole.write(results, keep_times=bool(results.not_run))
        whole.clear()
        for number, shard in enumerate(shards, 1):
            if (shard / FAILED).is_dir():
                shutil.copytree(shard / FAILED, path / FAILED, symlinks=True, dirs_exist_ok=True)
            for log in (shard / HOSTS).glob("*.log"):
                shutil.copyfile(log, path / HOSTS / f"{number}-{log.name}", follow_symlinks=False)
    amiss = "not all tests ran: a shard is missing or was cut short"
    return results, amiss if results.not_run else None


class TestLogs:
    """Keeps what PTL and the daemons logged during one test."""

    def __init__(self, host: IsolatedHost, ptl_log: Path) -> None:
        self._ptl_log = ptl_log
        # Read now, since a test may break pbs.conf.
        self._homes = {name: host.path(_home(host, name), name) for name in host.names}
        self.begin()

    def begin(self) -> None:
        self._sizes = {}
        for _, path in self._logs():
            with suppress(OSError):
                self._sizes[path] = path.stat().st_size

    def keep(self, folder: Path) -> None:
        for name, path in self._logs():
            with suppress(OSError), paths.reading(str(path), trust_folder=True) as file:
                size, earlier = path.stat().st_size, self._sizes.get(path, 0)
                file.seek(max(earlier if earlier <= size else 0, size - _MOST_BYTES))
                if text := file.read(_MOST_BYTES):
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (folder / name).write_bytes(text)

    def _logs(self) -> Iterator[tuple[str, Path]]:
        yield "ptl.log", self._ptl_log
        for name, home in self._homes.items():
            for pattern in _LOGS:
                with suppress(OSError):
                    files = [path for path in home.glob(pattern) if path.is_file()]
                    yield from ((f"{name}/{path.relative_to(home)}", path) for path in files)


def _home(host: IsolatedHost, name: str) -> str:
    path = host.path("/etc/pbs.conf", name)
    return conf.parse(str(path), path.read_text(), {}).values["PBS_HOME"]
