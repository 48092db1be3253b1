"""Writes a long text as a few edits to the text of a new installation, and applies such edits."""

from __future__ import annotations

import re
from difflib import SequenceMatcher

from pbsreset.baselines.syntax import ADD, KEEP, REMOVE, WHOLE, BadLine, TextLine

# A text of up to this many lines is written whole, so it does not depend on the installed one.
_SHORT = 10


def lines_of(text: str) -> list[str]:
    """Split at line feeds only, and keep them."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def written(text: str, installed: str) -> list[TextLine]:
    """The lines for a baseline file: the whole text, or edits to `installed` if that is shorter."""
    new, old = lines_of(text), lines_of(installed)
    whole = [TextLine(WHOLE, line) for line in new]
    if len(new) <= _SHORT or not old:
        return whole
    edits = _edits(old, new)
    return edits if len(edits) < len(whole) and applied(edits, installed) == text else whole


def _edits(old: list[str], new: list[str]) -> list[TextLine]:
    edits: list[TextLine] = []
    words, cursor = [line.split() for line in old], 0
    for action, start, end, new_start, new_end in SequenceMatcher(None, old, new).get_opcodes():
        if action == "equal":
            continue
        if end == 0:
            # Replace the first line, since there is none before it to add after.
            end, new_end = 1, new_end + 1
        # `applied` finds a line by searching on from the cursor. If this one also occurs earlier,
        # lead up to it with the lines before it, from one that is not ambiguous.
        first = min(start, end - 1)
        while first > cursor and (not words[first] or words.index(words[first], cursor) != first):
            first -= 1
        if edits or start < len(old):
            edits += [TextLine(KEEP, line) for line in old[max(first, cursor) : start]]
        edits += [TextLine(REMOVE, line) for line in old[start:end]]
        edits += [TextLine(ADD, line) for line in new[new_start:new_end]]
        cursor = end
    return edits


def applied(lines: list[TextLine], installed: str) -> str:
    """The text that a baseline file's lines stand for.

    An edit's line is matched whatever its spacing: after the previous edit, or else from the top.
    """
    if not lines or lines[0].marker == WHOLE:
        return "".join(line.text for line in lines)
    result = lines_of(installed)
    words, cursor = [line.split() for line in result], len(result)
    for marker, text, number in lines:
        if marker == ADD:
            result.insert(cursor, text)
            words.insert(cursor, text.split())
            cursor += 1
            continue
        try:
            cursor = _find(words, text.split(), cursor)
        except ValueError:
            why = f"the text as installed here has no line {text.strip()!r:.80}"
            raise BadLine(number, why) from None
        if marker == REMOVE:
            del result[cursor], words[cursor]
        else:
            cursor += 1
    return "".join(result)


def _find(lines: list[list[str]], wanted: list[str], start: int) -> int:
    try:
        return lines.index(wanted, start)
    except ValueError:
        return lines.index(wanted)
