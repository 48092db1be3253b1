"""Opens files and folders without following a link that another user has planted.

A symbolic link is followed if it is root's or ours, or leads to something of its own owner's.
Each part of a path is opened from the part before, so none can be swapped after its check.
"""

import errno
import os
import stat
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO, Iterator, List, Optional

from pbsreset.toolkit.onhost.processes import user_name

# As many as the kernel follows.
_MOST_LINKS = 40


class Untrusted(OSError):
    """What is at the path may have been put there to mislead us."""


def is_ours(uid: int) -> bool:
    return uid in (0, os.geteuid())


@contextmanager
def held(path: str, trust_folder: bool = False) -> Iterator[str]:
    """Give a name for what is at the path now, which keeps its meaning for the whole block.

    `trust_folder` checks only the path's last part, for a folder that the configuration names.
    """
    with ExitStack() as stack:
        name = f"/proc/self/fd/{_walk(path, trust_folder, stack)}"
        try:
            yield name
        except OSError as error:
            for field in ("filename", "filename2"):
                if (str(getattr(error, field)) + "/").startswith(name + "/"):
                    setattr(error, field, path + getattr(error, field)[len(name) :])
            raise


@contextmanager
def made(folder: str, mode: int) -> Iterator[str]:
    """Like `held`, for a folder that is first made, with those above it, if it is missing."""
    parent, name = os.path.split(folder.rstrip("/"))
    if name and not os.path.lexists(os.path.join(parent, name)):
        with made(parent, 0o755) as above, suppress(FileExistsError):
            os.mkdir(f"{above}/{name}", mode)
    with held(folder) as found:
        if not os.path.isdir(found):
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), folder)
        yield found


def resolve(path: str) -> str:
    """Like os.path.realpath, for a path whose end need not exist."""
    path = os.path.join(os.getcwd(), path) if not os.path.isabs(path) else path
    try:
        with held(path) as name:
            return os.readlink(name)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        parent, last = os.path.split(path.rstrip("/"))
    if not os.path.islink(path):
        return os.path.normpath(os.path.join(resolve(parent), last))
    if not is_ours(os.lstat(path).st_uid):
        raise _refusal(path, os.lstat(path).st_uid)
    return resolve(os.path.join(parent, os.readlink(path)))


def is_trusted(path: str) -> bool:
    try:
        resolve(path)
    except Untrusted:
        return False
    return True


def reading(path: str, trust_folder: bool = False) -> BinaryIO:
    """Open a regular file. A FIFO or a device is never opened, since that can block or act."""
    with held(path, trust_folder) as name:
        status = os.stat(name)
        if not stat.S_ISREG(status.st_mode):
            raise Untrusted(f"{path} is not a regular file")
        if status.st_nlink > 1 and not status.st_mode & stat.S_IROTH:
            folder_owner = os.stat(os.path.dirname(os.readlink(name))).st_uid
            if not is_ours(folder_owner) and folder_owner != status.st_uid:
                raise Untrusted(
                    f"{path} is a hard link, in a folder of {user_name(folder_owner)}'s, "
                    "to someone else's private file; remove it"
                )
        return open(name, "rb")


def _walk(path: str, trust_folder: bool, stack: ExitStack) -> int:
    """Return a descriptor of type O_PATH, which the stack closes."""

    def step(name: str, folder: Optional[int], flags: int = os.O_NOFOLLOW) -> int:
        try:
            descriptor = os.open(name, os.O_PATH | flags, dir_fd=folder)
        except OSError as error:
            raise OSError(error.errno, error.strerror, path) from None
        stack.callback(os.close, descriptor)
        return descriptor

    def follow(route: str, start: Optional[int], links: List[str]) -> int:
        here = step("/" if route.startswith("/") else ".", start)
        for name in filter(None, route.split("/")):
            folder, here = here, step(name, here)
            link = os.fstat(here)
            if stat.S_ISLNK(link.st_mode) and link.st_dev == os.stat("/proc").st_dev:
                # Leave it to the kernel: /proc/PID/root does not lead where its text says.
                here = step(name, folder, 0)
            elif stat.S_ISLNK(link.st_mode):
                links.append(name)
                if len(links) > _MOST_LINKS:
                    raise Untrusted(f"{path}: {os.strerror(errno.ELOOP)}")
                here = follow(os.readlink("", dir_fd=here), folder, links)
                if not is_ours(link.st_uid) and os.fstat(here).st_uid != link.st_uid:
                    place = os.readlink(f"/proc/self/fd/{folder}")
                    raise _refusal(os.path.join(place, name), link.st_uid)
        return here

    if trust_folder:
        return follow(os.path.basename(path), step(os.path.dirname(path) or ".", None, 0), [])
    return follow(path, None, [])


def _refusal(link: str, uid: int) -> Untrusted:
    return Untrusted(
        f"{link} is a link that {user_name(uid)} made to something that is not theirs; "
        "remove it, or if it is right, take it over with chown -h"
    )
