"""Notes what a reset must not harm, and checks it afterwards."""

import re
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

LIVE = ["qdel", pytest.param("fast-kill", marks=pytest.mark.needs("force"))]
WIPE = pytest.param("wipe", marks=pytest.mark.needs("wipe"))
STRATEGIES = [*LIVE, WIPE]
# Variables that a start script, a daemon's parent or pbsreset sets anew at each start.
_OWN = re.compile(
    r"_|SHLVL|OLDPWD|PBSRESET_STARTED_FOR|CONDOR_(\w+_)?(INHERIT|ID)|_CONDOR_ANCESTOR_\d+"
)


def whole_lines(files):
    return {line for file in files for line in file.read_bytes().split(b"\n")[:-1]}


def files_under(folder):
    return [path for path in Path(folder).rglob("*") if path.is_file()]


def circumstances(lab):
    """What each daemon has inherited from whoever started it."""
    return {name: _inherited(psutil.Process(pid)) for name, pid in lab.daemon_pids().items()}


def _inherited(process):
    status = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    limits = Path(f"/proc/{process.pid}/limits").read_text().splitlines()[1:]
    found = {
        "limits": {line[:26].strip(): line[26:].split()[:2] for line in limits},
        "nice": process.nice(),
        "cpus": process.cpu_affinity(),
        "user": (process.uids().real, process.gids().real),
        "status": [line for line in status if line.startswith(("Umask", "CapBnd", "NoNewPrivs"))],
        "environment": {},
    }
    with suppress(psutil.AccessDenied):
        found["environment"] = {
            name: value for name, value in process.environ().items() if not _OWN.fullmatch(name)
        }
    return found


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
        self.log_lines = whole_lines(self.lab.log_files())
        assert self.daemons and self.configuration != self.defaults

    def reset(self, *arguments):
        self.look()
        report = self.lab.reset("--strategy", self.strategy, *arguments)
        self.lab.assert_empty()
        self.assert_no_harm(report)
        return report

    def assert_no_harm(self, report):
        lab = self.lab
        assert self.strategy in (report["strategy"], "auto")
        assert self.bystander.poll() is None
        if self.strategy == "wipe":
            assert lab.daemon_pids().keys() == self.daemons.keys()
            assert lab.configuration() == self.defaults
            assert self.log_lines - whole_lines(files_under(report["archive"])) == set()
        else:
            assert lab.daemon_pids() == self.daemons
            assert lab.configuration() == self.configuration
            assert self.log_lines - whole_lines(lab.log_files()) == set()
            assert (report["archive"], report["repaired"]) == (None, [])
        lab.assert_runs_a_job()


def everything(lab):
    """Equal before and after a command that changed nothing."""
    return sorted(lab.jobs()), lab.processes(), lab.configuration(), lab.daemon_pids()
