"""Facts about this machine: its addresses, its users, and where a scheduler is installed."""

from __future__ import annotations

import ipaddress
import os
import pwd
import socket
from collections.abc import Iterable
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


def is_this_host(name: str) -> bool:
    if name.lower() == socket.gethostname().lower():
        return True
    theirs = addresses(name)
    if any(map(is_loopback, theirs)):
        return True
    import psutil  # Imported late: the checks above settle the usual cases.

    return any(one.address in theirs for card in psutil.net_if_addrs().values() for one in card)


def ordinary_user() -> str:
    """Who runs a canary job: ourselves, or for root someone with a home and a login shell."""
    if os.geteuid() != 0:
        return pwd.getpwuid(os.geteuid()).pw_name
    accounts = {account.pw_name: account for account in pwd.getpwall() if account.pw_uid}
    if chosen := os.environ.get("PBSRESET_CANARY_USER"):
        with suppress(KeyError):
            if pwd.getpwnam(chosen).pw_uid:
                return chosen
        raise Unhealthy(f"PBSRESET_CANARY_USER names {chosen!r}, who is no ordinary user here")
    if os.environ.get("SUDO_USER") in accounts:
        return os.environ["SUDO_USER"]
    for name, account in sorted(accounts.items(), key=lambda item: item[1].pw_uid):
        can_log_in = not account.pw_shell.endswith(("nologin", "false"))
        if account.pw_uid >= _FIRST_ORDINARY_UID and can_log_in and os.path.isdir(account.pw_dir):
            return name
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
