"""Finds the word that was probably meant."""

from collections.abc import Iterable


def hint(word: str, known: Iterable[str]) -> str:
    """The end of a message: "; did you mean X?", or nothing if no known word is close."""
    from difflib import get_close_matches  # Imported late: only a mistake needs it.

    spelled = {one.lower(): one for one in known}
    # A cutoff of 0.7 lets two letters of six be swapped, and keeps out unrelated words.
    close = get_close_matches(word.lower()[:100], spelled, n=1, cutoff=0.7)
    return f"; did you mean {spelled[close[0]]}?" if close else ""
