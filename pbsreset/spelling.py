"""Finds the word that was probably meant."""

from __future__ import annotations

from collections.abc import Iterable, Mapping


def hint(word: str, known: Iterable[str], shown: Mapping[str, str] | None = None) -> str:
    """The end of a message: "; did you mean X?", or nothing if no known word is close.

    `shown` gives the form in which to suggest each known word.
    """
    from difflib import get_close_matches  # Imported late: only a mistake needs it.

    spelled, typed = {one.lower(): one for one in known}, word.lower()[:100]
    # A cutoff of 0.7 lets two letters of four be swapped, and keeps out unrelated words.
    close = get_close_matches(typed, spelled, n=1, cutoff=0.7)
    close = close or [one for one in spelled if len(typed) > 2 and one.startswith(typed)]
    if len(close) != 1:
        return ""
    meant = spelled[close[0]]
    return f"; did you mean {shown[meant] if shown else meant}?"
