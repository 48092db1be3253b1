"""Short ways to drive a stand-in."""

import os
import re
from contextlib import suppress
from pathlib import Path

import pytest

import pbsreset
from pbsreset.testing.contract.lab import wait_until

SLEEP = "exec sleep 60"
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="acts as other users")


def aim_at(pbs, monkeypatch):
    for name in pbs.environment.keys() - {"PATH"}:
        monkeypatch.setenv(name, pbs.environment[name])


def submit(pbs, *options, script=SLEEP, user=None):
    return pbs.run("qsub", *options, stdin=script, user=user).stdout.strip()


def start(pbs, *options, script=SLEEP, sleepers=1, user=None):
    """Return once the job has got as far as its `sleep` commands, and the server knows."""
    wanted = len(sleeping(pbs)) + sleepers
    job = submit(pbs, *options, script=script, user=user)
    wait_until(lambda: len(sleeping(pbs)) == wanted, "the job to start")
    wait_until(lambda: "substate = 41" not in pbs.run("qstat", "-f", "-t").stdout, "its session")
    return job


def sleeping(pbs):
    found = []
    for pid in pbs.job_processes():
        with suppress(OSError):
            found += [pid] if Path(f"/proc/{pid}/comm").read_text() == "sleep\n" else []
    return found


def select(pbs, *options):
    return pbs.run("qselect", *options).stdout.split()


def qmgr(pbs, *directives):
    return "".join(pbs.run("qmgr", "-c", directive).stdout for directive in directives)


def daemons(pbs):
    status = pbs.run("pbs_init.d", "status").stdout
    return {name: int(pid) for name, pid in re.findall(r"(\w+) is (?:pid )?(\d+)", status)}


def reset(*arguments, **options):
    return pbsreset.reset(*arguments, scheduler="openpbs", timeout=60, **options)
