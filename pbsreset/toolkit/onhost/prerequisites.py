"""Checks what a restart depends on outside the installation: the container, MUNGE and folders."""

import os
import pwd
import re
import shutil
import signal
import stat
import subprocess
from pathlib import Path
from typing import Dict, Optional

from pbsreset.toolkit.onhost import processes
from pbsreset.toolkit.onhost.census import Census
from pbsreset.toolkit.onhost.layout import Layout
from pbsreset.toolkit.onhost.processes import Process

# Programs that start one child, and end when it does.
_WRAPPERS = re.compile(
    r"tini(-static)?(-\w+)?|(docker|podman|dumb)-init(_.*)?|catatonit|sudo|su|runuser|timeout"
)
_SHELLS = ("sh", "bash", "dash", "ash", "ksh", "zsh")
_MUNGE_SECONDS = 5


def obstacle(layout: Layout, with_munge: bool) -> Optional[str]:
    """Why the daemons would not run again. A server that has just answered vouches for MUNGE."""
    socket = layout.munge_socket() if with_munge else None
    closed = closed_folder(layout.users_of_folders())
    return closed or (None if socket is None else _munge_failure(socket))


def keeps_container_alive(daemon: Process, census: Census) -> Optional[str]:
    """Why process 1, and its container with it, would end if this daemon did."""
    if daemon.pid == 1:
        how = "it is the container's first process"
    else:
        child = daemon
        while child.pid != 1:
            parent = census.everyone.get(child.parent)
            if not (parent and _waits_for(parent, child, census)):
                return None
            child = parent
        how = f"the container's first process ({child.name}) waits for it"
    return (
        f"{how}, so the container would end with it; "
        "start it in the background, and end the entrypoint with `sleep infinity`"
    )


def _waits_for(parent: Process, child: Process, census: Census) -> bool:
    # Go by the first argument, since a script's process is named after the script.
    program = os.path.basename("".join(processes.arguments(parent.pid)[:1]))
    siblings = [one for one in census.everyone.values() if one.parent == parent.pid]
    siblings.sort(key=lambda one: (one.started, one.pid))
    if _WRAPPERS.fullmatch(program):
        # Its own child is the oldest. An init has adopted the others.
        return siblings[0] == child
    # A daemon that has detached itself, or an interactive shell's job, is in another group.
    if program not in _SHELLS or child.group != parent.group:
        return False
    # A script that has gone on to another command, such as `tail -f`, waits for that one.
    daemons = census.members(*census.names())
    return not any(
        one.group == parent.group and one not in daemons and not _is_in_background(one, parent)
        for one in siblings[siblings.index(child) + 1 :]
    )


def _is_in_background(command: Process, shell: Process) -> bool:
    """A script runs a command that ends in & with SIGINT ignored."""
    return processes.ignores(command.pid, signal.SIGINT) and not processes.ignores(
        shell.pid, signal.SIGINT
    )


def _munge_failure(socket: str) -> Optional[str]:
    """Why MUNGE gives no credential at this socket, or at its usual one."""
    # Ask its own command, which alone knows where the usual socket is.
    program = shutil.which("munge", path=os.pathsep.join([*os.get_exec_path(), os.defpath]))
    if not program:
        return None
    try:
        done = subprocess.run(
            [program, "--no-input", *([f"--socket={socket}"] if socket else [])],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            timeout=_MUNGE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"munged gave no answer in {_MUNGE_SECONDS} s; restart it"
    said = os.fsdecode(done.stderr).strip()
    return f"munged does not answer ({said}); start it" if done.returncode else None


def closed_folder(users: Dict[str, str]) -> Optional[str]:
    """Why one of these paths cannot be reached by the user who is given for it."""
    for path, user in users.items():
        try:
            pwd.getpwnam(user)
        except KeyError:
            if user.isdecimal():
                continue
            return f"there is no user {user}, who is to use {path}"
        for folder in reversed([*Path(path).parents, *Path(os.path.realpath(path)).parents]):
            if folder.is_dir() and not _may_enter(user, folder):
                return f"user {user} cannot enter {folder}, above {path}; run: chmod o+x {folder}"
    return None


def _may_enter(user: str, folder: Path) -> bool:
    if folder.stat().st_mode & stat.S_IXOTH or os.geteuid() != 0:
        return True
    # Try it as the user, since a group or an ACL may let them in.
    tried = subprocess.run(
        ["/bin/sh", "-c", 'test -x "$0"', str(folder)], preexec_fn=processes.switch_to(user)
    )
    return tried.returncode == 0
