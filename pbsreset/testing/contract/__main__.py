"""Runs the contract suite on the scheduler that a plugin's own Lab drives."""

import argparse
import pkgutil
import sys

import pytest

from pbsreset.testing.contract.running import ContractPlugin

parser = argparse.ArgumentParser(
    "python -m pbsreset.testing.contract",
    description="Test a scheduler plugin, DESTROYING that scheduler's jobs and configuration.",
    epilog="Other arguments go to pytest.",
    allow_abbrev=False,
)
parser.add_argument("lab", metavar="MODULE:CLASS", help="a subclass of Lab")
parser.add_argument("--long", action="store_true", help="also run the tests that take minutes")
arguments, for_pytest = parser.parse_known_args()
try:
    lab_class = pkgutil.resolve_name(arguments.lab)
except (ImportError, AttributeError, ValueError) as error:
    parser.error(f"cannot load {arguments.lab}: {error}")
words = ["--pyargs", "pbsreset.testing.contract", *for_pytest]
sys.exit(pytest.main(words, [ContractPlugin(lab_class, arguments.long)]))
