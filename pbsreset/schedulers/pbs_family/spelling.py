"""The kinds of value that OpenPBS and Torque share, and how their servers print them."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from pbsreset.plugin import hint

Speller = Callable[[str], str]
"""Gives a value as the server will print it, or raises ValueError."""


def boolean(value: str) -> str:
    if value.lower() not in ("true", "t", "y", "1", "false", "f", "n", "0"):
        raise ValueError("write True or False")
    return str(value.lower() in ("true", "t", "y", "1"))


def number(value: str) -> str:
    if not re.fullmatch(r"[+-]?[0-9]{1,19}", value):
        raise ValueError("write a whole number")
    return str(int(value))


def duration_like(pattern: str) -> Speller:
    """`pattern` is what the server accepts: up to days, hours, minutes and seconds, with colons."""

    def spelled(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError("write seconds, or HH:MM:SS")
        parts = zip(reversed(value.split(":")), (1, 60, 3600, 86400))
        seconds = sum(int(part) * unit for part, unit in parts)
        return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"

    return spelled


def size(value: str) -> str:
    if not (found := re.fullmatch(r"([0-9]{1,19})\s*([kmgtp]?)([bw]?)", value.lower())):
        raise ValueError("write a whole size, such as 4gb")
    return f"{int(found[1])}{found[2]}{found[3] or 'b'}"


def list_of(member: Speller = str) -> Speller:
    return lambda value: ",".join(member(one.strip()) for one in value.split(",") if one.strip())


def user_on_host(value: str) -> str:
    if "@" not in value:
        raise ValueError("write USER@HOST, or USER@*")
    return value


def one_of(choices: Sequence[str]) -> Speller:
    def spelled(value: str) -> str:
        found = [choice for choice in choices if choice.lower() == value.lower()]
        if not found:
            raise ValueError(hint(value, choices)[2:] or f"write one of {', '.join(choices)}")
        return found[0]

    return spelled


def queue_type(value: str) -> str:
    """As in qmgr, the first letters are enough."""
    choices = ["Execution", "Route"]
    begun = [choice for choice in choices if value and choice.lower().startswith(value.lower())]
    return one_of(choices)(begun[0] if begun else value)


def each(speller: Speller, names: str) -> dict[str, Speller]:
    return dict.fromkeys(names.split(), speller)
