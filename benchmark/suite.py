"""A pytest run of one-job tests: on a private Slurm, and on a stock one that nobody cleans."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmark import shell
from benchmark.results import Notes
from benchmark.timing import Case, Contender
from pbsreset.testing import PrivateScheduler

STOCK = "a running stock Slurm, no clean-up"

_COUNT = 30
_TESTS = """
import subprocess, time, pytest

def said(*words):
    return subprocess.check_output(words, text=True).strip()

@pytest.mark.parametrize("number", range({count}))
def test_job(number, tmp_path):
    name, output = f"job-{{time.time_ns()}}", tmp_path / "output"
    job = said("sbatch", "--parsable", "-J", name, "-o", output, "--wrap", "echo ran")
    while {is_unfinished}:
        time.sleep(0.02)
    assert output.read_text() == "ran\\n"
"""
_IN_SQUEUE = 'said("squeue", "-h", "-j", job)'
_NOT_IN_SACCT = 'said("sacct", "-nX", "--name", name, "-o", "state") != "COMPLETED"'


def cases(scale: float) -> Iterator[Case]:
    """Each is valid until the next is asked for."""
    count = max(1, round(_COUNT * scale))
    for accounting in (False, True):
        # This is only a way to start a stock Slurm, with the same settings. It is never reset.
        stock = PrivateScheduler(
            "slurm", accounting=accounting, stock_timing=True, set_environment=False
        )
        with tempfile.TemporaryDirectory() as folder, stock:
            condition = _NOT_IN_SACCT if accounting else _IN_SQUEUE
            Path(folder, "test_jobs.py").write_text(
                _TESTS.format(count=count, is_unfinished=condition)
            )
            yield Case(
                "suite-accounting" if accounting else "suite",
                f"{count} Slurm tests that each wait for a job{' in sacct' * accounting}",
                load=os.sync,
                observer=lambda: None,
                contenders=_contenders(folder, accounting, stock.environment["SLURM_CONF"]),
                already_clean=True,
            )


def _contenders(folder: str, accounting: bool, stock_conf: str) -> list[Contender]:
    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", folder]
    settings = ["private=true", "scheduler=slurm", f"private_accounting={accounting}"]

    def ours() -> Notes:
        said = shell.run(*pytest, "--pbsreset", *(f"-opbsreset_{one}" for one in settings))
        return {"resets": next(line for line in said.splitlines() if " resets in " in line)}

    def theirs() -> None:
        shell.run("env", f"SLURM_CONF={stock_conf}", *pytest)

    return [Contender("pbsreset", ours), Contender(STOCK, theirs, most_runs=1)]
