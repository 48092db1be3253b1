"""Facts about this machine: its addresses, its users, and where a scheduler is installed."""

from __future__ import annotations

import ipaddress
import os
import pwd
import socket
from collections.abc import Container, Iterable
from contextlib import suppress
from pathlib import Path

from pbsreset.errors import Refused, Unhealthy

_FIRST_ORDINARY_UID = 1000


def addresses(name: str) -> set[str]:
    try:
        return {str(found[4][0]) for found in socket.getaddrinfo(name, None)}
    except (OSError, UnicodeError):
        return set()


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def has_route_to(address: str) -> bool:
    """Nothing is sent: to connect a UDP socket only looks the route up."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))
        return True
    return False


def is_this_host(name: str) -> bool:
    if name.lower() == socket.gethostname().lower():
        return True
    theirs = addresses(name)
    if any(map(is_loopback, theirs)):
        return True
    import psutil  # Imported late: the checks above settle the usual cases.

    return any(one.address in theirs for card in psutil.net_if_addrs().values() for one in card)


def own_name() -> str:
    """The name of this process's user. A container may run under a number that has none."""
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        raise Refused(
            f"user {os.geteuid()} has no entry in /etc/passwd, and a scheduler knows its users "
            "by name; add one, or run as a user who has one"
        ) from None


def ordinary_user(preferred: Container[str] = ()) -> str:
    """Who runs a canary job: ourselves, or for root someone with a home and a login shell."""
    if os.geteuid() != 0:
        return own_name()
    accounts = {account.pw_name: account for account in pwd.getpwall() if account.pw_uid}
    if chosen := os.environ.get("PBSRESET_CANARY_USER"):
        with suppress(KeyError):
            if pwd.getpwnam(chosen).pw_uid:
                return chosen
        raise Unhealthy(f"PBSRESET_CANARY_USER names {chosen!r}, who is no ordinary user here")
    caller = os.environ.get("SUDO_USER")
    for account in sorted(
        accounts.values(),
        key=lambda one: (one.pw_name not in preferred, one.pw_name != caller, one.pw_uid),
    ):
        can_log_in = not account.pw_shell.endswith(("nologin", "false"))
        is_person = account.pw_uid >= _FIRST_ORDINARY_UID and can_log_in
        if account.pw_name == caller or (is_person and os.path.isdir(account.pw_dir)):
            return account.pw_name
    raise Unhealthy("no ordinary user can run the canary job; name one in PBSRESET_CANARY_USER")


def prefix_of(scheduler: str, landmark: str, first: Iterable[str], last: Iterable[str]) -> Path:
    """The folder that holds `landmark`: one of `first`, above a folder on PATH, or of `last`."""
    above_path = [os.path.dirname(folder.rstrip("/")) for folder in os.get_exec_path()]
    for prefix in filter(os.path.isabs, [*first, *above_path, *last]):
        if os.access(Path(prefix, landmark), os.X_OK):
            return Path(prefix)
    raise Refused(f"{scheduler}'s programs are neither on PATH nor in {' or '.join(last)}")


def path_with(prefix: Path) -> str:
    """PATH, with the prefix's programs ahead of another scheduler's of the same name."""
    path = os.get_exec_path()
    ours = [str(prefix / "bin"), str(prefix / "sbin")]
    # Put a system prefix last: /usr/bin at the front would hide a virtual environment's Python.
    if str(prefix) in ("/", "/usr", "/usr/local"):
        return os.pathsep.join(dict.fromkeys([*path, *ours]))
    return os.pathsep.join(dict.fromkeys([*ours, *path]))
