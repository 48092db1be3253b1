"""Runs a command, or a shell, beside a private scheduler or on isolated hosts."""

from __future__ import annotations

import logging
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from pbsreset.errors import UsageError
from pbsreset.plugin import SchedulerContext
from pbsreset.plugin.model import Request
from pbsreset.private import choice, shape
from pbsreset.private.owner import PrivateScheduler, order
from pbsreset.toolkit.onhost import processes

_log = logging.getLogger(__name__)

NO_SCHEDULER = "none"
# The exit codes of a shell.
_NOT_RUNNABLE, _NOT_FOUND, _SIGNALLED = 126, 127, 128


def run(
    words: Sequence[str] = (),
    isolate: bool = False,
    hosts: int | None = None,
    share: Sequence[str] = (),
    **options: Any,
) -> int:
    """The command's exit code."""
    if not isolate and (hosts is not None or share or options.get("scheduler") == NO_SCHEDULER):
        raise UsageError("--hosts, --share and --scheduler none need --isolate")
    if isolate and options.pop("sudo", False):
        raise UsageError("with --isolate the command runs as root too; put sudo before pbsreset")
    shell = [] if words else [os.environ.get("SHELL") or "/bin/sh"]
    with ExitStack() as stack:
        if isolate:
            from pbsreset.private.isolation.host import IsolatedHost

            if archive := order(**options)["archive_dir"]:
                share = [*share, archive]
            host = IsolatedHost(hosts=hosts or 0, share=share)
            has_scheduler = _wants_scheduler(options)
            stack.enter_context(host)
            what = (
                f"an isolated host with {host.start_scheduler(**options)}" if has_scheduler else ""
            )
            what = what or "an isolated host with no scheduler"
            words, environment = host.command(words or shell), host.environment
        else:
            private = stack.enter_context(PrivateScheduler(**options))
            what = f"a private {private.scheduler} in {private.folder}"
            words, environment = words or shell, private.environment
        if shell:
            _log.warning("this shell has %s; leave it to remove that", what)
        return _in_foreground(words, environment, through_shell=isolate)


def _wants_scheduler(options: Mapping[str, Any]) -> bool:
    name = options.get("scheduler")
    if name != NO_SCHEDULER and (name or choice.installed(SchedulerContext(Request()))[0]):
        return True
    if given := sorted(options.keys() & {"baseline", "archive_dir", *shape.OPTIONS}):
        raise UsageError(f"--{given[0].replace('_', '-')} needs a scheduler, and there is none")
    if name is None:
        _log.warning("no scheduler is installed, so the isolated host has none")
    return False


def _in_foreground(
    words: Sequence[str], environment: Mapping[str, str], through_shell: bool
) -> int:
    """Run the command, and forward signals to it.

    They do not end this process, since the scheduler must outlast the command's clean-up.
    """
    started: list[subprocess.Popen[bytes]] = []

    def pass_on(number: int, _frame: object) -> None:
        if not started:
            raise KeyboardInterrupt
        # A terminal sends these two to the command itself.
        if number in (signal.SIGINT, signal.SIGQUIT) and _has_terminal():
            return
        for one in processes.scan():
            if (one.parent if through_shell else one.pid) == started[0].pid:
                processes.send(one, number)

    numbers = [signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP]
    heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    earlier = {number: signal.signal(number, pass_on) for number in heeded}
    try:
        # What the caller opened for the command, such as make's job server, must reach it.
        started.append(subprocess.Popen(words, env=environment, close_fds=False))
        code = started[0].wait()
    except OSError as error:
        _log.error("cannot run %s: %s", words[0], error.strerror)
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_RUNNABLE
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
    return code if code >= 0 else _SIGNALLED - code


def _has_terminal() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
