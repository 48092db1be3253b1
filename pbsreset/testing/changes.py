"""The differences between two configurations, as data that can be applied to a third."""

from __future__ import annotations

from typing import Optional

from pbsreset.plugin.model import Configuration

Changes = dict[str, Optional[dict[str, Optional[str]]]]
"""The new values in each section. None stands for a section or key that has gone."""


def between(old: Configuration, new: Configuration) -> Changes:
    changes: Changes = dict.fromkeys(old.keys() - new.keys())
    for section, values in new.items():
        if values != (earlier := old.get(section)):
            earlier = earlier or {}
            keys = {**earlier, **values}
            changes[section] = {
                key: values.get(key) for key in keys if values.get(key) != earlier.get(key)
            }
    return changes


def applied(configuration: Configuration, changes: Changes) -> Configuration:
    result = dict(configuration)
    for section, values in changes.items():
        if values is None:
            result.pop(section, None)
        else:
            merged = {**result.get(section, {}), **values}
            result[section] = {key: value for key, value in merged.items() if value is not None}
    return result


def is_a_mix(found: Configuration, one: Configuration, other: Configuration) -> bool:
    """Whether each part of `found`, present or absent, is as in `one` or as in `other`."""
    from_one, from_other = between(one, found), between(other, found)
    for section in from_one.keys() & from_other.keys():
        first, second = from_one[section], from_other[section]
        if not first or not second or first.keys() & second.keys():
            return False
    return True
