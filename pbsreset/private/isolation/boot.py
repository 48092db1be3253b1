"""Process 1 of an isolated host: moves into a copy-on-write view of the file system, then waits.

`unshare` runs this module as a program, in the new namespaces. It imports little, to start
quickly. Everything that it mounts goes when its standard input is closed.
"""

from __future__ import annotations

import ctypes
import json
import os
import shutil
import signal
import socket
import stat
import sys
from contextlib import suppress

from pbsreset.toolkit.onhost import procfs

# From <sys/mount.h>.
_READ_ONLY, _NO_SETUID, _NO_DEVICES, _NO_EXEC = 1, 2, 4, 8
_REMOUNT, BIND, RECURSIVE, _PRIVATE = 32, 4096, 16384, 1 << 18
DETACH = 2
# These show the machine's processes, devices and services, so each host gets its own.
_REPLACED = ("/proc", "/sys", "/run", "/dev")
_HARMLESS_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_DEVICE_LINKS = {"fd": "fd", "stdin": "fd/0", "stdout": "fd/1", "stderr": "fd/2"}
_libc = ctypes.CDLL(None, use_errno=True)


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    source_, target_, kind_, options_ = map(os.fsencode, (source, target, kind, options))
    if _libc.mount(source_, target_, kind_, ctypes.c_ulong(flags), options_):
        reason = os.strerror(ctypes.get_errno())
        raise OSError(f"cannot mount {kind or source} on {target}: {reason}")


def _bind_read_only(source: str, target: str) -> None:
    mount(source, target, flags=BIND)
    mount("", target, flags=_REMOUNT | BIND | _READ_ONLY)


def _is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + "/")


def _mount_points() -> list[str]:
    """Parents come before what is mounted on them."""
    # Skip an automounter's folder, since looking at it would trigger the mount.
    return sorted({one.point for one in procfs.mounts() if one.file_system != "autofs"})


def _overlay(point: str, layer: str) -> None:
    for name in ("lower", "upper", "work"):
        os.makedirs(f"{layer}/{name}")
    mount(point, f"{layer}/lower", flags=BIND)
    _copy_owner_and_mode(os.stat(point), f"{layer}/upper")
    layers = f"lowerdir={layer}/lower,upperdir={layer}/upper,workdir={layer}/work"
    # The flags of statvfs have the values of mount's.
    limits = os.statvfs(point).f_flag & (_NO_SETUID | _NO_DEVICES | _NO_EXEC)
    # Without redirect_dir, a folder of the machine's could not be renamed.
    mount("overlay", "root" + point, "overlay", limits, f"{layers},redirect_dir=on")


def _copy_owner_and_mode(status: os.stat_result, path: str) -> None:
    os.chown(path, status.st_uid, status.st_gid)
    os.chmod(path, stat.S_IMODE(status.st_mode))


def _copy_on_write(points: list[str], left_out: list[str]) -> None:
    """Every mount has its counterpart, so that what it covers stays covered."""
    _overlay("/", "0")
    for number, point in enumerate(points[1:], 1):
        # Skip one that a later mount hides, or that is closed to root, as other users' FUSE is.
        if any(_is_within(point, folder) for folder in left_out) or not os.path.exists(point):
            continue
        if os.path.isfile(point):
            # Docker mounts /etc/hosts and its like one by one.
            shutil.copyfile(point, "root" + point)
        elif os.statvfs(point).f_flag & _READ_ONLY or not os.path.isdir(point):
            _bind_read_only(point, "root" + point)
        else:
            try:
                _overlay(point, str(number))
            except OSError:
                # Some kinds of file system, such as FAT, cannot lie under an overlay.
                _bind_read_only(point, "root" + point)


def _kernel_folders() -> None:
    """There are no cgroups below /sys, since those would be the machine's."""
    mount("proc", "root/proc", "proc")
    # Free a closed connection's port at once. Each PBS command would hold one of only 512 for a
    # minute, and later ones would sleep. This setting belongs to the host's own network.
    with suppress(OSError), open("root/proc/sys/net/ipv4/tcp_max_tw_buckets", "w") as setting:
        setting.write("0")
    # The kernel's other settings are the machine's, so none can be changed from within.
    for name in ("sys", "sysrq-trigger", "irq", "bus"):
        if os.path.exists(f"root/proc/{name}"):
            _bind_read_only(f"root/proc/{name}", f"root/proc/{name}")
    mount("sysfs", "root/sys", "sysfs", _READ_ONLY)


def _devices() -> None:
    """No disk, console or other hardware."""
    mount("tmpfs", "root/dev", "tmpfs", options="mode=755")
    for name in _HARMLESS_DEVICES:
        # Create a new device node: through a bind mount, chmod would change the machine's.
        os.mknod(f"root/dev/{name}", stat.S_IFCHR, os.stat(f"/dev/{name}").st_rdev)
        os.chmod(f"root/dev/{name}", 0o666)
    for name, target in _DEVICE_LINKS.items():
        os.symlink(f"/proc/self/{target}", f"root/dev/{name}")
    os.symlink("pts/ptmx", "root/dev/ptmx")
    for name in ("pts", "shm"):
        os.mkdir(f"root/dev/{name}")
    mount("devpts", "root/dev/pts", "devpts", options="newinstance,ptmxmode=666,mode=620")
    mount("tmpfs", "root/dev/shm", "tmpfs")


def _empty_run() -> None:
    """Without the machine's sockets and pid files, but with the folders that daemons expect."""
    mount("tmpfs", "root/run", "tmpfs", options="mode=755")
    for entry in os.scandir("/run"):
        with suppress(FileNotFoundError):
            if entry.is_symlink():
                os.symlink(os.readlink(entry), "root" + entry.path)
            elif entry.is_dir() and entry.name != "systemd":
                status = entry.stat()
                os.mkdir("root" + entry.path)
                _copy_owner_and_mode(status, "root" + entry.path)


def boot(name: str, outside: str, stage: str, shared: list[str], hidden: list[str]) -> None:
    # Refuse to run in the machine's own mount namespace, where the mounts below would wreck it.
    if os.getpid() != 1 or os.readlink("/proc/self/ns/mnt") == outside:
        raise OSError("it is not in namespaces of its own")
    mount("", "/", flags=_PRIVATE | RECURSIVE)
    points = _mount_points()
    os.umask(0o022)
    # What the host writes is kept in memory, and so cannot outlive it.
    mount("tmpfs", stage, "tmpfs", options="mode=755")
    os.chdir(stage)
    os.mkdir("root")
    _copy_on_write(points, [*_REPLACED, *shared])
    _kernel_folders()
    _devices()
    _empty_run()
    for folder in sorted(shared):
        os.makedirs("root" + folder, exist_ok=True)
        mount(folder, "root" + folder, flags=BIND | RECURSIVE)
    for folder in hidden:
        os.makedirs("root" + folder, exist_ok=True)
        mount("tmpfs", "root" + folder, "tmpfs", options="mode=755")
    os.chdir("root")
    # With both arguments the same, the old root ends up on top of the new one.
    if _libc.pivot_root(b".", b".") or _libc.umount2(b".", DETACH):
        raise OSError(f"cannot change the root folder: {os.strerror(ctypes.get_errno())}")
    os.chdir("/")
    socket.sethostname(name)


if __name__ == "__main__":
    try:
        boot(**json.loads(sys.argv[1]))
    except OSError as error:
        sys.exit(str(error))
    # The kernel then disposes of orphans that have ended, which is all that process 1 must do.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    os.write(1, b"ready\n")
    os.execvp("cat", ["cat"])
