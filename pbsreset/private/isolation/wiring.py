"""The network and the ssh of a set of isolated hosts."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

SSHD = "/usr/sbin/sshd"
_KEYS = "/etc/ssh/isolated"


def _address(index: int) -> str:
    """The hosts reach no other network, so any private range will do."""
    return f"10.77.0.{index + 1}"


def links(pids: Sequence[int]) -> list[str]:
    """For each host, the input of `ip -batch`. The first host has the bridge, and goes first.

    OpenPBS's daemons need an address other than loopback, so a lone host gets one too.
    """
    first = ["link add eth0 type bridge", "link add port0 type veth peer name spare"]
    first += ["link set port0 master eth0 up", "link set spare up"]
    for index, pid in enumerate(pids[1:], 1):
        first.append(f"link add port{index} type veth peer name eth0 netns {pid}")
        first.append(f"link set port{index} master eth0 up")
    # A bridge would otherwise take a port's hardware address, and change it with its ports.
    first.append("link set eth0 address 02:00:00:00:00:01")
    common = "address add {}/24 dev eth0\nlink set eth0 up\nlink set lo up\n"
    return [
        "\n".join([*(first if index == 0 else []), common.format(_address(index))])
        for index in range(len(pids))
    ]


def name_files(name: str, names: Sequence[str], nsswitch: str) -> dict[str, str]:
    """Names resolve through /etc/hosts alone, since a name server would only time out."""
    hosts = "".join(f"{_address(index)} {one}\n" for index, one in enumerate(names))
    return {
        "/etc/hostname": name + "\n",
        "/etc/hosts": f"127.0.0.1 localhost\n{hosts}",
        "/etc/resolv.conf": "",
        "/etc/nsswitch.conf": re.sub(r"(?m)^\s*hosts:.*\n?", "", nsswitch) + "\nhosts: files\n",
    }


def ssh_files(roots: tuple[str, str], users: tuple[str, str]) -> dict[str, tuple[str, int]]:
    """Each file's text and mode, given two pairs of a private and a public key.

    Every user gets in without a password, since schedulers copy a job's output as its owner.
    Only root gets in as root, and without root's login scripts, which may be slow or print text:
    bash skips .bashrc if it seems to be nested (SHLVL), and zsh looks for its own in ZDOTDIR.
    """
    client = f"""\
Match localuser root
    IdentityFile {_KEYS}/root
    ControlMaster auto
    ControlPath /run/ssh-%C
    ControlPersist 60
Match all
    IdentityFile {_KEYS}/users
    GlobalKnownHostsFile {_KEYS}/known
    UserKnownHostsFile /dev/null
    BatchMode yes
    LogLevel ERROR
"""
    path = re.sub(r'["\\\n]', "", os.environ.get("PATH", os.defpath))
    server = f"""\
HostKey {_KEYS}/root
AuthorizedKeysFile {_KEYS}/users.pub {_KEYS}/root.pub
AuthenticationMethods publickey
StrictModes no
UsePAM yes
SetEnv "PATH={path}"
Subsystem sftp internal-sftp
Match User root
    AuthorizedKeysFile {_KEYS}/root.pub
    PermitUserRC no
    SetEnv "PATH={path}" SHLVL=1 ZDOTDIR={_KEYS}
"""
    # Without PAM, sshd turns away an account that has no password.
    pam = "".join(f"{kind} required pam_permit.so\n" for kind in ("auth", "account", "session"))
    public = {
        f"{_KEYS}/root.pub": roots[1],
        f"{_KEYS}/users": users[0],
        f"{_KEYS}/users.pub": users[1],
        f"{_KEYS}/known": f"* {roots[1]}",
        "/etc/ssh/ssh_config": client,
        "/etc/ssh/sshd_config": server,
        "/etc/pam.d/sshd": pam,
    }
    return {
        f"{_KEYS}/root": (roots[0], 0o600),
        **{name: (text, 0o644) for name, text in public.items()},
    }
