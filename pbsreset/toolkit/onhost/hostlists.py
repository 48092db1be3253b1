"""Lists of names with ranges in them, as in login,nid[00-02]."""

import re
from typing import Iterator, List, Tuple

# Several times as many as the largest clusters have.
_MOST_NAMES = 200_000
# The most that DNS allows.
_LONGEST_NAME = 255
_SPAN = re.compile(r"(\d{1,18})(?:-(\d{1,18}))?")
_RANGES = re.compile(r"\[[0-9]+(-[0-9]+)?(,[0-9]+(-[0-9]+)?)*\]")


def is_well_formed(hostlist: str) -> bool:
    """`expand` passes over a stray bracket, and over a range that runs backwards."""
    spans = re.findall(r"([0-9]{1,18})-([0-9]{1,18})(?=[0-9,-]*\])", hostlist)
    is_rising = all(int(first) <= int(last) for first, last in spans)
    return is_rising and not set("[]") & set(_RANGES.sub("", hostlist))


def check_size(hostlist: str) -> None:
    """Raise OSError if it stands for too many names or too long ones, without making them."""
    total = 0
    for entry in _entries(hostlist):
        count, length = 1, 0
        for text, spans in entry:
            count *= sum(max(0, int(last) - int(first) + 1) for first, last in spans) or 1
            length += len(text) + max((max(map(len, span)) for span in spans), default=0)
            if total + count > _MOST_NAMES:
                raise OSError(f"{hostlist[:80]} names more than {_MOST_NAMES:,} nodes")
            if length > _LONGEST_NAME:
                raise OSError(f"{hostlist[:80]} has a name of over {_LONGEST_NAME} characters")
        total += count


def expand(hostlist: str) -> List[str]:
    """In the order given: a[1-2],b stands for a1, a2 and b."""
    check_size(hostlist)
    names: List[str] = []
    for entry in _entries(hostlist):
        made = [""]
        for text, spans in entry:
            numbers = [
                str(number).zfill(len(first))
                for first, last in spans
                for number in range(int(first), int(last) + 1)
            ]
            made = [head + text + number for head in made for number in numbers or [""]]
        names += made
    return names


def _entries(hostlist: str) -> Iterator[List[Tuple[str, List[Tuple[str, str]]]]]:
    """The parts of each entry: a text, and the first and last number of each range after it."""
    for entry in re.findall(r"(?:[^,\[\s]|\[[^\[\]]*\])+", hostlist):
        yield [
            (text, [(first, last or first) for first, last in _SPAN.findall(spans)])
            for text, spans in re.findall(r"([^\[]*)(?:\[([^\]]*)\])?", entry)
        ]
