"""Gives a value that came out of JSON the type that an annotation names."""

from collections.abc import Mapping, Sequence
from typing import Any, Union, get_args, get_origin, get_type_hints


def conform(value: Any, hint: Any) -> Any:
    """Lists become tuples and named tuples where the hint says so. TypeError if it does not fit."""
    kind, parts = get_origin(hint) or hint, get_args(hint)
    if hint is Any:
        return value
    if kind is Union:
        return None if value is None and type(None) in parts else conform(value, parts[0])
    if isinstance(value, list) and hasattr(kind, "_fields"):
        hints = list(get_type_hints(kind).values())
        # Fields at the end may be missing, if they have defaults.
        return kind(*map(conform, value, hints), *value[len(hints) :])
    if isinstance(value, list) and kind is tuple and len(value) == len(parts):
        return tuple(map(conform, value, parts))
    if isinstance(value, list) and kind in (list, Sequence) and parts:
        return [conform(item, parts[0]) for item in value]
    if isinstance(value, dict) and kind in (dict, Mapping) and parts:
        return {key: conform(item, parts[1]) for key, item in value.items()}
    if not isinstance(value, (int, float) if kind is float else kind):
        raise TypeError(f"{value!r:.40} is no {getattr(kind, '__name__', kind)}")
    return value
