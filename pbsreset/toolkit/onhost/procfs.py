"""Reads the kernel's tables in /proc, each with one parser.

Other hosts have no psutil, so `onhost` code reads them here. All other code asks psutil, and comes
here only for what psutil lacks, such as capabilities. A process that has ended has empty tables.
"""

import os
import re
import resource
import signal
from functools import lru_cache
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Set, Tuple, TypeVar

Result = TypeVar("Result")

# Bits in a set of capabilities.
CAP_NET_ADMIN, CAP_IPC_LOCK, CAP_SYS_PTRACE, CAP_SYS_ADMIN = 12, 14, 19, 21
PTRACE_REMEDY = "run pbsreset with CAP_SYS_PTRACE (docker run --cap-add SYS_PTRACE)"
# States of a TCP socket.
TCP_TIME_WAIT, TCP_LISTEN = 0x06, 0x0A
# Python's resource module has no name for it.
RLIMIT_LOCKS = 10

# In /proc/PID/limits, the name fills this many columns.
_LIMIT_NAME_COLUMNS = 26
_LOCK_LIMIT = re.compile(rb"\nMax file locks +(\w+)")
_BLOCK_BYTES = 1 << 16
# Operations of prctl(2).
_SET_DEATH_SIGNAL, _GET_DEATH_SIGNAL, _GET_DUMPABLE, _SET_DUMPABLE = 1, 2, 3, 4
_INTERRUPTIONS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM)


class Mount(NamedTuple):
    point: str
    file_system: str
    options: Dict[str, str]


class TcpSocket(NamedTuple):
    local_port: int
    state: int


def content(path: str) -> bytes:
    """Without a file object, which would double the system calls of every scan."""
    handle, parts = os.open(path, os.O_RDONLY), []
    try:
        while True:
            parts.append(os.read(handle, _BLOCK_BYTES))
            if not parts[-1]:
                return b"".join(parts)
    finally:
        os.close(handle)


def pids() -> List[int]:
    return sorted(int(name) for name in os.listdir("/proc") if name.isdigit())


def read(pid: int, name: str) -> bytes:
    """One of a process's files that any user may read. Empty if the process has ended."""
    try:
        return content(f"/proc/{pid}/{name}")
    except OSError:
        return b""


def status(pid: int) -> Dict[str, List[str]]:
    """The words of each field in /proc/PID/status."""
    lines = (line.partition(":") for line in os.fsdecode(read(pid, "status")).split("\n"))
    return {field: value.split() for field, _, value in lines if field}


def status_field(pid: int, field: bytes) -> List[bytes]:
    """The words of one field of `status`, in a twentieth of the time. Not for the first, Name."""
    return read(pid, "status").partition(b"\n" + field + b":")[2].partition(b"\n")[0].split()


def has_bit(fields: Dict[str, List[str]], mask: str, bit: int) -> bool:
    """Test a hexadecimal mask among the fields of `status`, such as SigIgn or CapEff."""
    return bool(int(fields.get(mask, ["0"])[0], 16) >> bit & 1)


def has_capability(capability: int) -> bool:
    """Whether this process has it in its effective set."""
    return has_bit(status(os.getpid()), "CapEff", capability)


def limits(pid: int) -> List[Tuple[str, int, int]]:
    """The name, soft value and hard value of each resource limit, indexed by its RLIMIT number.

    Unlike prlimit(2), this works on another user's process without CAP_SYS_RESOURCE.
    """
    found = []
    for line in read(pid, "limits").decode().splitlines()[1:]:
        words = line[_LIMIT_NAME_COLUMNS:].split()[:2]
        soft, hard = (resource.RLIM_INFINITY if one == "unlimited" else int(one) for one in words)
        found.append((line[:_LIMIT_NAME_COLUMNS].strip().lower(), soft, hard))
    return found


def lock_limit(pid: int) -> Optional[int]:
    """The soft limit on file locks. Linux does not enforce it, so it can serve as a tag."""
    found = _LOCK_LIMIT.search(read(pid, "limits"))
    if not found:
        return None
    return int(found.group(1)) if found.group(1).isdigit() else resource.RLIM_INFINITY


def cgroup_paths(pid: int) -> Dict[str, str]:
    """The process's cgroup in each hierarchy, by its controllers. Version 2's name is empty."""
    rows = (os.fsdecode(line).split(":", 2) for line in read(pid, "cgroup").splitlines())
    return {row[1]: row[2] for row in rows if len(row) == 3}


def cgroups(pid: int) -> Set[str]:
    """All cgroups that contain the process, directly or not, except the root."""
    found = set()
    for path in cgroup_paths(pid).values():
        while path.startswith("/") and path.strip("/"):
            found.add(path)
            path = os.path.dirname(path)
    return found


def mounts() -> List[Mount]:
    """This process's mounts, in the order in which they were made."""
    found = []
    for line in content("/proc/self/mounts").split(b"\n")[:-1]:
        _, escaped, file_system, options = line.split(b" ")[:4]
        point = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code.group(1), 8)]), escaped)
        pairs = (option.partition("=") for option in os.fsdecode(options).split(","))
        settings = {name: value for name, _, value in pairs}
        found.append(Mount(os.fsdecode(point), os.fsdecode(file_system), settings))
    return found


def tcp_sockets() -> List[TcpSocket]:
    """Those of IPv4 and of IPv6, in this network namespace."""
    tables = (read(os.getpid(), name) for name in ("net/tcp", "net/tcp6"))
    rows = (line.split() for table in tables for line in table.splitlines()[1:])
    return [TcpSocket(int(row[1].partition(b":")[2], 16), int(row[3], 16)) for row in rows]


def is_listened_on(port: int) -> bool:
    return TcpSocket(port, TCP_LISTEN) in tcp_sockets()


def unix_sockets() -> Dict[str, str]:
    """The path of each bound Unix socket, by the name that it has among a process's open files."""
    lines = content("/proc/net/unix").split(b"\n")[1:]
    rows = (os.fsdecode(line).split(None, 7) for line in lines)
    return {f"socket:[{row[6]}]": row[7] for row in rows if row[7:]}


def flock_holder(descriptor: int) -> Optional[int]:
    """The pid that holds a flock on this open file, if the kernel shows it."""
    file = os.fstat(descriptor)
    inode = f"{os.major(file.st_dev):02x}:{os.minor(file.st_dev):02x}:{file.st_ino}"
    try:
        found = re.search(rf"FLOCK +\w+ +\w+ +(\d+) {inode} ", content("/proc/locks").decode())
    except OSError:
        return None
    return int(found.group(1)) if found else None


def hides_other_users() -> bool:
    """Whether /proc is mounted with hidepid, in a way that keeps other users' processes from us."""
    # Every scan asks, so do not parse the mounts in the usual case.
    if b"hidepid" not in content("/proc/self/mounts"):
        return False
    options = next((one.options for one in reversed(mounts()) if one.point == "/proc"), {})
    level = options.get("hidepid", "0")
    if level in ("0", "off"):
        return False
    # One group, by default root's, is exempt from all levels but the strictest.
    is_exempt = int(options.get("gid", 0)) in (os.getegid(), *os.getgroups())
    is_exempt = is_exempt and level not in ("4", "ptraceable")
    return not (is_exempt or has_capability(CAP_SYS_PTRACE))


def read_as_owner(pid: int, name: str, reader: Callable[[str], Result]) -> Result:
    """Call `reader` on /proc/PID/NAME. PermissionError if even the owner may not read it.

    A root without CAP_SYS_PTRACE, as in Docker, may read a process's environment and links only
    while its file-system user and group are the process's. Those two ids belong to one thread,
    and changing them takes microseconds.
    """
    path = f"/proc/{pid}/{name}"
    try:
        return reader(path)
    except PermissionError:
        if os.geteuid() != 0:
            raise
    owner = os.stat(f"/proc/{pid}")
    return _with_file_system_ids(owner.st_uid, owner.st_gid, lambda: reader(path))


@lru_cache(maxsize=None)
def _libc() -> Any:
    import ctypes  # Imported late: a root with all capabilities never gets here.

    return ctypes.CDLL(None)


def _with_file_system_ids(uid: int, gid: int, action: Callable[[], Result]) -> Result:
    import ctypes

    libc, own_gid, death_signal = _libc(), os.getegid(), ctypes.c_int()
    # Save the two settings that the kernel resets at any change of identity.
    dumpable = libc.prctl(_GET_DUMPABLE)
    libc.prctl(_GET_DEATH_SIGNAL, ctypes.byref(death_signal))
    # Block signals: a handler that raised halfway would leave this thread as the other user.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _INTERRUPTIONS)
    try:
        libc.setfsgid(gid)
        libc.setfsuid(uid)
        return action()
    finally:
        libc.setfsuid(0)
        libc.setfsgid(own_gid)
        libc.prctl(_SET_DUMPABLE, dumpable)
        libc.prctl(_SET_DEATH_SIGNAL, death_signal.value)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
