"""Keeps what PTL and the daemons logged during one test."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pbsreset.private.isolation.host import IsolatedHost
from pbsreset.schedulers.openpbs.onhost import conf
from pbsreset.toolkit.onhost import paths

_LOGS = ("*_logs*/*", "server_priv/accounting/*")
# Of each log, the end is kept. A test that logs in a loop must not fill the user's disk.
_MOST_BYTES = 20_000_000


class Evidence:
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
