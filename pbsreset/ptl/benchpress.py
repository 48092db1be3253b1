"""One pbs_benchpress on isolated hosts of its own, and the conversation with its agent."""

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
from pathlib import Path
from typing import IO, Any

from pbsreset.errors import PbsResetError
from pbsreset.private.isolation.host import IsolatedHost
from pbsreset.ptl.arguments import Arguments
from pbsreset.ptl.installation import START_SECONDS, Ptl
from pbsreset.ptl.planning import HOST_NAME, HostLayout
from pbsreset.ptl.results import CHANNEL_VARIABLE, OWN_RESULTS, REVERT_VARIABLE, Test
from pbsreset.ptl.sources import Sources

_AGENT = "pbsreset.ptl.agent=Agent"
_DROP_IN = "pbsreset.ptl.agent=DropInOnNewHost"

# What the launcher imports ahead: PTL, and the parts of pbsreset that the first reset would load.
_TO_LOAD = ("pbsreset.ptl.agent",)
_TO_RUN = (
    *_TO_LOAD,
    *("ptl.utils.plugins.ptl_test_db", "ptl.utils.plugins.ptl_test_data"),
    *("pbsreset.core.baseline_files", "pbsreset.schedulers.openpbs.scheduler", "stevedore"),
)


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
    sources: Sources
    folder: Path
    """The user's current folder. PTL runs in a host's own copy of it."""
    stop: int
    """A descriptor that becomes readable when the run is to end."""
    drop_in: bool = False
    timeout: float | None = None
    keep: bool = False
    stock_timing: bool = False


class Benchpress:
    """At first it is only the launcher, which waits for `begin`."""

    def __init__(
        self,
        config: RunConfig,
        host: IsolatedHost,
        layout: HostLayout,
        processes: ExitStack,
        modules: Sequence[str],
    ) -> None:
        """The process ends with its host, so `processes` must be closed after that."""
        self._config, self.host, self.layout = config, host, layout
        self._channel, theirs = socket.socketpair()
        processes.enter_context(self._channel)
        self._lines = processes.enter_context(self._channel.makefile("rb"))
        with theirs:
            self._process = subprocess.Popen(
                host.command([sys.executable, "-m", "pbsreset.ptl.launcher", *modules]),
                env={**self._environment(), CHANNEL_VARIABLE: str(theirs.fileno())},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                # Ctrl-C is for the runner alone, and no test gets at the terminal.
                start_new_session=True,
            )
        processes.enter_context(self._process)

    def _environment(self) -> dict[str, str]:
        return self._config.ptl.environment(self.host.environment)

    def begin(self, words: Sequence[str], out: IO[bytes], err: IO[bytes], **variables: str) -> None:
        """Run pbs_benchpress with these arguments, standard streams and further variables."""
        self.send_files(out.fileno(), err.fileno())
        self.send(
            {
                "words": [str(self._config.ptl.benchpress), *words],
                "environment": {**self._environment(), **variables},
                "folder": str(self._config.folder),
                "tree": str(self._config.sources.tree),
            }
        )

    def begin_with_agent(self, choice: Sequence[str], log: Path, drop_in: bool) -> None:
        """It loads the tests of `choice`, reports them, and is then told which to run."""
        arguments, plugins = self._config.arguments, [_DROP_IN, _AGENT] if drop_in else [_AGENT]
        words = arguments.for_a_run(plugins, self.layout.parameters(self.host.names))
        variables = {}
        if drop_in:
            inputs = self.layout, arguments.parameters, arguments.file_parameters, arguments.plugins
            variables[REVERT_VARIABLE] = str(self._config.ptl.revert_file(*inputs))
        with log.open("ab") as file:
            self.begin([*choice, *words, f"--db-name={OWN_RESULTS}"], file, file, **variables)

    def has_message(self, seconds: float) -> bool:
        """Wait for at most so long. Raises Stopped if the run is to end."""
        stop = self._config.stop
        ready = select.select([self._channel.fileno(), stop], [], [], max(0, seconds))[0]
        if stop in ready:
            raise Stopped
        return bool(ready)

    def receive(self, seconds: float) -> dict[str, Any]:
        if not self.has_message(seconds):
            raise BenchpressLost("it did not end in time, so its host was removed", is_late=True)
        with suppress(ValueError, ConnectionError):
            message: dict[str, Any] = json.loads(self._lines.readline())
            return message
        raise BenchpressLost("pbs_benchpress ended in the middle of it")

    def send(self, value: object = None) -> None:
        # If it has gone, the next `receive` says so.
        with suppress(ConnectionError):
            self._channel.sendall(json.dumps(value).encode() + b"\n")

    def send_files(self, *descriptors: int) -> None:
        with suppress(ConnectionError):
            socket.send_fds(self._channel, [b"."], descriptors)

    def exit_code(self) -> int:
        return self._process.wait()

    def open_shell(self) -> None:
        """On the server's host, with PTL's environment. Returns when the user leaves it."""
        import pexpect

        shell = os.environ.get("SHELL") or "/bin/sh"
        words = self.host.command(["env", f"--chdir={self._config.folder}", shell])
        if not (os.isatty(0) and os.isatty(1)):
            # Its output goes to stderr, where it cannot spoil the JSON.
            subprocess.run(words, env=self._environment(), stdout=2)
            return
        # On a terminal of its own, Ctrl-C and job control are the shell's, and not the runner's.
        columns, rows = shutil.get_terminal_size()
        environment = self._environment()
        with pexpect.spawn(words[0], words[1:], env=environment, dimensions=(rows, columns)) as pty:
            pty.interact(escape_character=None)


@contextmanager
def without_pbs(config: RunConfig) -> Iterator[Benchpress]:
    """To load or list tests."""
    with ExitStack() as processes, IsolatedHost(name=HOST_NAME) as host:
        yield Benchpress(config, host, HostLayout(), processes, _TO_LOAD)


@contextmanager
def with_pbs(config: RunConfig, layout: HostLayout) -> Iterator[Benchpress]:
    """To run tests, so with PTL's users too."""
    with ExitStack() as processes, IsolatedHost(hosts=layout.count - 1, name=HOST_NAME) as host:
        config.ptl.add_users(host)
        benchpress = Benchpress(config, host, layout, processes, _TO_RUN)
        host.start_scheduler("openpbs", timeout=START_SECONDS, stock_timing=config.stock_timing)
        yield benchpress


def choice_of(tests: Sequence[Test], files: Mapping[str, str]) -> list[str]:
    """The words that load these tests, given each class's file.

    They name the classes, since PTL by itself misses one whose first base is a mixin.
    """
    # Name each test of a class called test_*, which PTL would take for a test.
    names = (f"{suite}.{test}" if suite.startswith("test_") else suite for suite, test in tests)
    paths = (files[suite] for suite, _ in tests)
    return ["-f", ",".join(dict.fromkeys(paths)), "-t", ",".join(dict.fromkeys(names))]
