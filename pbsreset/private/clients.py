"""Leads a scheduler's own commands to the private one when they have lost their environment."""

from __future__ import annotations

import ctypes
import logging
import os
import resource
import shlex
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pbsreset.private.isolation import boot
from pbsreset.toolkit.onhost import private_tags, procfs

_log = logging.getLogger(__name__)

# From <sched.h> and <sys/mount.h>.
_CLONE_FS, _CLONE_NEWNS = 0x200, 0x20000
_SLAVE = 1 << 19
# Bash, because dash drops the variables that hold exported functions, such as `module`. With -p
# it reads no BASH_ENV. A caller who has named another scheduler keeps to that.
_WRAPPER = """\
#!/bin/bash -p
if [[ {unnamed} ]]; then export {settings}; fi
{run}
"""
_RUN = 'exec {program} "$@"'
_RUN_AND_EXPLAIN = '{program} "$@" && exit; code=$?; echo pbsreset: {line} >&2; exit $code'
_libc = ctypes.CDLL(None, use_errno=True)


def write_wrappers(
    folder: Path,
    commands: Iterable[str],
    path: str,
    variables: Mapping[str, str],
    explanations: Mapping[str, str],
) -> None:
    """For each command on this PATH, a script that sets the variables and runs it.

    If a command with one of the `explanations` fails, its script prints that.
    """
    quoted = {name: shlex.quote(value) for name, value in variables.items()}
    unnamed = " && ".join(f"( ! ${name} || ${name} == {value} )" for name, value in quoted.items())
    settings = " ".join(f"{name}={value}" for name, value in quoted.items())
    # Pass over an enclosing private scheduler's wrappers, which may go before these do.
    others = [one for one in path.split(os.pathsep) if not private_tags.tag_of(one)]
    folder.mkdir()
    for name in commands if variables else ():
        if found := shutil.which(name, path=os.pathsep.join(others)):
            program = shlex.quote(os.path.abspath(found))
            line = explanations.get(name, "")
            run = (_RUN_AND_EXPLAIN if line else _RUN).format(
                program=program, line=shlex.quote(line)
            )
            script = _WRAPPER.format(unnamed=unnamed, settings=settings, run=run)
            (folder / name).write_text(script, errors="surrogateescape")
            (folder / name).chmod(0o755)


@contextmanager
def tagged_as_client(folder: Path) -> Iterator[None]:
    """Tag this process, and all that it starts meanwhile, as below this private scheduler."""
    earlier, most = resource.getrlimit(procfs.RLIMIT_LOCKS)
    tag = private_tags.client_tag_of(str(folder))
    if tag is None or most != resource.RLIM_INFINITY:
        yield
        return
    resource.setrlimit(procfs.RLIMIT_LOCKS, (tag, most))
    try:
        yield
    finally:
        resource.setrlimit(procfs.RLIMIT_LOCKS, (earlier, most))


def link_standard_files(folder: Path, files: Mapping[Path, Path]) -> dict[str, str]:
    """Give each own file a second name, alone in a folder, which can be mounted in its place.

    The mounts do not use symbolic links. Through one, the paths in the environment of the
    machine's own daemons would resolve to ours, and a reset would take those daemons for ours.
    """
    links = {}
    for number, (standard, own) in enumerate(files.items()):
        link = folder / str(number) / standard.name
        link.parent.mkdir(parents=True)
        os.link(own, link)
        links[str(standard)] = str(link)
    return links


@contextmanager
def own_mount_namespace() -> Iterator[bool]:
    """Move this thread into a copy of its mount namespace, if it may. Gives whether it has."""
    with ExitStack() as stack:
        earlier, root = (_opened(path, stack) for path in ("/proc/thread-self/ns/mnt", "/"))
        if _libc.unshare(_CLONE_NEWNS):
            yield False
            return
        stack.callback(_return_to, earlier, root)
        try:
            # The machine's new mounts still show here, and ours do not show there.
            boot.mount("", "/", flags=_SLAVE | boot.RECURSIVE)
            is_apart = True
        except OSError:
            is_apart = False
        yield is_apart


def _opened(path: str, stack: ExitStack) -> int:
    descriptor = os.open(path, os.O_RDONLY)
    stack.callback(os.close, descriptor)
    return descriptor


def _return_to(namespace: int, root: int) -> None:
    """Joining a namespace moves a thread to its root, so put the root and current folder back."""
    current = "/"
    with suppress(FileNotFoundError):
        current = os.getcwd()
    # The kernel refuses a thread that shares those two with others.
    if _libc.unshare(_CLONE_FS) or _libc.setns(namespace, _CLONE_NEWNS):
        reason = os.strerror(ctypes.get_errno())
        _log.warning("this process stays in a mount namespace of its own: %s", reason)
        return
    os.fchdir(root)
    os.chroot(".")
    with suppress(OSError):
        os.chdir(current)


@contextmanager
def standard_files_mounted(links: Mapping[str, str]) -> Iterator[None]:
    """Only for use within `own_mount_namespace`. `links` come from `link_standard_files`."""
    with ExitStack() as stack:
        for standard, link in links.items():
            folder = os.path.dirname(standard)
            # Leave out what cannot be mounted: the commands still have their wrappers.
            with suppress(OSError):
                if os.path.exists(standard):
                    boot.mount(link, standard, flags=boot.BIND)
                    stack.callback(_libc.umount2, os.fsencode(standard), boot.DETACH)
                elif os.path.dirname(folder) == "/etc":
                    # Add the file by an overlay. That makes the folder read-only, which only a
                    # folder of the scheduler's own may be.
                    layers = f"lowerdir={os.path.dirname(link)}:{folder}"
                    boot.mount("overlay", folder, "overlay", options=layers)
                    stack.callback(_libc.umount2, os.fsencode(folder), boot.DETACH)
        yield
