"""Gives orders to the service manager that owns a daemon: supervisord or systemd."""

import os
import re
import subprocess
from contextlib import ExitStack, contextmanager
from typing import Collection, Dict, Iterable, Iterator, List, NamedTuple, Optional, Tuple

from pbsreset.toolkit.onhost import processes, users

SUPERVISORD, SYSTEMD = "supervisord", "systemd"

_ANSWER_SECONDS = 20
_PATH = "/usr/local/bin:/usr/bin:/bin"
_PROGRAM_STATE = re.compile(r"^(\S+) +([A-Z]{5,})\b(?: +pid (\d+))?", re.M)
# States, in supervisord's words and then in systemd's.
_UP = ("STARTING", "RUNNING", "BACKOFF", "active", "activating", "reloading")
_ENDING = ("STOPPING", "deactivating")


class Service(NamedTuple):
    manager: str
    control: List[str]
    """The manager's command, to which a verb and the name are added."""
    user: Optional[str] = None
    """Who runs that command. Root does not use another user's program or file."""
    name: str = ""

    def __str__(self) -> str:
        return f"{self.name} of {self.manager}"


def environment() -> Dict[str, str]:
    """For the managers' commands. It is the caller's, since supervisord's file may refer to it."""
    return {**os.environ, "PATH": os.environ.get("PATH") or _PATH}


def _send(service: Service, words: List[str]) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [*service.control, *words],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        cwd="/",
        env=environment(),
        preexec_fn=users.switch_to(service.user),
    )


def ask(service: Service, *words: str) -> str:
    with _send(service, list(words)) as child:
        try:
            return os.fsdecode(child.communicate(timeout=_ANSWER_SECONDS)[0]).strip()
        except subprocess.TimeoutExpired:
            child.kill()
            raise TimeoutError(f"timed out waiting for {service.manager} to answer") from None


def programs(service: Service) -> List[Tuple[str, str, str]]:
    """The name, state and pid of each program of a supervisord."""
    said = ask(service, "status")
    found = _PROGRAM_STATE.findall(said)
    if not found:
        raise OSError(said[-200:])
    return found


def state(service: Service) -> Optional[str]:
    """None if the manager cannot be asked, or does not know it."""
    try:
        if service.manager == SYSTEMD:
            said = ask(service, "is-active", service.name)
            return said if said.isalpha() else None
        return next((now for name, now, _ in programs(service) if name == service.name), None)
    except OSError:
        return None


def start_command(service: Service) -> List[str]:
    # A unit that has lost one of several daemons is still active, and would ignore a start.
    is_active = service.manager == SYSTEMD and state(service) in _UP
    return [*service.control, "reload-or-restart" if is_active else "start", service.name]


@contextmanager
def stopping(services: Iterable[Service], seconds: float) -> Iterator[None]:
    """Within the block the managers expect these to end, and so do not start them again."""
    services = list(services)

    def await_none_in(states: Collection[str]) -> None:
        def late() -> List[str]:
            return [str(one) for one in services if state(one) in states]

        processes.wait_for(lambda: not late(), seconds, lambda: f"{', '.join(late())} to stop")

    with ExitStack() as stack:
        for service in services:
            # Do not wait for the answer, which comes only once the daemon has ended.
            order = stack.enter_context(_send(service, ["stop", service.name]))
            stack.callback(order.kill)
        await_none_in(_UP)
        yield
        for unit in (one for one in services if one.manager == SYSTEMD):
            # Spare it the wait for jobs that ignore SIGTERM, which it would kill in the end.
            ask(unit, "kill", "--signal=KILL", unit.name)
        await_none_in((*_UP, *_ENDING))
