"""`pbsreset demo`: one whole reset, on a stand-in."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import psutil

import pbsreset
from pbsreset.core.installation import readable_errors
from pbsreset.errors import ResetFailed
from pbsreset.results import counted
from pbsreset.standin.installation import StandIn
from pbsreset.transport import signals
from pbsreset.transport.deadline import Deadline

_SECONDS = 120
_SLEEP = f"exec sleep {_SECONDS}"
_JOBS = [
    (2, "that run", _SLEEP),
    (1, "that ignores SIGTERM", f"trap '' TERM; {_SLEEP}"),
    (1, "whose child escapes with setsid", f"setsid sleep {_SECONDS} & {_SLEEP}"),
    (8, "that wait for a CPU", _SLEEP),
]
_SLEEPERS = 5
_NOTICE = """\
This is a stand-in, not PBS: a small imitation made of real processes, in a temporary directory.
No real scheduler is touched, and the time taken here says nothing of a real one.
"""


def run(why_not_real: Sequence[str] = ()) -> None:
    """Show a reset on stdout, and raise a PbsResetError if anything outlives it."""
    try:
        with signals.unwinding(), readable_errors():
            _say(_NOTICE)
            if why_not_real:
                _say("\n  ".join(["No real scheduler could be started:", *why_not_real]) + "\n")
            with StandIn(lifetime=_SECONDS) as pbs, _aimed_at(pbs):
                _load(pbs)
                _look("Before", pbs)
                _say("\nResetting it with the fast-kill strategy:")
                report = pbsreset.reset("fast-kill", scheduler="openpbs", timeout=_SECONDS / 2)
                _say(f"  {report}")
                if _look("After", pbs):
                    raise ResetFailed("the reset left the jobs or processes that are shown above")
            _say("\nThe stand-in has been stopped, and its directory deleted.")
    except KeyboardInterrupt:
        # The command's usual advice, to run pbsreset again, would reset a real scheduler.
        raise ResetFailed("the demo was interrupted; nothing of the stand-in is left") from None


def _say(text: str) -> None:
    print(text, flush=True)


@contextmanager
def _aimed_at(pbs: StandIn) -> Iterator[None]:
    """Any other PBS_ variable would override the stand-in's pbs.conf."""
    names = [name for name in os.environ if name.startswith(("PBS_", "PBSRESET_"))]
    callers = {name: os.environ.pop(name) for name in names}
    ours = {name: value for name, value in pbs.environment.items() if name != "PATH"}
    os.environ.update(ours)
    try:
        yield
    finally:
        for name in ours:
            del os.environ[name]
        os.environ.update(callers)


def _load(pbs: StandIn) -> None:
    _say("Submitting jobs:")
    for count, what, script in _JOBS:
        _say(f"  {count} {what}")
        for _ in range(count):
            pbs.run("qsub", stdin=script)
    for _ in Deadline(_SECONDS / 4).poll("the stand-in's jobs to start"):
        if sum(command.startswith("sleep ") for command in _commands(pbs).values()) == _SLEEPERS:
            break


def _commands(pbs: StandIn) -> dict[int, str]:
    found = {}
    for pid in pbs.job_processes():
        with suppress(psutil.Error):
            found[pid] = " ".join(psutil.Process(pid).cmdline())
    return found


def _look(when: str, pbs: StandIn) -> bool:
    """Say what qselect and /proc show, without asking pbsreset. True if they show anything."""
    jobs = pbs.run("qselect", "-T").stdout.split()
    running = pbs.run("qselect", "-T", "-s", "R").stdout.split()
    commands = _commands(pbs)
    _say(
        f"\n{when}: {counted(len(jobs), 'job')} ({len(running)} running), "
        f"{counted(len(commands), 'job process')}"
    )
    for pid, command in commands.items():
        _say(f"  pid {pid}: {command}")
    return bool(jobs or commands)
