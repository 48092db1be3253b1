"""The reasons to refuse a reset. All are checked before anything changes."""

import os
import pwd
from collections.abc import Sequence

from pbsreset.errors import Refused
from pbsreset.plugin.model import Request, SiteFacts


def check_privilege(site: SiteFacts, request: Request) -> None:
    if site.privileged:
        return
    me = pwd.getpwuid(os.geteuid()).pw_name
    if request.user != me:
        raise Refused(
            f"this needs root, or --sudo; to remove only your own jobs, run: pbsreset --user {me}"
        )


def check_named_server(site: SiteFacts, request: Request) -> None:
    if request.server is not None and not _same_host(request.server, site.server):
        raise Refused(f"--server names {request.server}, but the server here is {site.server}")


def check_not_production(
    site: SiteFacts, request: Request, other_hosts: Sequence[str] = ()
) -> None:
    if request.guest and not site.privileged:
        return  # It can remove only what the caller has just submitted, and changes no setting.
    signs = {
        "its server runs on another host": not site.server_is_here,
        "it is a failover pair": site.failover,
        f"it has other execution hosts ({_some(other_hosts)})": bool(other_hosts),
    }
    found = [sign for sign, present in signs.items() if present]
    if found and request.server is None:
        raise Refused(
            f"this may be a production system: {' and '.join(found)}; "
            f"if you mean it, add --server {site.server}"
        )


def check_home_may_be_replaced(site: SiteFacts) -> None:
    if site.failover:
        raise Refused("the home of a failover pair is never replaced; use qdel or fast-kill")
    if not site.server_is_here:
        raise Refused(f"the home can only be replaced from the server's host, {site.server}")


def _same_host(one: str, other: str) -> bool:
    """A short name stands for its long form, but two different long names never match."""
    shorter, longer = sorted((one.lower(), other.lower()), key=len)
    return shorter == longer or (shorter == longer.partition(".")[0] and not shorter.isdigit())


def _some(names: Sequence[str], most: int = 5) -> str:
    return ", ".join([*names[:most], "..."] if len(names) > most else names)
