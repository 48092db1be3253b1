"""Puts back the names that nose and PTL's tests use, and that later Pythons have removed."""

import collections
import collections.abc
import inspect
import unittest

_ASSERTIONS = {
    "assertEquals": "assertEqual",
    "assertNotEquals": "assertNotEqual",
    "assertRegexpMatches": "assertRegex",
    "assertRaisesRegexp": "assertRaisesRegex",
}


def restore_removed_names() -> None:
    for owner, name, value in (
        (collections, "Callable", collections.abc.Callable),
        # nose reads only the first field, which is the same in both.
        (inspect, "getargspec", lambda function: inspect.getfullargspec(function)[:4]),
        *((unittest.TestCase, a, getattr(unittest.TestCase, b)) for a, b in _ASSERTIONS.items()),
    ):
        if not hasattr(owner, name):
            setattr(owner, name, value)
