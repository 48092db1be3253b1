"""`pbsreset demo` on a private real scheduler."""

from __future__ import annotations

import os
import shutil
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import pbsreset
from pbsreset.errors import PbsResetError, ResetFailed
from pbsreset.plugin import SchedulerContext
from pbsreset.plugin.model import Request
from pbsreset.plugin.private import Demonstrable
from pbsreset.private import choice
from pbsreset.private.owner import PrivateScheduler
from pbsreset.results import counted
from pbsreset.toolkit.machine import ordinary_user
from pbsreset.toolkit.onhost import processes

_SECONDS = 120
_CPUS = 4
_SLEEP = f'"${{0%/*}}/sleep" {_SECONDS}'
_JOBS = [
    (3, "that run", f"exec {_SLEEP}"),
    (1, "that ignores SIGTERM", f"trap '' TERM; exec {_SLEEP}"),
    (8, "that wait for a CPU", f"exec {_SLEEP}"),
]


def run(only: str | None) -> list[str] | None:
    """Show a reset on stdout. If no scheduler can be started, return the reasons instead."""
    try:
        return _run(only)
    except KeyboardInterrupt:
        # The command's usual advice, to run pbsreset again, would reset the machine's scheduler.
        raise ResetFailed("the demo was interrupted; nothing of it is left") from None


def _run(only: str | None) -> list[str] | None:
    context = SchedulerContext(Request(timeout=_SECONDS))
    names, reasons = ([only], []) if only else choice.installed(context)
    # This project is named after OpenPBS, so that goes first.
    for name in sorted(names, key=lambda name: name != "openpbs"):
        with ExitStack() as stack:
            try:
                user, setup = ordinary_user(), choice.choose(name, context)[1]
                if not isinstance(setup, Demonstrable):
                    raise pbsreset.Refused(f"{name} has no demo")
                _say(f"Starting a private {name}. The machine's own scheduler is not touched.")
                stack.enter_context(PrivateScheduler(name, cpus=_CPUS, timeout=_SECONDS))
            except PbsResetError as error:
                if only:
                    raise
                reasons.append(str(error))
                continue
            _show(setup, user, Path(stack.enter_context(TemporaryDirectory(prefix="demo-"))))
        _say(f"\nThe private {name} has been stopped, and its folder deleted.")
        return None
    return reasons


def _say(text: str) -> None:
    print(text, flush=True)


def _show(setup: Demonstrable, user: str, folder: Path) -> None:
    context = SchedulerContext(Request(timeout=_SECONDS))
    folder.chmod(0o755)
    os.symlink(shutil.which("sleep") or "/bin/sleep", folder / "sleep")
    _say(f"\nSubmitting jobs as {user}:")
    for number, (count, what, text) in enumerate(_JOBS):
        _say(f"  {count} {what}")
        script = folder / f"job{number}"
        script.write_text(text + "\n")
        script.chmod(0o644)
        words, stdin = setup.submission(script)
        for _ in range(count):
            context.command(*words, stdin=stdin, user=None if os.geteuid() else user)
    for _ in context.deadline.poll("the jobs to start"):
        if len(_sleepers(folder)) >= _CPUS:
            break
    _look("Before", folder)
    _say("\nResetting it with the fast-kill strategy:")
    _say(f"  {pbsreset.reset('fast-kill', timeout=_SECONDS)}")
    if _look("After", folder):
        raise ResetFailed("the reset left the jobs or processes that are shown above")


def _sleepers(folder: Path) -> list[int]:
    program = [f"{folder}/sleep"]
    return [one.pid for one in processes.scan() if processes.arguments(one.pid)[:1] == program]


def _look(when: str, folder: Path) -> bool:
    """The processes are found by their program, without asking the scheduler."""
    workload, pids = pbsreset.status().workload, _sleepers(folder)
    _say(f"\n{when}: {workload}, {counted(len(pids), 'job process')}")
    for pid in pids:
        _say(f"  pid {pid}: sleep {_SECONDS}")
    return bool(pids or workload is None or workload.jobs)
