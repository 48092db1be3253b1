"""Notes what a reset must not harm, and checks it afterwards."""

import os
import resource
import zlib
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil
import pytest

from pbsreset.toolkit.onhost import procfs

LIVE = ["qdel", pytest.param("fast-kill", marks=pytest.mark.needs("force"))]
WIPE = pytest.param("wipe", marks=pytest.mark.needs("wipe"))
PURGE = pytest.param("purge", marks=[pytest.mark.needs("purge"), pytest.mark.long])
STRATEGIES = [*LIVE, WIPE]
# Variables that a start script, pbsreset or systemd sets anew at each start.
_OWN = {"_", "SHLVL", "OLDPWD", "PBSRESET_STARTED_FOR"}
_OWN |= {"INVOCATION_ID", "JOURNAL_STREAM", "SYSTEMD_EXEC_PID", "WATCHDOG_PID"}


def whole_lines(files):
    return {line for file in files for line in file.read_bytes().split(b"\n")[:-1]}


def files_under(folder):
    return [path for path in Path(folder).rglob("*") if path.is_file()]


def circumstances(lab):
    """What each daemon has inherited from whoever started it."""
    pids = lab.daemon_pids()
    return {name: _inherited(psutil.Process(pids[name]), pids.values()) for name in pids}


def _environments_stay_readable():
    """Without CAP_SYS_PTRACE, root cannot read that of a daemon which has run a job."""
    return bool(os.geteuid()) or procfs.has_capability(procfs.CAP_SYS_PTRACE)


def _inherited(process, daemons):
    status = procfs.status(process.pid)
    found = {
        "limits": {name: values for name, *values in procfs.limits(process.pid)},
        "nice": process.nice(),
        "cpus": process.cpu_affinity(),
        "user": (process.uids().real, process.gids().real),
        "status": {field: status[field] for field in ("Umask", "CapBnd", "NoNewPrivs")},
    }
    # A daemon that starts another gives it new variables each time.
    if process.ppid() not in daemons and _environments_stay_readable():
        with suppress(psutil.AccessDenied):
            # Keep checksums, so that a test that fails prints no secret.
            found["environment"] = {
                name: zlib.crc32(os.fsencode(value))
                for name, value in process.environ().items()
                if name not in _OWN
            }
    return found


@contextmanager
def _odd_caller():
    """Commands inherit a limit, a umask and a variable that no daemon may end up with."""
    limits, umask = resource.getrlimit(resource.RLIMIT_MSGQUEUE), os.umask(0o027)
    resource.setrlimit(resource.RLIMIT_MSGQUEUE, (0, limits[1]))
    try:
        with mock.patch.dict(os.environ, OF_THE_CALLER="1"):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_MSGQUEUE, limits)
        os.umask(umask)


class Witness:
    """Make one before the test changes any configuration, then call `reset`."""

    def __init__(self, lab, strategy):
        self.lab, self.strategy = lab, strategy
        self.defaults = lab.default_configuration() if strategy == "wipe" else None
        self.bystander = lab.bystander()
        lab.change_configuration()

    def look(self):
        self.configuration = self.lab.configuration()
        self.daemons = self.lab.daemon_pids()
        self.circumstances = circumstances(self.lab)
        self.log_lines = whole_lines(self.lab.log_files())
        assert self.daemons and self.configuration != self.defaults

    def reset(self, *arguments):
        self.look()
        with _odd_caller():
            report = self.lab.reset("--strategy", self.strategy, *arguments)
        self.lab.assert_empty()
        self.assert_no_harm(report)
        return report

    def assert_no_harm(self, report):
        lab = self.lab
        assert self.strategy in (report["strategy"], "auto")
        assert self.bystander.poll() is None
        if self.strategy == "wipe":
            self.assert_nothing_lost(self.defaults, report["archive"])
            assert self.log_lines - whole_lines(files_under(report["archive"])) == set()
        elif report["strategy"] == "purge":
            self.assert_nothing_lost()
            assert report["archive"] is None
        else:
            assert lab.daemon_pids() == self.daemons
            assert lab.configuration() == self.configuration
            assert self.log_lines - whole_lines(lab.log_files()) == set()
            assert (report["archive"], report["repaired"]) == (None, [])
        lab.assert_runs_a_job()

    def assert_nothing_lost(self, configuration=None, archives=None, found_dead=()):
        """For any route, also one that restarts daemons. By default the configuration stays."""
        lab = self.lab
        assert self.bystander.poll() is None
        assert lab.configuration() == (configuration or self.configuration)
        kept = [*lab.log_files(), *(files_under(archives) if archives else [])]
        assert self.log_lines - whole_lines(kept) == set()
        assert lab.daemon_pids().keys() == self.daemons.keys()
        for name, now in circumstances(lab).items():
            before = self.circumstances[name]
            # Of a dead daemon, only what it shares with the others can be known.
            shared = {"nice", "cpus", "user"} if name in found_dead else before.keys() & now.keys()
            assert {key: now[key] for key in shared} == {key: before[key] for key in shared}, name


def everything(lab):
    """Equal before and after a command that changed nothing."""
    return sorted(lab.jobs()), lab.processes(), lab.configuration(), lab.daemon_pids()
