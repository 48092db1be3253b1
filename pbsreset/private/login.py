"""An sshd of the owner's on loopback, whose logins reach a private scheduler."""

from __future__ import annotations

import os
import pwd
import resource
import shlex
import shutil
import socket
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from pbsreset.errors import Message, Option, Refused, ResetFailed
from pbsreset.toolkit.onhost import private_tags, processes, procfs
from pbsreset.transport.deadline import Deadline

_ADDRESS = "127.0.0.1"
_CLIENTS = ("ssh", "scp", "sftp")
# Root's sshd does not start without this folder, which the machine's own service would make.
_PRIVILEGE_SEPARATION = Path("/run/sshd")
# StrictModes would reject a key below /var/tmp. Without PAM, root's sshd turns away an account
# whose password is locked; an ordinary user's can neither use PAM nor see the lock.
_SERVER = """\
ListenAddress {address}:{port}
HostKey {host_key}
AuthorizedKeysFile {public_key}
AllowUsers {user}
AuthenticationMethods publickey
StrictModes no
UsePAM {uses_pam}
PidFile none
MaxSessions 100
MaxStartups 100
Subsystem sftp internal-sftp
SetEnv {variables}
"""
_CLIENT = """\
Host pbsreset localhost {address}
    HostName {address}
    Port {port}
    User {user}
    IdentityFile {key}
    IdentitiesOnly yes
    UserKnownHostsFile {known_hosts}
    UpdateHostKeys no
"""
# `ssh -F` reads no other file, so this one brings in the usual two for every other host. It is kept
# apart from the file above, since libraries such as paramiko read that with parsers of their own.
_WRAPPED_CLIENT = """\
Include {config}
Host pbsreset localhost {address}
    ProxyCommand none
    ControlPath none
Host *
    Include ~/.ssh/config /etc/ssh/ssh_config
"""


class Login(NamedTuple):
    """How to log in to a private scheduler, as its owner on 127.0.0.1."""

    port: int
    key: Path
    config: Path
    """For `ssh -F`. It defines the hosts pbsreset, localhost and 127.0.0.1."""

    @classmethod
    def beside(cls, folder: Path, port: int) -> Login:
        return cls(port, folder / "ssh/key", folder / "ssh/config")

    @classmethod
    def in_environment(cls, environment: Mapping[str, str]) -> Login | None:
        port, key, config = map(environment.get, VARIABLES)
        return cls(int(port), Path(key), Path(config)) if port and key and config else None

    def variables(self) -> dict[str, str]:
        return dict(zip(VARIABLES, map(str, self)))


VARIABLES = [f"PBSRESET_SSH_{field.upper()}" for field in Login._fields]


def find_programs() -> dict[str, str]:
    """Passes over the wrappers of an enclosing private scheduler."""
    folders = [one for one in os.get_exec_path() if not private_tags.tag_of(one)]
    path = os.pathsep.join([*folders, "/usr/sbin", "/usr/local/sbin"])
    found = {name: shutil.which(name, path=path) for name in ("sshd", "ssh-keygen", *_CLIENTS)}
    for name in ("sshd", "ssh-keygen"):
        if not found[name]:
            raise Refused(Message(Option("ssh"), f" needs {name}; install openssh-server"))
    return {name: os.path.abspath(program) for name, program in found.items() if program}


def start(
    login: Login, uid: int, variables: Mapping[str, str], wrappers: Path, deadline: Deadline
) -> processes.Process:
    """Returns the sshd, once it listens. Each login gets the variables."""
    programs, folder = find_programs(), login.key.parent
    try:
        owner = pwd.getpwuid(uid)
    except KeyError:
        raise Refused(Message(Option("ssh"), f" needs a passwd entry for user {uid}")) from None
    folder.mkdir(mode=0o700)
    for key in (login.key, folder / "host_key"):
        generate = [programs["ssh-keygen"], "-q", "-t", "ed25519", "-N", "", "-C", "pbsreset"]
        subprocess.run([*generate, "-f", key], check=True, stdin=subprocess.DEVNULL)
    _write_configuration(login, owner, variables)
    _write_wrappers(wrappers, programs, folder / "wrapped_config")
    with (folder / "sshd.log").open("w+", errors="replace") as log:
        for path in [*folder.iterdir(), folder]:
            os.chown(path, owner.pw_uid, -1)
        if uid == 0:
            _PRIVILEGE_SEPARATION.mkdir(mode=0o755, exist_ok=True)
        sshd = subprocess.Popen(
            [programs["sshd"], "-D", "-e", "-f", folder / "sshd_config"],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            preexec_fn=lambda: _become_client(owner, folder),
        )
        for _ in deadline.poll("the private sshd to listen"):
            if sshd.poll() is not None or _is_listening(login.port):
                break
        if sshd.poll() is None and (process := processes.read(sshd.pid)):
            return process
        log.seek(0)
        raise ResetFailed(f"the private sshd ended while starting: {log.read().strip()}")


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((_ADDRESS, port)) == 0


def _become_client(owner: pwd.struct_passwd, folder: Path) -> None:
    """Take the tests' tag and the owner's identity.

    With that tag a login finds its scheduler under sudo too, and no reset kills it.
    """
    most = resource.getrlimit(procfs.RLIMIT_LOCKS)[1]
    if most == resource.RLIM_INFINITY and (tag := private_tags.client_tag_of(str(folder))):
        resource.setrlimit(procfs.RLIMIT_LOCKS, (tag, most))
    if owner.pw_uid != os.geteuid():
        os.initgroups(owner.pw_name, owner.pw_gid)
        os.setgid(owner.pw_gid)
        os.setuid(owner.pw_uid)


def _write_configuration(
    login: Login, owner: pwd.struct_passwd, variables: Mapping[str, str]
) -> None:
    folder = login.key.parent
    values = {
        "address": _ADDRESS,
        "port": login.port,
        "user": _quoted(owner.pw_name),
        "uses_pam": "no" if owner.pw_uid else "yes",
        "variables": " ".join(_quoted(f"{name}={value}") for name, value in variables.items()),
        "host_key": _quoted(folder / "host_key"),
        "config": _quoted(login.config),
        # In these three settings, % begins a token.
        "key": _quoted(login.key).replace("%", "%%"),
        "public_key": _quoted(f"{login.key}.pub").replace("%", "%%"),
        "known_hosts": _quoted(folder / "known_hosts").replace("%", "%%"),
    }
    texts = {
        "sshd_config": _SERVER.format(**values),
        login.config.name: _CLIENT.format(**values),
        "wrapped_config": _WRAPPED_CLIENT.format(**values),
        "known_hosts": f"[{_ADDRESS}]:{login.port} {(folder / 'host_key.pub').read_text()}",
    }
    for name, text in texts.items():
        (folder / name).write_bytes(os.fsencode(text))


def _quoted(value: object) -> str:
    text = str(value)
    if "\n" in text:
        raise Refused(Message(Option("ssh"), f" cannot pass on a line break, as in {text!r}"))
    return '"{}"'.format(text.replace("\\", "\\\\").replace('"', '\\"'))


def _write_wrappers(folder: Path, programs: Mapping[str, str], config: Path) -> None:
    """They let an unedited `ssh localhost` log in, with nothing written to ~/.ssh."""
    folder.mkdir(exist_ok=True)
    for name in programs.keys() & _CLIENTS:
        command = shlex.join([programs[name], "-F", str(config)])
        (folder / name).write_bytes(os.fsencode(f'#!/bin/sh\nexec {command} "$@"\n'))
        (folder / name).chmod(0o755)
