"""Lists this host's processes and their users, and signals them without hitting a reused pid."""

import os
import pwd
import re
import signal
import time
from contextlib import suppress
from functools import lru_cache
from typing import Callable, Dict, Iterator, List, NamedTuple, Optional, Set

from pbsreset.toolkit.onhost import procfs

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_KERNEL = tuple(int(part) for part in re.findall(r"\d+", os.uname().release)[:2])
_HAS_PIDFD = hasattr(signal, "pidfd_send_signal") and _KERNEL >= (5, 1)
# The flag PF_KTHREAD in /proc/PID/stat.
_KERNEL_THREAD = 0x00200000
# The number of CLOCK_BOOTTIME, for which Python 3.6 has no name.
_CLOCK_SINCE_BOOT = 7
# A scan follows at most this many new pids, or it would never end on a host that forks quickly.
_MOST_NEW_PIDS = 20000
# Debian installs Slurm's daemons as links to these files. One that is reconfigured executes its own
# file again, and so takes that name.
_USUAL_NAMES = {f"{name}-wlm": name for name in ("slurmctld", "slurmd", "slurmstepd")}


class Process(NamedTuple):
    pid: int
    name: str
    state: str
    parent: int
    group: int
    session: int
    started: int
    """Clock ticks since boot. With the pid, it identifies a process."""


def read(pid: int) -> Optional[Process]:
    """None for what cannot be killed: a zombie, a thread, a part of the kernel, or nothing."""
    head, _, tail = procfs.read(pid, "stat").rpartition(b") ")
    # Counted from the state: 6 is the flags, 17 the threads, 19 the start, 35 the exit signal.
    fields = tail.split()
    if not head or int(fields[6]) & _KERNEL_THREAD or fields[35] == b"-1":
        return None
    # A process whose first thread has ended shows as a zombie while its other threads run.
    if fields[0] in (b"Z", b"X") and int(fields[17]) <= 1:
        return None
    name = os.fsdecode(head.partition(b"(")[2])
    name = _USUAL_NAMES.get(name, name)
    parent, group, session = map(int, fields[1:4])
    return Process(pid, name, fields[0].decode(), parent, group, session, int(fields[19]))


def _kernel_threads() -> Set[int]:
    """They are most of a quiet machine's pids, and one file lists them as kthreadd's children."""
    fields = procfs.read(2, "stat").rpartition(b") ")[2].split()
    # In a container, pid 2 is an ordinary process.
    is_kthreadd = fields and int(fields[6]) & _KERNEL_THREAD
    return set(map(int, procfs.read(2, "task/2/children").split())) if is_kthreadd else set()


def _last_pid() -> int:
    return int(procfs.content("/proc/loadavg").split()[-1])


def scan() -> Iterator[Process]:
    """Every process, also those that start during the scan, so a fork-and-exit loop is seen."""
    if os.geteuid() == 0 and procfs.hides_other_users():
        raise OSError(
            "/proc is mounted with hidepid, which hides other users' processes even from this "
            f"root; mount it without, or {procfs.PTRACE_REMEDY}"
        )
    user_name.cache_clear()
    last = _last_pid()
    kernel = _kernel_threads()
    pids = [pid for pid in procfs.pids() if pid not in kernel]
    budget = len(pids) + _MOST_NEW_PIDS
    while pids and budget > 0:
        yield from filter(None, map(read, pids))
        budget -= len(pids)
        previous, last = last, _last_pid()
        pids = list(range(previous + 1 if previous <= last else 1, last + 1))


def table() -> Dict[int, Process]:
    return {process.pid: process for process in scan()}


def sessions() -> List[int]:
    return sorted({process.session for process in scan()})


def raw_environment(pid: int) -> bytes:
    """NUL before and after each NAME=value. None are there if it has gone or `is_unreadable`."""
    try:
        return b"\0" + procfs.read_as_owner(pid, "environ", procfs.content)
    except OSError:
        return b"\0"


def environment(pid: int) -> Optional[Dict[str, str]]:
    """None if the process `is_unreadable`."""
    entries = (one.partition("=") for one in os.fsdecode(raw_environment(pid)).split("\0"))
    found = {name: value for name, equals, value in entries if name and equals}
    return None if not found and is_unreadable(pid) else found


def is_unreadable(pid: int) -> bool:
    """Whether it is alive, but we may not read its environment and links.

    For a root without CAP_SYS_PTRACE, that is one which has changed its user without a new program
    (as HTCondor's daemons do), is setuid or not dumpable, or has capabilities that we lack.
    """
    try:
        procfs.read_as_owner(pid, "cwd", os.readlink)
    except OSError as error:
        return isinstance(error, PermissionError) and read(pid) is not None
    return False


def variable(raw: bytes, name: str) -> Optional[str]:
    """One variable's value, from the result of `raw_environment`."""
    _, found, rest = raw.partition(b"\0" + os.fsencode(name) + b"=")
    return os.fsdecode(rest.partition(b"\0")[0]) if found else None


def arguments(pid: int) -> List[str]:
    return [os.fsdecode(word) for word in procfs.read(pid, "cmdline").split(b"\0")[:-1]]


def option(pid: int, name: str) -> Optional[str]:
    """The word after this one on its command line."""
    words = arguments(pid)
    return words[words.index(name) + 1] if name in words[:-1] else None


def owner(pid: int) -> Optional[int]:
    """The real uid. None if the process has ended."""
    uids = procfs.status_field(pid, b"Uid")
    return int(uids[0]) if uids else None


def catches(pid: int, number: int) -> bool:
    """Whether it has a handler for that signal."""
    return procfs.has_bit(procfs.status(pid), "SigCgt", number - 1)


def ignores(pid: int, number: int) -> bool:
    """Whether it ignores that signal. One that also blocks it may still take it with sigwait."""
    status, bit = procfs.status(pid), number - 1
    return procfs.has_bit(status, "SigIgn", bit) and not procfs.has_bit(status, "SigBlk", bit)


def link(pid: int, name: str) -> Optional[str]:
    """The target of cwd, exe or ns/pid. None if the process has gone or `is_unreadable`."""
    try:
        target = procfs.read_as_owner(pid, name, os.readlink)
    except OSError:
        return None
    return target[: -len(" (deleted)")] if target.endswith(" (deleted)") else target


def open_files(pid: int) -> Iterator[str]:
    """What each of its descriptors leads to. Nothing if the process has gone or `is_unreadable`."""
    with suppress(OSError):
        yield from filter(None, (link(pid, f"fd/{fd}") for fd in os.listdir(f"/proc/{pid}/fd")))


def in_container(pid: int) -> bool:
    """Whether it is in a pid namespace below ours, where our paths and names mean other things."""
    return len(procfs.status_field(pid, b"NSpid")) > 1


def moment(ticks: int) -> float:
    """From clock ticks since boot to seconds since the epoch."""
    since_boot = time.clock_gettime(_CLOCK_SINCE_BOOT)
    return time.time() - since_boot + ticks / _TICKS_PER_SECOND


def start_time(process: Process) -> float:
    """Seconds since the epoch."""
    return moment(process.started)


def is_alive(process: Process) -> bool:
    now = read(process.pid)
    return now is not None and now.started == process.started


def send(process: Process, number: int) -> bool:
    """Signal exactly this process. False if it has gone or may not be signalled."""
    try:
        # An open /proc/PID is a pidfd: it stays bound to the process that is checked here.
        handle = os.open(f"/proc/{process.pid}", os.O_RDONLY)
        try:
            if not is_alive(process):
                return False
            if _HAS_PIDFD:
                signal.pidfd_send_signal(handle, number)
            else:
                os.kill(process.pid, number)
        finally:
            os.close(handle)
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return False
    return True


def wait_for(done: Callable[[], object], seconds: float, waiting_for: Callable[[], str]) -> None:
    """Poll with pauses of a twentieth of the time waited so far, from 1 ms up to 250 ms."""
    began = time.monotonic()
    while not done():
        waited = time.monotonic() - began
        if waited >= seconds:
            raise TimeoutError(f"timed out waiting for {waiting_for()}")
        time.sleep(min(0.001 + waited / 20, 0.25))


def describe(process: Process) -> str:
    return f"pid {process.pid} ({ascii(process.name)[1:-1]})"


@lru_cache(maxsize=None)
def user_name(uid: Optional[int]) -> str:
    """Remembered until the next scan, since a thousand processes may have one owner."""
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
