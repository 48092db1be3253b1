"""The reasons why an isolated host cannot be made. All are checked before anything starts."""

from __future__ import annotations

import logging
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from pbsreset.errors import Refused, UsageError
from pbsreset.private.isolation.wiring import SSHD
from pbsreset.toolkit.onhost import procfs

_log = logging.getLogger(__name__)

MOST_HOSTS = 64
# Bit numbers, from <linux/capability.h>.
_CAPABILITIES = {"CAP_SYS_ADMIN": procfs.CAP_SYS_ADMIN, "CAP_NET_ADMIN": procfs.CAP_NET_ADMIN}
_PACKAGES = {"unshare": "util-linux", "nsenter": "util-linux", "ip": "iproute2"}
_SSH_PACKAGES = {SSHD: "OpenSSH's server", "ssh-keygen": "OpenSSH's client"}
# A host's own settings and its scheduler are written here, so these must be copies.
_OWN_THROUGHOUT = ("/etc", "/var/spool", "/proc", "/sys")
_OWN = (*_OWN_THROUGHOUT, "/run", "/dev", "/run/sshd")
_SWEPT = ("/tmp", "/var/tmp", "/root", "/home")


def program(name: str) -> str | None:
    return shutil.which(name, path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin")


def check_machine(hosts: int) -> None:
    if not 0 <= hosts <= MOST_HOSTS:
        raise UsageError(f"--hosts must be from 0 to {MOST_HOSTS}")
    lacking = [name for name, bit in _CAPABILITIES.items() if not procfs.has_capability(bit)]
    if os.geteuid() or lacking:
        raise Refused(
            "an isolated host needs root with CAP_SYS_ADMIN and CAP_NET_ADMIN, and this process "
            + ("is not root" if os.geteuid() else f"lacks {' and '.join(lacking)}")
            + "; use sudo, or docker run --privileged, or do without --isolate"
        )
    for name, package in {**_PACKAGES, **(_SSH_PACKAGES if hosts else {})}.items():
        if not program(name):
            raise Refused(f"an isolated host needs {name}; install {package}")


def check_name(name: str) -> None:
    # A host name has up to 63 characters, and the other hosts' names add a number to it.
    if not re.fullmatch(r"[a-z][a-z0-9-]{0,59}", name) or name == "localhost":
        raise UsageError(f"{name!r} cannot name a host: use up to 60 of a-z, 0-9 and '-'")


def shared_folders(named: Sequence[str | os.PathLike[str]]) -> list[Path]:
    """The current folder and the named ones, without links in their paths."""
    try:
        here = Path.cwd()
    except FileNotFoundError:
        raise UsageError("the current folder has been deleted; change to another") from None
    folders = [Path(one).resolve() for one in named]
    for folder in folders:
        if not folder.is_dir():
            raise UsageError(f"cannot share {folder}: it is not a folder")
        if own := _overlap(folder):
            raise UsageError(f"cannot share {folder}: an isolated host needs its own {own}")
    if own := _overlap(here):
        _log.warning("%s is not shared, since an isolated host needs its own %s", here, own)
        return folders
    if str(here) in _SWEPT:
        _log.warning("%s is the current folder, so what the host does to it is for real", here)
    return [here, *folders]


def _overlap(folder: Path) -> str | None:
    for name in _OWN:
        own = Path(name).resolve()
        if own.is_relative_to(folder) or (name in _OWN_THROUGHOUT and folder.is_relative_to(own)):
            return name
    return None
