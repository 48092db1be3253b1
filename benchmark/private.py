"""Times private OpenPBS servers: `python -m benchmark.private ROW --user NAME`, as root.

Every server here is a private one, so the machine's own is not touched. A start counts until a
job has run.
"""

from __future__ import annotations

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from pbsreset.testing import IsolatedHost, PrivateScheduler

_PBSRESET = [sys.executable, "-m", "pbsreset"]
_JOB = "qsub -f -W block=true -o /dev/null -e /dev/null -- /bin/sleep"
_TESTS = """
import subprocess, pytest

@pytest.mark.parametrize("number", range({count}))
def test_job(clean_pbs, number):
    subprocess.run({job}, check=True, cwd="/")
"""


def job(user: str, seconds: int = 0) -> list[str]:
    return [
        shutil.which("runuser") or "/sbin/runuser",
        "-u",
        user,
        "--",
        *_JOB.split(),
        f"{seconds}",
    ]


def run(*words: str | Path, cwd: str = "/") -> None:
    subprocess.run(words, check=True, cwd=cwd, stdout=subprocess.DEVNULL, timeout=900)


def start(user: str, *options: str) -> float:
    """Seconds until the job has run. The removal that follows is not counted."""
    script = ["sh", "-c", '"$@" >/dev/null && date +%s.%N', "sh", *job(user)]
    words = [*_PBSRESET, "private", "--scheduler", "openpbs", *options, "--", *script]
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        began = time.time()
        return float(subprocess.check_output(words, cwd=folder, timeout=300)) - began


def timed(*commands: Sequence[str | Path]) -> float:
    began = time.monotonic()
    for words in commands:
        run(*words)
    return time.monotonic() - began


def median(measure: Callable[[], float]) -> float:
    return statistics.median(measure() for _ in range(3))


def against_restore(user: str) -> str:
    ours = median(lambda: start(user))
    with PrivateScheduler("openpbs"):
        run(*_PBSRESET, "baseline", "save", "new")
        restore = [*_PBSRESET, "--yes", "--strategy", "restore", "--baseline", "new"]
        theirs = median(lambda: timed(restore, job(user)))
    return f"private {ours:.1f} s, restore {theirs:.1f} s: {ours / theirs:.2f} times (at most 1.25)"


def against_init_script(user: str) -> str:
    ours = median(lambda: start(user))
    # Use an isolated host, since the script makes a node only for the standard ports.
    with IsolatedHost() as host:
        host.start_scheduler("openpbs")
        script = '. /etc/pbs.conf; "$PBS_EXEC/libexec/pbs_init.d" '
        host.run(["sh", "-ec", script + 'stop; rm -r "$PBS_HOME"'], check=True, capture_output=True)
        began = time.monotonic()
        # Wait for the node, since a job that comes earlier waits ten minutes for the next cycle.
        script += "start >/dev/null 2>&1; until pbsnodes -a | grep -q free; do sleep 0.1; done"
        for words in (["sh", "-ec", script], job(user)):
            host.run(words, check=True, stdout=subprocess.DEVNULL, timeout=120)
        theirs = time.monotonic() - began
    return f"private {ours:.1f} s, init script {theirs:.1f} s: {theirs / ours:.2f} times faster (3)"


def eight_at_once(user: str) -> str:
    one = median(lambda: start(user))
    with ThreadPoolExecutor(8) as pool:
        eight = max(pool.map(start, [user] * 8))
    return f"one {one:.1f} s, the last of eight {eight:.1f} s: {eight / one:.2f} times (at most 2)"


def isolated(user: str) -> str:
    # An isolated host has another name, and so a template of its own.
    start(user, "--isolate")
    plain, apart = median(lambda: start(user)), median(lambda: start(user, "--isolate"))
    return f"private {plain:.1f} s, isolated {apart:.1f} s: {apart - plain:+.1f} s (at most 1)"


def workers(user: str) -> str:
    """Takes over three minutes, nearly all for the one worker."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_jobs.py").write_text(_TESTS.format(count=64, job=job(user, 2)))
        settings = "[pytest]\npbsreset_private = true\npbsreset_scheduler = openpbs\n"
        Path(folder, "pytest.ini").write_text(settings)
        pytest = [sys.executable, "-m", "pytest", "-q", folder]
        eight, one = timed([*pytest, "-n", "8"]), timed(pytest)
    return f"one worker {one:.0f} s, eight {eight:.0f} s: {one / eight:.2f} times faster (5)"


def size(user: str) -> str:
    """Memory is the proportional set size, which counts a shared page once."""
    with PrivateScheduler("openpbs") as private:
        run(*job(user))
        memory = sum(one.memory_full_info().pss for one in psutil.Process().children(True))
        disk = int(subprocess.check_output(["du", "-sB1", private.folder]).split()[0])
    return f"{memory / 1e6:.0f} MB of memory, the keeper included, and {disk / 1e6:.0f} MB of disk"


ROWS = {
    "restore": against_restore,
    "init-script": against_init_script,
    "eight": eight_at_once,
    "isolated": isolated,
    "workers": workers,
    "size": size,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmark.private", description=__doc__)
    parser.add_argument("rows", nargs="+", choices=ROWS)
    parser.add_argument("--user", required=True, help="the ordinary user who owns the jobs")
    arguments = parser.parse_args()
    print(f"first start, which may build the template: {start(arguments.user):.1f} s", flush=True)
    for row in arguments.rows:
        print(f"{row}: {ROWS[row](arguments.user)}", flush=True)
