"""Names this host's users, and lets a child process become one."""

import os
import pwd
from typing import Callable, Optional


def user_name(uid: Optional[int]) -> str:
    try:
        return "" if uid is None else pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def switch_to(user: Optional[str]) -> Optional[Callable[[], None]]:
    """What a child calls between fork and exec to become the user. None if there is no need."""
    if user is None:
        return None
    # Look everything up now: the child of a process with threads must not take locks.
    account = pwd.getpwnam(user)
    groups = os.getgrouplist(user, account.pw_gid)

    def switch() -> None:
        os.setgroups(groups)
        os.setgid(account.pw_gid)
        os.setuid(account.pw_uid)

    return None if account.pw_uid == os.geteuid() else switch
