"""Gives a daemon a host name of its own, in new UTS and mount namespaces."""

import os
import socket
import subprocess
from typing import Callable

# From <sched.h> and <sys/mount.h>.
_CLONE_NEWNS, _CLONE_NEWUTS, _CLONE_NEWUSER = 0x20000, 0x4000000, 0x10000000
_BIND, _RECURSIVE, _SLAVE = 1 << 12, 1 << 14, 1 << 19


def setter(name: str, hosts_file: str) -> Callable[[], None]:
    """What a child calls between fork and exec. `hosts_file` becomes its /etc/hosts."""
    import ctypes  # Imported late: only a start needs it.

    # Look everything up now: the child of a process with threads must not take locks.
    libc = ctypes.CDLL(None)
    unshare, mount = libc.unshare, libc.mount

    def require(result: int) -> None:
        if result:
            raise OSError(f"cannot give a daemon the host name {name}")

    def set_host_name() -> None:
        user, group = os.geteuid(), os.getegid()
        # Root needs no user namespace, and in one could not run jobs as other users.
        require(unshare(_CLONE_NEWNS | _CLONE_NEWUTS | (_CLONE_NEWUSER if user else 0)))
        maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
        for file, content in maps.items() if user else ():
            with open(f"/proc/self/{file}", "wb") as opened:
                opened.write(content.encode())
        socket.sethostname(name)
        # The machine's new mounts still show here, and ours does not show there.
        require(mount(None, b"/", None, ctypes.c_ulong(_SLAVE | _RECURSIVE), None))
        require(mount(os.fsencode(hosts_file), b"/etc/hosts", None, ctypes.c_ulong(_BIND), None))

    return set_host_name


def can_be_set() -> bool:
    """Whether a child can get a host name of its own, found by trying.

    Docker's defaults deny the namespaces, and Ubuntu's AppArmor denies their use.
    """
    try:
        subprocess.run(["/bin/sh", "-c", ":"], preexec_fn=setter("trial", "/etc/hosts"))
    except subprocess.SubprocessError:
        return False
    return True
