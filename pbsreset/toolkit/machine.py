"""Facts about this machine: its addresses and its users."""

import ipaddress
import os
import pwd
import socket
from contextlib import suppress

from pbsreset.errors import Unhealthy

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


def is_listened_on(port: int) -> bool:
    import psutil

    listening = (one for one in psutil.net_connections("tcp") if one.status == psutil.CONN_LISTEN)
    return any(one.laddr and one.laddr.port == port for one in listening)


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
