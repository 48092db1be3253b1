"""One pbs_benchpress on an isolated host of its own, and the conversation with its agent."""

from __future__ import annotations

import json
import os
import select
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pbsreset.errors import PbsResetError, Refused, ResetFailed
from pbsreset.private.isolation.host import IsolatedHost
from pbsreset.ptl.arguments import Arguments
from pbsreset.ptl.results import CHANNEL_VARIABLE, OWN_RESULTS, Test
from pbsreset.schedulers.openpbs.onhost import conf
from pbsreset.toolkit import machine

HOST_NAME = "ptlhost"
START_SECONDS = 300.0
"""For each step of a start. Many hosts may be starting at once, on few cores."""
_AGENT = "pbsreset.ptl.agent=Agent"
_DROP_IN = "pbsreset.ptl.agent=DropInOnNewHost"
_NEEDED = ("nose", "bs4", "pexpect", "defusedxml", "pkg_resources")


class BenchpressLost(PbsResetError):
    """pbs_benchpress has ended, or is silent for too long."""

    def __init__(self, message: str, is_late: bool = False) -> None:
        super().__init__(message)
        self.is_late = is_late


class Stopped(Exception):
    """The whole run is to end."""


@dataclass(frozen=True)
class RunConfig:
    """What all hosts of a run have in common."""

    ptl: Ptl
    arguments: Arguments
    folder: Path
    """The user's current folder. PTL runs in a host's own copy of it."""
    hosts: int
    drop_in: bool
    stop: int
    """A descriptor that becomes readable when the run is to end."""

    def command(self, words: Sequence[str]) -> list[str]:
        return ["env", f"--chdir={self.folder}", *self.ptl.command("pbs_benchpress", *words)]


class Benchpress:
    def __init__(self, host: IsolatedHost, channel: socket.socket, stop: int) -> None:
        self.host = host
        self._channel, self._stop = channel, stop
        self._lines = channel.makefile("rb")

    def receive(self, seconds: float) -> dict[str, Any]:
        ready = select.select([self._channel.fileno(), self._stop], [], [], max(0, seconds))[0]
        if self._stop in ready:
            raise Stopped
        if not ready:
            raise BenchpressLost("it did not end in time, so its host was removed", is_late=True)
        with suppress(ValueError, ConnectionError):
            message: dict[str, Any] = json.loads(self._lines.readline())
            return message
        raise BenchpressLost("pbs_benchpress ended in the middle of it")

    def answer(self, value: object = None) -> None:
        # If it has gone, the next `receive` says so.
        with suppress(ConnectionError):
            self._channel.sendall(json.dumps(value).encode() + b"\n")


@contextmanager
def loading(config: RunConfig, log: Path) -> Iterator[Benchpress]:
    """Only to learn which tests the arguments choose, so on a host with no PBS."""
    words = [*config.arguments.choosing, *config.arguments.for_a_run([_AGENT])]
    with ExitStack() as processes, IsolatedHost(name=HOST_NAME) as host:
        host.environment = config.ptl.environment(host.environment)
        yield _launch(config, host, words, log, processes)


def choice_of(tests: Sequence[Test], files: Mapping[str, str]) -> list[str]:
    """The words that load these tests, given each class's file.

    They name the classes, since PTL by itself misses one whose first base is a mixin.
    """
    # Name each test of a class called test_*, which PTL would take for a test.
    names = (f"{suite}.{test}" if suite.startswith("test_") else suite for suite, test in tests)
    paths = (files[suite] for suite, _ in tests)
    return ["-f", ",".join(dict.fromkeys(paths)), "-t", ",".join(dict.fromkeys(names))]


@contextmanager
def running(config: RunConfig, choice: Sequence[str], log: Path) -> Iterator[Benchpress]:
    """With PBS and PTL's users. It loads the tests of `choice`, and is told which to run."""
    with ExitStack() as processes, IsolatedHost(hosts=config.hosts - 1, name=HOST_NAME) as host:
        host.start_scheduler("openpbs", timeout=START_SECONDS)
        host.environment = config.ptl.environment(host.environment)
        for name in host.names:
            _add_users(config.ptl, host, name, log)
        plugins = [_DROP_IN, _AGENT] if config.drop_in else [_AGENT]
        words = [*choice, *config.arguments.for_a_run(plugins, host.names)]
        yield _launch(config, host, words, log, processes)


def _add_users(ptl: Ptl, host: IsolatedHost, name: str, log: Path) -> None:
    with log.open("ab") as file, suppress(subprocess.TimeoutExpired):
        words = ptl.command("pbs_config", "--make-ug")
        options = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
        if not host.run(words, name, **options, timeout=START_SECONDS).returncode:
            return
    raise ResetFailed(f"pbs_config could not make PTL's users; see {log}")


def _launch(
    config: RunConfig, host: IsolatedHost, words: Sequence[str], log: Path, processes: ExitStack
) -> Benchpress:
    """The process ends with its host, so `processes` must be closed after that."""
    ours, theirs = socket.socketpair()
    processes.enter_context(ours)
    with theirs, log.open("ab") as file:
        process = subprocess.Popen(
            host.command(config.command([*words, f"--db-name={OWN_RESULTS}"])),
            env={**host.environment, CHANNEL_VARIABLE: str(theirs.fileno())},
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            pass_fds=[theirs.fileno()],
            # Ctrl-C is for the runner alone, and no test gets at the terminal.
            start_new_session=True,
        )
    processes.enter_context(process)
    return Benchpress(host, ours, config.stop)


class Ptl:
    """Finds PTL, and says how to run its programs with this Python."""

    def __init__(self) -> None:
        self._pbs = _pbs_exec()
        # `make install` puts PTL beside PBS.
        path = f"{os.environ.get('PATH', os.defpath)}:{self._pbs.parent}/ptl/bin"
        if not (benchpress := shutil.which("pbs_benchpress", path=path)):
            raise Refused(
                f"pbs_benchpress is neither on PATH nor in {self._pbs.parent}/ptl/bin; "
                "configure OpenPBS with --enable-ptl, and make install"
            )
        self._bin = Path(benchpress).resolve().parent
        if missing := [name for name in _NEEDED if not find_spec(name)]:
            raise Refused(f"PTL needs {', '.join(missing)}; pip install 'pbsreset[ptl]'")
        if not shutil.which("sudo"):
            raise Refused("PTL needs sudo, even as root; install it")

    def command(self, program: str, *words: str) -> list[str]:
        return [sys.executable, str(self._bin / program), *words]

    def environment(self, given: Mapping[str, str]) -> dict[str, str]:
        """This Python comes first, since the programs that tests start ask for any python3."""
        programs = [Path(sys.executable).parent, self._pbs / "bin", self._bin]
        # PTL is plain Python, so its folder serves whichever version it was installed for.
        libraries = sorted(self._bin.parent.glob("lib*/python*/site-packages"))
        libraries += self._pbs.glob("lib*/python/altair")
        paths = {
            "PATH": [*programs, given.get("PATH"), self._pbs / "sbin", "/usr/sbin", "/sbin"],
            "PYTHONPATH": [given.get("PYTHONPATH"), *libraries],
        }
        joined = {name: ":".join(str(one) for one in paths[name] if one) for name in paths}
        return {**given, **joined}


def _pbs_exec() -> Path:
    named = [os.environ.get("PBS_EXEC", "")]
    with suppress(OSError):
        named.append(conf.load().exec_dir)
    return machine.prefix_of("OpenPBS", "sbin/pbs_server.bin", named, ["/opt/pbs"])
