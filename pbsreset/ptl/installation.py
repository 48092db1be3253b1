"""Finds the installed PTL, and keeps what every new host would otherwise make again.

That is PTL's users and the result of its first revert. Both lie beside OpenPBS's template, in a
folder whose name changes with whatever they depend on.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

import psutil

import pbsreset
from pbsreset.errors import Refused, ResetFailed
from pbsreset.private import folders
from pbsreset.private.isolation.host import IsolatedHost
from pbsreset.schedulers.openpbs.onhost import conf
from pbsreset.toolkit import machine

START_SECONDS = 300.0
"""For each step of a start. Many hosts may be starting at once, on few cores."""
_NEEDED = ("nose", "bs4", "pexpect", "defusedxml", "pkg_resources")
_ACCOUNT_FILES = [
    f"/etc/{one}" for one in ("passwd", "group", "shadow", "gshadow", "subuid", "subgid")
]


class Ptl:
    def __init__(self) -> None:
        self._pbs = _pbs_exec()
        # `make install` puts PTL beside PBS.
        path = f"{os.environ.get('PATH', os.defpath)}:{self._pbs.parent}/ptl/bin"
        if not (benchpress := shutil.which("pbs_benchpress", path=path)):
            raise Refused(
                f"pbs_benchpress is neither on PATH nor in {self._pbs.parent}/ptl/bin; "
                "configure OpenPBS with --enable-ptl, and make install"
            )
        self.benchpress = Path(benchpress).resolve()
        self._bin = self.benchpress.parent
        self.tests = self._bin.parent / "tests"
        # PTL is plain Python, so its folder serves whichever version it was installed for.
        self._libraries = sorted(self._bin.parent.glob("lib*/python*/site-packages"))
        self.own_folders = [self._bin, *(folder / "ptl" for folder in self._libraries)]
        """PTL's programs and library, without its tests."""
        self.pbs_folders = [self._pbs / "bin", self._pbs / "sbin", *self._pbs.glob("lib*")]
        """OpenPBS's programs and libraries."""
        if missing := [name for name in _NEEDED if not find_spec(name)]:
            raise Refused(f"PTL needs {', '.join(missing)}; pip install 'pbsreset[ptl]'")
        if not shutil.which("sudo"):
            raise Refused("PTL needs sudo, even as root; install it")

    def environment(self, given: Mapping[str, str]) -> dict[str, str]:
        """This Python comes first, since the programs that tests start ask for any python3."""
        programs = [Path(sys.executable).parent, self._pbs / "bin", self._bin]
        libraries = [*self._libraries, *self._pbs.glob("lib*/python/altair")]
        paths = {
            "PATH": [*programs, given.get("PATH"), self._pbs / "sbin", "/usr/sbin", "/sbin"],
            "PYTHONPATH": [given.get("PYTHONPATH"), *libraries],
        }
        joined = {name: ":".join(str(one) for one in paths[name] if one) for name in paths}
        return {**given, **joined}

    @cached_property
    def _cache(self) -> Path:
        """Hosts see this folder as it is. Those of earlier states of these programs are deleted."""
        places = [self._pbs, *self.own_folders, Path(pbsreset.__file__).parent]
        # The node's resources are part of the revert's result.
        hardware = os.cpu_count(), len(os.sched_getaffinity(0)), psutil.virtual_memory().total
        state = [*_file_states([*places, *map(Path, _ACCOUNT_FILES)]), sys.version, hardware]
        family = f"ptl-{_digest(places)}-"
        folder = folders.part("templates") / f"{family}{_digest(state)}"
        for stale in set(folder.parent.glob(f"{family}*")) - {folder}:
            shutil.rmtree(stale, ignore_errors=True)
        # Only root may read it, since the users come with /etc/shadow.
        folder.mkdir(mode=0o700, exist_ok=True)
        return folder

    def revert_file(self, *inputs: object) -> Path:
        """Where the drop-in keeps the result of PTL's revert with these hosts and parameters."""
        return self._cache / f"revert-{_digest(inputs)}"

    def add_users(self, host: IsolatedHost) -> None:
        """On each host of the set. pbs_config takes seconds, so its work is kept as a tar file."""
        archive = self._cache / "users.tar"
        tar = ["tar", "--absolute-names", "--numeric-owner", "--file"]
        for name in host.names:
            if archive.exists() and not self._run(host, name, *tar, archive, "-x").returncode:
                continue
            done = self._run(host, name, sys.executable, self._bin / "pbs_config", "--make-ug")
            if done.returncode:
                raise ResetFailed(f"pbs_config could not make PTL's users: {done.stdout.strip()}")
            users = host.path("/etc/passwd", name).read_text(errors="surrogateescape").splitlines()
            homes = {home for user in users for home in user.split(":")[5:6]}
            made = [*_ACCOUNT_FILES, *(home for home in homes if not os.path.lexists(home))]
            draft = archive.with_suffix(f".{os.urandom(8).hex()}")
            if not self._run(
                host, name, *tar, draft, "-c", "--ignore-failed-read", *made
            ).returncode:
                # Another run may have deleted the folder as stale.
                with suppress(FileNotFoundError):
                    draft.replace(archive)

    def _run(
        self, host: IsolatedHost, on: str, *words: str | Path
    ) -> subprocess.CompletedProcess[str]:
        try:
            return host.run(
                words,
                on,
                env=self.environment(host.environment),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                timeout=START_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise ResetFailed(f"making PTL's users took over {START_SECONDS:.0f} s") from None


def _pbs_exec() -> Path:
    named = [os.environ.get("PBS_EXEC", "")]
    with suppress(OSError):
        named.append(conf.load().exec_dir)
    return machine.prefix_of("OpenPBS", "sbin/pbs_server.bin", named, ["/opt/pbs"])


def _file_states(paths: list[Path]) -> Iterator[object]:
    """What changes when a file at or below these paths does. `make install` may keep mtime."""
    for path in paths:
        files = [str(path)] if path.is_file() else []
        for parent, subfolders, names in os.walk(path):
            subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
            files += [os.path.join(parent, name) for name in sorted(names)]
        for file in files:
            with suppress(OSError):
                status = os.stat(file)
                yield file, status.st_size, status.st_ctime_ns


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]
