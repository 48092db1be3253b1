"""Private schedulers of the real kind, beside the one that the lab drives."""

import json
import os
import random
import re
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil
import pytest

from pbsreset.core.enclosing import switch_environment
from pbsreset.private import folders
from pbsreset.testing import PrivateScheduler
from pbsreset.testing.contract.hiding import finished_jobs_orphan, is_named
from pbsreset.testing.contract.lab import is_alive, wait_until

pytestmark = pytest.mark.real()
PBSRESET = [sys.executable, "-m", "pbsreset"]
# In the temporary folders only these count, since other programs write there too.
_NAMES = [
    "pbs[._]*",
    "pbsreset-*",
    "*_env_save",
    ".s.PGSQL*",
    "trqauthd*",
    "*condor*",
    "FS_*",
    "*slurm*",
    "demo-*",
]
_FILES = ["dev/shm/*", "run/postgresql/*"]
_FILES += [f"{folder}/{name}" for folder in ("tmp", "var/tmp") for name in _NAMES]


def footprint():
    """The processes, listening ports, shared memory and files that a private one could leave."""
    files = [path for pattern in _FILES for path in Path("/").glob(pattern)]
    segments = Path("/proc/sysvipc/shm").read_text().splitlines()
    living = psutil.process_iter(["name", "status"])
    return {
        *((one.pid, one.info["name"]) for one in living if one.info["status"] != "zombie"),
        *(one.laddr for one in psutil.net_connections("tcp") if one.status == psutil.CONN_LISTEN),
        *(f"shared memory {line.split()[1]}" for line in segments),
        *files,
        *folders.part("running").iterdir(),
    }


def wait_for_nothing_new(before):
    with suppress(AssertionError):
        wait_until(lambda: footprint() <= before, "all of it to go", 30)
    assert footprint() - before == set()


def test_the_demo_resets_a_private_one_and_leaves_the_machines_alone(lab):
    lab.submit(count=2)
    wait_until(lambda: len(lab.processes()) == 2, "the jobs")
    state = lambda: (lab.jobs(), lab.processes(), lab.configuration(), lab.daemon_pids())  # noqa: E731
    before, traces = state(), footprint()
    shown = lab.run(*PBSRESET, "demo", "--scheduler", lab.scheduler).out
    assert "Before: 12 jobs (4 running), 4 job processes" in shown
    assert "After: 0 jobs (0 running), 0 job processes" in shown
    assert state() == before
    wait_for_nothing_new(traces)


@pytest.mark.needs("survivors")
def test_an_orphan_of_a_private_one_is_no_suspect_of_the_machines(lab):
    lab.start()
    machines = dict(os.environ)
    with ExitStack() as stack:
        private = stack.enter_context(PrivateScheduler(lab.scheduler, set_environment=False))
        stack.callback(switch_environment(private.environment))
        other = stack.enter_context(closing(type(lab)()))
        other.open()
        orphan = finished_jobs_orphan(other, "env -i")
        report = json.loads(subprocess.check_output(lab.command("--json"), env=machines))
        assert report["jobs_removed"] == 1 and not is_named(orphan, report["suspects"])
        assert is_alive(orphan)


@pytest.mark.needs("baselines")
def test_it_starts_from_a_named_baseline_and_keeps_its_logs(lab, tmp_path):
    lab.change_configuration()
    for words in (["save", "site"], ["export", "site", tmp_path / "machine"]):
        lab.run(*PBSRESET, "baseline", *words, "--scheduler", lab.scheduler)
    lab.undo.callback(
        lab.run, *PBSRESET, "baseline", "delete", "site", "--scheduler", lab.scheduler
    )
    options = ["--scheduler", lab.scheduler, "--baseline", "site", "--archive-dir", tmp_path]
    script = '"$@" baseline save now && "$@" baseline export now $0 && "$@" wait --canary'
    inside = ["sh", "-c", script, tmp_path / "private", *PBSRESET]
    lab.run(*PBSRESET, "private", *options, "--", *inside)
    private, machine = ((tmp_path / name).read_text() for name in ("private", "machine"))
    if lab.scheduler == "slurm":
        # It is a small copy, whose slurm.conf says what scontrol had changed.
        assert re.search(r"PartitionName=debug .*MaxTime=01:17:00", private)
        assert re.search(r"NodeName=.* Weight=7", private) and "KillWait=5" in private
    else:
        assert private == machine
    assert [path for path in tmp_path.glob("pbsreset-private-*/*Z/*/**/*") if path.is_file()]


@pytest.mark.long
def test_fifty_starts_killed_at_random_moments_leave_nothing(request):
    private = [*PBSRESET, "private", "--scheduler", request.config.getoption("--real"), "--"]
    chance, before = random.Random(12), footprint()
    subprocess.run([*private, "true"], check=True)
    began = time.monotonic()
    subprocess.run([*private, "true"], check=True)
    whole = time.monotonic() - began
    for _ in range(10):
        owners = [psutil.Popen([*private, "true"]) for _ in range(5)]
        for owner in owners:
            time.sleep(chance.uniform(0, whole / 2))
            # Every other time the keeper dies too, and it falls to a later run.
            for victim in [*(owner.children() if chance.random() < 0.5 else []), owner]:
                with suppress(psutil.NoSuchProcess):
                    os.kill(victim.pid, 9)
            owner.wait()
    wait_until(lambda: not _keepers() - before, "the keepers to end")
    subprocess.run([*private, "true"], check=True)
    wait_for_nothing_new(before)


def _keepers():
    everyone = psutil.process_iter(["name", "cmdline"])
    found = (one for one in everyone if "pbsreset.private.keeper" in (one.info["cmdline"] or []))
    return {(one.pid, one.info["name"]) for one in found}
