"""Which of a daemon's limits a caller must be able to give back."""

import os
import resource
import shutil
import subprocess
import sys

import pytest

# Lowers two hard limits for good, as sudo does with the first, and compares with what it had.
LOWERED = """
import os, resource
from pbsreset.toolkit.onhost import attributes
had = attributes.read(os.getpid())
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_NOFILE, (99, 99))
print(*attributes.shortfalls(had), sep=";")
print(*attributes.core_shortfall(had))
"""


def test_a_lower_limit_on_core_files_is_worth_a_warning_and_any_other_a_refusal():
    if resource.getrlimit(resource.RLIMIT_CORE)[1] == 0 or not shutil.which("setpriv"):
        pytest.skip("needs setpriv, and core files")
    as_in_docker = ["setpriv", "--bounding-set=-sys_resource"] if os.geteuid() == 0 else []

    said = subprocess.check_output([*as_in_docker, sys.executable, "-c", LOWERED], text=True)

    refusal, warning = said.splitlines()
    assert refusal.startswith("max open files would be 99, not ") and ";" not in refusal
    assert warning.startswith("max core file size is at most 0, and was ")
