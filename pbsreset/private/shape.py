"""The options that say what a private scheduler looks like.

Each is a flag of `pbsreset private`, the pytest setting `pbsreset_private_NAME`, an argument of
PrivateScheduler, and, except `ssh`, a field of PrivatePlace. Every pytest run loads this, so it
stays light.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from pbsreset.errors import Message, Option, UsageError

MOST_CPUS, MOST_NODES, MOST_GPUS, MOST_PARTITIONS = 1024, 256, 64, 256
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")


class ShapeOption(NamedTuple):
    kind: type
    """What its text is read as: int, str or bool."""
    metavar: str
    meaning: str
    checked: Callable[[Any], Any]
    """Gives the value for PrivatePlace. Its ValueError's text follows the option's name."""
    default: object = None


def _count(least: int, most: int, value: object) -> int:
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"must be from {least} to {most}")
    return value


def _names(most: int, reserved: tuple[str, ...], value: object) -> list[str]:
    """From a list of names, or from text such as `login,nid[00-02]`."""
    from pbsreset.toolkit.onhost import hostlists

    items = value if isinstance(value, (list, tuple)) else [value]
    names = []
    for item in items:
        if not isinstance(item, str) or not hostlists.is_well_formed(item):
            raise ValueError(f"takes names such as a,b or n[1-3], not {str(item)[:80]!r}")
        try:
            names += hostlists.expand(item)
        except OSError:
            raise ValueError(f"takes from 1 to {most} names") from None
    if not 1 <= len(names) <= most:
        raise ValueError(f"takes from 1 to {most} names")
    for name, times in Counter(names).items():
        if not _NAME.fullmatch(name):
            raise ValueError(f"takes names of up to 63 letters, digits and -_. not {name[:80]!r}")
        if name.lower() in reserved:
            raise ValueError(f"cannot take the name {name}, which has a meaning of its own")
        if times > 1:
            raise ValueError(f"names {name} twice")
    return names


def _nodes(value: object) -> list[str]:
    if isinstance(value, str) and re.fullmatch(r"\s*[+-]?[0-9]{1,18}\s*", value):
        value = int(value)
    if isinstance(value, int):
        return [f"node{number + 1}" for number in range(_count(1, MOST_NODES, value))]
    names = _names(MOST_NODES, ("default", "all", "localhost"), value)
    # A mistyped number must not become a name, which a resolver would take for an address.
    if not all(name[0].isalpha() for name in names):
        raise ValueError("takes a whole number, or names that begin with a letter")
    return names


def _switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"takes True or False, not {value!r}")
    return value


OPTIONS = {
    "cpus": ShapeOption(
        int, "N", "how many CPUs each node claims to have", partial(_count, 1, MOST_CPUS)
    ),
    "nodes": ShapeOption(str, "N|NAMES", "how many nodes, or their names, as in n[1-3]", _nodes),
    "gpus": ShapeOption(
        int, "N", "how many fake GPUs each node has", partial(_count, 0, MOST_GPUS), 0
    ),
    "partitions": ShapeOption(
        str,
        "NAMES",
        "as in short,long; the first is the default",
        partial(_names, MOST_PARTITIONS, ("default",)),
    ),
    "accounting": ShapeOption(bool, "", "Slurm's accounting database", _switch, True),
    "ssh": ShapeOption(bool, "", "also start an sshd whose logins reach it", _switch, False),
}


def checked(given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that differ from their defaults, with their values for PrivatePlace."""
    shape = {}
    for name, value in given.items():
        if name not in OPTIONS:
            raise TypeError(f"a private scheduler takes no argument {name!r}")
        try:
            if (
                value is not None
                and (good := OPTIONS[name].checked(value)) != OPTIONS[name].default
            ):
                shape[name] = good
        except ValueError as error:
            raise UsageError(Message(Option(name), f" {error}")) from None
    return shape
