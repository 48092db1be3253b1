"""Reads the attributes that a process inherits, such as limits, and gives them to a new process."""

import os
import resource
import signal
import subprocess
from contextlib import suppress
from typing import Callable, Dict, List, NamedTuple, Optional, Tuple

from pbsreset.toolkit.onhost import procfs

# The numbers of the calls ioprio_set and ioprio_get, for which libc has no function.
_IO_CALLS = {"x86_64": (251, 252), "aarch64": (30, 31), "ppc64le": (273, 274)}
_IO_OF_PROCESS = 1
_CAP_SYS_RESOURCE = 24
_PR_CAPBSET_DROP, _PR_SET_NO_NEW_PRIVS = 24, 38

_known_shortfalls: Dict[str, List[str]] = {}


class ProcessAttributes(NamedTuple):
    limits: List[Tuple[str, int, int]]
    """Name, soft and hard value, in the order of the kernel's numbers."""
    nice: int
    policy: Tuple[int, int]
    """The scheduling policy, and the real-time priority."""
    io_priority: int
    cpus: List[int]
    umask: int
    oom_score: int
    capabilities: int
    """The bounding set, one bit for each."""
    no_new_privileges: bool


class Identity(NamedTuple):
    user: int
    group: int
    groups: List[int]


def read(pid: int) -> Optional[ProcessAttributes]:
    """None if it has gone. All of this can be read of any process, with no capability."""
    import ctypes  # Imported late: only a restart needs it.

    calls = _IO_CALLS.get(os.uname().machine)
    with suppress(ProcessLookupError, KeyError, ValueError):
        status = procfs.status(pid)
        return ProcessAttributes(
            procfs.limits(pid),
            os.getpriority(os.PRIO_PROCESS, pid),
            (os.sched_getscheduler(pid), os.sched_getparam(pid).sched_priority),
            max(0, ctypes.CDLL(None).syscall(calls[1], _IO_OF_PROCESS, pid)) if calls else 0,
            sorted(os.sched_getaffinity(pid)),
            int(status.get("Umask", ["022"])[0], 8),
            int(procfs.read(pid, "oom_score_adj")),
            int(status["CapBnd"][0], 16),
            status.get("NoNewPrivs") == ["1"],
        )
    return None


def identity(pid: int) -> Optional[Identity]:
    """The real ids, which stay when a daemon acts as another user for a while."""
    with suppress(KeyError):
        status = procfs.status(pid)
        return Identity(
            int(status["Uid"][0]), int(status["Gid"][0]), list(map(int, status["Groups"]))
        )
    return None


def setter(wanted: ProcessAttributes, ids: Optional[Identity]) -> Callable[[], None]:
    """What a child calls between fork and exec. It sets each attribute as far as it may."""
    import ctypes

    # Look everything up now: the child of a process with threads must not take locks.
    libc, calls = ctypes.CDLL(None), _IO_CALLS.get(os.uname().machine)
    prctl, syscall = libc.prctl, libc.syscall
    extra = int(procfs.status(os.getpid())["CapBnd"][0], 16) & ~wanted.capabilities

    def set_attributes() -> None:
        # Undo what nohup or a test runner has done to the signals.
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        for number in set(signal.Signals) - {signal.SIGKILL, signal.SIGSTOP}:
            signal.signal(number, signal.SIG_DFL)
        os.umask(wanted.umask)
        for kind, (_, soft, hard) in enumerate(wanted.limits):
            _set_limit(kind, soft, hard)
        with suppress(OSError):
            os.sched_setscheduler(0, wanted.policy[0], os.sched_param(wanted.policy[1]))
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, 0, wanted.nice)
        with suppress(OSError):
            os.sched_setaffinity(0, wanted.cpus)
        with suppress(OSError), open("/proc/self/oom_score_adj", "wb") as file:
            file.write(b"%d" % wanted.oom_score)
        if calls:
            syscall(calls[0], _IO_OF_PROCESS, 0, wanted.io_priority)
        for bit in range(extra.bit_length()):
            if extra >> bit & 1:
                prctl(_PR_CAPBSET_DROP, bit, 0, 0, 0)
        if wanted.no_new_privileges:
            prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        if ids and os.geteuid() == 0:
            if sorted(os.getgroups()) != sorted(ids.groups):
                os.setgroups(ids.groups)
            os.setgid(ids.group)
            os.setuid(ids.user)

    return set_attributes


def _set_limit(kind: int, soft: int, hard: int) -> None:
    try:
        resource.setrlimit(kind, (soft, hard))
    except (ValueError, OSError):
        most = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (soft if 0 <= soft < most else most, most))


def shortfalls(wanted: ProcessAttributes) -> List[str]:
    """The attributes that a new child could not get, found by starting one and reading them.

    The limit on core files is left to `core_shortfall`.
    """
    # Forking a test run's process takes milliseconds, and each restart asks this three times.
    own = os.getpid()
    question = repr((wanted, read(own), os.geteuid(), procfs.status_field(own, b"CapEff")))
    if question not in _known_shortfalls:
        _known_shortfalls[question] = _tried_shortfalls(wanted)
    return list(_known_shortfalls[question])


def _tried_shortfalls(wanted: ProcessAttributes) -> List[str]:
    with subprocess.Popen(
        ["/bin/cat"], stdin=subprocess.PIPE, preexec_fn=setter(wanted, None)
    ) as child:
        got = read(child.pid)
    if got is None:
        raise OSError("a process cannot run with a daemon's limits")
    found = [
        f"{name} would be {_shown(*has)}, not {_shown(*had)}"
        for kind, ((name, *had), (_, *has)) in enumerate(zip(wanted.limits, got.limits))
        if had != has and kind != resource.RLIMIT_CORE
    ]
    # Do not compare oom_score_adj: a daemon that cares sets its own.
    for field, name in [
        ("nice", "niceness"),
        ("policy", "scheduling policy"),
        ("io_priority", "I/O priority"),
        ("cpus", "CPUs"),
        ("no_new_privileges", "no_new_privs"),
    ]:
        if getattr(got, field) != getattr(wanted, field):
            found.append(f"{name} would be {getattr(got, field)}, not {getattr(wanted, field)}")
    if os.geteuid() == 0 and wanted.capabilities & ~got.capabilities:
        found.append(f"capabilities would be {got.capabilities:x}, not {wanted.capabilities:x}")
    return found


def core_shortfall(wanted: ProcessAttributes) -> List[str]:
    """A warning if the daemon's limit on core files cannot be restored.

    It is no reason to refuse: sudo lowers this limit, and Docker's root cannot raise it again.
    """
    name, soft, hard = wanted.limits[resource.RLIMIT_CORE]
    most = resource.getrlimit(resource.RLIMIT_CORE)[1]
    is_enough = most == resource.RLIM_INFINITY or 0 <= hard <= most
    if is_enough or procfs.has_capability(_CAP_SYS_RESOURCE):
        return []
    return [
        f"{name} is at most {most}, and was {_shown(soft, hard)}; "
        "to keep it under sudo, put `Set disable_coredump false` in sudo.conf "
        "and `Defaults rlimit_core=user` in sudoers"
    ]


def _shown(soft: int, hard: int) -> str:
    words = ["unlimited" if one == resource.RLIM_INFINITY else str(one) for one in (soft, hard)]
    return words[0] if soft == hard else "{} (hard {})".format(*words)
