"""Runs an inner pytest suite, and reads its summary."""

import re


def write(suite, source):
    source = re.sub(r"(?m)^ {8}", "", source)
    suite.makepyfile(test_it=f"import pytest\nfrom pbs_helpers import *\n{source}")


def run(suite, source, *arguments):
    write(suite, source)
    return suite.runpytest_subprocess("--strict-markers", *arguments, timeout=200)


def leaks(result, lab):
    found = re.findall(r"(?m)^test_it.py::(\S+) left:\n((?:  (?!and ).*\n)+)", result.stdout.str())
    return {name: own for name, text in found if (own := lab.own(text.splitlines()))}
