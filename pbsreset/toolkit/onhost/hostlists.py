"""Lists of names with ranges in them, as in login,nid[00-02]."""

import re
from typing import List

# Several times as many as the largest clusters have.
_MOST_NAMES = 200_000
_RANGES = re.compile(r"\[[0-9]+(-[0-9]+)?(,[0-9]+(-[0-9]+)?)*\]")


def is_well_formed(hostlist: str) -> bool:
    """`expand` passes over a stray bracket, and over a range that runs backwards."""
    spans = re.findall(r"([0-9]{1,18})-([0-9]{1,18})(?=[0-9,-]*\])", hostlist)
    is_rising = all(int(first) <= int(last) for first, last in spans)
    return is_rising and not set("[]") & set(_RANGES.sub("", hostlist))


def expand(hostlist: str) -> List[str]:
    """In the order given: a[1-2],b stands for a1, a2 and b."""
    names: List[str] = []
    for entry in re.findall(r"(?:[^,\[\s]|\[[^\]]*\])+", hostlist):
        made = [""]
        for text, spans in re.findall(r"([^\[]*)(?:\[([^\]]*)\])?", entry):
            numbers: List[str] = []
            for first, last in re.findall(r"(\d{1,18})(?:-(\d{1,18}))?", spans):
                span = range(int(first), int(last or first) + 1)
                if len(names) + len(made) * (len(numbers) + len(span)) > _MOST_NAMES:
                    raise OSError(f"{hostlist[:80]} names more than {_MOST_NAMES:,} nodes")
                numbers += [str(number).zfill(len(first)) for number in span]
            made = [head + text + number for head in made for number in numbers or [""]]
        names += made
    return names
