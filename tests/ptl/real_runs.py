"""Runs `pbsreset ptl` with a real PTL, in a folder that holds ptl_rough_suite.py."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pbsreset import Refused
from pbsreset.ptl import results
from pbsreset.ptl.installation import Ptl

COMMAND = [sys.executable, "-m", "pbsreset", "ptl", "--json"]
SUITE = ["--", "-f", "pbs_rough.py"]


@pytest.fixture(autouse=True)
def place(tmp_path, monkeypatch):
    try:
        Ptl()
    except Refused as reason:
        pytest.skip(str(reason))
    shutil.copy(Path(__file__).with_name("ptl_rough_suite.py"), tmp_path / "pbs_rough.py")
    monkeypatch.chdir(tmp_path)


def run(*words, **options):
    done = subprocess.run(
        [*COMMAND, *words], capture_output=True, text=True, timeout=900, **options
    )
    return done.returncode, {**json.loads(done.stdout), "stderr": done.stderr}


def verdicts(folder="ptl-results"):
    saved = results.read(Path(folder, "ptl_test_results.json"))
    return {f"{suite}.{test[:6]}": verdict for (suite, test), verdict in saved.verdicts.items()}
