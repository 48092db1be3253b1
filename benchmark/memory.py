"""The peak memory of a command and its children."""

import re
import threading
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_SAMPLE_SECONDS = 0.025


class PeakMemory:
    """The largest sum of the high-water marks of processes that were alive together.

    Shared pages count once for each process, so this errs on the high side.
    """

    def __init__(self, ignored: Collection[str]) -> None:
        self.megabytes = 0.0
        self._ignored = ignored
        self._done = threading.Event()
        self._last_seen: set[int] = set()

    def __enter__(self) -> "PeakMemory":
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()

    def follow(self, pid: int) -> None:
        threading.Thread(target=self._sample, args=(psutil.Process(pid),), daemon=True).start()

    def _sample(self, root: psutil.Process) -> None:
        while not self._done.wait(_SAMPLE_SECONDS):
            with suppress(psutil.Error):
                family = [root, *root.children(recursive=True)]
                self.megabytes = max(self.megabytes, sum(self._peaks(family)))
                self._last_seen = {process.pid for process in family}

    def _peaks(self, family: list[psutil.Process]) -> Iterator[float]:
        for process in family:
            with suppress(psutil.Error, OSError):
                # Between fork and exec a child shows its parent's pages as its own.
                just_forked = (
                    process.pid not in self._last_seen
                    and process.cmdline() == psutil.Process(process.ppid()).cmdline()
                )
                if just_forked or process.name() in self._ignored:
                    continue
                status = Path(f"/proc/{process.pid}/status").read_text()
                if peak := re.search(r"^VmHWM:\s*(\d+) kB", status, re.MULTILINE):
                    yield int(peak[1]) * 1024 / 1e6
