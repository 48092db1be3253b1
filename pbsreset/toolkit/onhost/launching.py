"""Runs the commands that start daemons, and signals daemons until they have gone."""

import os
import signal
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from typing import Callable, Dict, Iterable, List, Mapping, NamedTuple, Optional, Sequence

from pbsreset.toolkit.onhost import processes, users
from pbsreset.toolkit.onhost.processes import Process


class Launch(NamedTuple):
    command: Sequence[str]
    environment: Dict[str, str]
    prepare: Optional[Callable[[], None]] = None
    """Called in the child, before the command."""
    folder: str = "/"


def launch(
    commands: Mapping[str, Sequence[str]],
    environment: Dict[str, str],
    seconds: float,
    user: Optional[str] = None,
) -> None:
    """Run, all at once, commands that put a daemon in the background. Wait for them to return."""
    prepare = users.switch_to(user)
    run({name: Launch(words, environment, prepare) for name, words in commands.items()}, seconds)


def run(launches: Mapping[str, Launch], seconds: float) -> None:
    with ExitStack() as stack:
        started = []
        for name, (command, environment, prepare, folder) in launches.items():
            # Collect its output in a file, since a daemon that inherited a pipe would hold it open.
            output = stack.enter_context(tempfile.TemporaryFile())
            child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=folder,
                env=environment,
                start_new_session=True,
                preexec_fn=prepare,
            )
            stack.callback(_end_if_running, child)
            started.append((name, child, output))

        def unfinished() -> List[str]:
            return [name for name, child, _ in started if child.poll() is None]

        processes.wait_for(lambda: not unfinished(), seconds, lambda: ", ".join(unfinished()))
        for name, child, output in started:
            if child.returncode:
                output.seek(0)
                said = "\n    ".join(output.read().decode(errors="replace").splitlines()[-10:])
                raise OSError(f"{name} exited with {child.returncode}:\n    {said}")


def _end_if_running(child: "subprocess.Popen[bytes]") -> None:
    if child.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()


def end(daemons: Iterable[Process], number: int, seconds: float) -> None:
    """Send a signal, also to frozen daemons, and wait until they have gone."""
    daemons = list(daemons)
    for daemon in daemons:
        processes.send(daemon, number)
        processes.send(daemon, signal.SIGCONT)

    def alive() -> List[str]:
        return [processes.describe(daemon) for daemon in daemons if processes.is_alive(daemon)]

    processes.wait_for(lambda: not alive(), seconds, lambda: ", ".join(alive()) + " to end")
