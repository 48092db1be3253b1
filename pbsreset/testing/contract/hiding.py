"""Orphans that are hard to see, and a pbsreset that sees less."""

import os
import re
import shutil

import pytest

from pbsreset.testing.contract.lab import wait_until
from pbsreset.toolkit.onhost import procfs

# Docker's defaults, and ipc_lock, without which Torque's MoM does not start.
_DOCKERS_CAPABILITIES = (
    "chown dac_override fowner fsetid kill setgid setuid setpcap net_bind_service net_raw "
    "sys_chroot mknod audit_write setfcap ipc_lock"
)
DETACHED = "</dev/null >/dev/null 2>&1"


def as_in_docker(lab, *arguments, before=()):
    """Run pbsreset without the capability to look into any process."""
    words = lab.command(*arguments, "--json", "--timeout", str(lab.timeout_seconds))
    if os.geteuid() == 0:
        if not shutil.which("setpriv"):
            pytest.skip("needs setpriv")
        kept = ",+".join(_DOCKERS_CAPABILITIES.split())
        words = ["setpriv", f"--bounding-set=-all,+{kept}", *words]
    return lab.run(*before, *words, check=False)


def may_look_into_any_process():
    """Whether the tests and their daemons have CAP_SYS_PTRACE, which Docker drops."""
    return procfs.has_capability(procfs.CAP_SYS_PTRACE)


def jobs_left(lab, outcome):
    """Without the finished ones, if the reset warned that it lacks the powers to forget them.

    That can take the restart of a daemon, which must not come back with fewer capabilities.
    """
    excuse = r"finished jobs stay listed.*would not come back as they are.*capabilit"
    is_excused = any(re.search(excuse, line, re.S) for line in outcome.json.get("warnings", ()))
    return [job for job in lab.jobs() if not (is_excused and job.state == "finished")]


def finished_jobs_orphan(lab, prefix=""):
    """Its pid. It keeps no file of its job open."""
    sleep = lab.sleeper("job/orphan")
    lab.submit(f"setsid -w sh -c '{prefix} {sleep} &' {DETACHED}")
    wait_until(lambda: all(job.state == "finished" for job in lab.jobs()), "the job to end")
    (pid,) = wait_until(lambda: lab.processes("job/orphan"), "the orphan")
    return pid


def is_named(pid, lines):
    return any(f"pid {pid} " in line for line in lines)
