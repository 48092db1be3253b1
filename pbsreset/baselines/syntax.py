"""The text of a baseline file, to sections and back. docs/baseline-files.md describes it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from pbsreset.spelling import hint

FORMAT = "1"
WHOLE, KEEP, REMOVE, ADD = "|", "@", "-", "+"
"""The markers of a text's lines: the first for a whole text, the others for edits."""

_ABSENT, _UNSET = "absent", "unset"
_QUOTED = r'"(?:[^"\\]|\\.)*"'
_COMMENT = r"(?:\s*[#;].*)?"
_HEADING = re.compile(rf'\[\s*({_QUOTED}|[^"\s].*?)\]{_COMMENT}')
_ASSIGNMENT = re.compile(rf'({_QUOTED}|[^\s="]+)\s*=(.*)')
_UNSETTING = re.compile(rf'{_UNSET}\s+({_QUOTED}|[^\s="#;]+){_COMMENT}', re.IGNORECASE)
_QUOTED_VALUE = re.compile(rf"({_QUOTED}|'[^']*'){_COMMENT}")
_PLAIN_KEY = re.compile(r"\w[\w./:-]*", re.ASCII)
_CURLY_QUOTES = "\u2018\u2019\u201c\u201d\u201e"
# Control characters, and spaces other than the plain one and the tab, as pasted from a web page.
_INVISIBLE = re.compile(r"[^\S \t]|[\0-\x08\x0e-\x1f\u200b\ufeff]")
# The only surrogates that stand for a byte, in a file or value that is not UTF-8, are DC80 to DCFF.
_UNSTORABLE = re.compile("[\ud800-\udc7f\udd00-\udfff]")


class BadLine(Exception):
    def __init__(self, line: int, why: str) -> None:
        super().__init__(f"line {line}: {why}")
        self.why = why


class TextLine(NamedTuple):
    marker: str
    text: str
    """With its line ending, if it has one."""
    line: int = 0


class Entry(NamedTuple):
    value: str | list[TextLine] | None
    """A plain value, the lines of a text, or None for `unset`."""
    line: int = 0


@dataclass
class Section:
    name: str
    """Empty for the lines before the first heading."""
    entries: dict[str, Entry] = field(default_factory=dict)
    absent: bool = False
    line: int = 1


def render(sections: list[Section]) -> str:
    return "".join(f"{line}\n" for section in sections for line in _rendered(section))


def _rendered(section: Section) -> Iterator[str]:
    if section.name:
        is_plain = _is_plain(section.name) and section.name.split() == section.name.split(" ")
        yield f"\n[{section.name if is_plain else _quoted(section.name)}]"
    if section.absent:
        yield _ABSENT
    for name, (value, _) in section.entries.items():
        key = name if _PLAIN_KEY.fullmatch(name) else _quoted(name)
        if value is None:
            yield f"{_UNSET} {key}"
        elif isinstance(value, str):
            yield f"{key} = {value if _is_plain(value) else _quoted(value)}"
        else:
            yield f"{key} ="
            yield from (f"    {marker}{_rendered_line(text)}" for marker, text, _ in value)


def _rendered_line(text: str) -> str:
    """Quote a line that an editor might change, such as one that ends in a space."""
    if text == text.rstrip() + "\n" and text[:-1].replace("\t", "").isprintable():
        return f" {text}".rstrip()
    return _quoted(text)


def _is_plain(value: str) -> bool:
    is_special = re.search(rf"""^["'{_CURLY_QUOTES}]|^$|^\s|\s$|#|(^|[\s\]]);""", value)
    return value.isprintable() and not is_special


def _quoted(text: str) -> str:
    escaped = json.dumps(text, ensure_ascii=False)
    return "".join(one if one.isprintable() else json.dumps(one)[1:-1] for one in escaped)


def parse(content: bytes) -> list[Section]:
    """The first section is the nameless one. Raises BadLine.

    No message quotes a whole line, which may have strayed from a secret text.
    """
    encoding = json.detect_encoding(content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        number = len(re.findall(rb"\r\n|\r|\n", content[: error.start])) + 1
        raise BadLine(number, "this is not UTF-8; save the file as UTF-8") from None
    sections = [Section("")]
    for number, raw in enumerate(re.split("\r\n|\r|\n", text), 1):
        line = raw.lstrip("\ufeff").strip()
        try:
            if line.startswith("["):
                _check_format(sections[0])
                sections.append(Section(_heading(line), line=number))
            elif line and line[0] not in "#;":
                _add(sections[-1], line, number)
        except ValueError as error:
            _check_format(sections[0], may_follow=True)
            raise BadLine(number, str(error)) from None
    _check_format(sections[0])
    return sections


def _check_format(head: Section, may_follow: bool = False) -> None:
    """Check the version before any other error is reported: a newer format may allow that line."""
    found = next((one for key, one in head.entries.items() if key.lower() == "format"), None)
    if found is None and not may_follow:
        raise BadLine(1, f"a baseline file starts with `format = {FORMAT}`")
    if found is not None and found.value != FORMAT:
        raise BadLine(found.line, f"this pbsreset reads format {FORMAT}, not {found.value!r:.40}")


def _heading(line: str) -> str:
    if not (found := _HEADING.fullmatch(line)):
        raise ValueError("this is no heading; write [KIND NAME] on a line of its own")
    return _unquoted(found[1]) if found[1][0] == '"' else " ".join(found[1].split())


def _add(section: Section, line: str, number: int) -> None:
    if line[0] in (WHOLE, KEEP, REMOVE, ADD):
        _add_text_line(section, line, number)
        return
    if found := re.match(r"[\w.]+\s*([+-]=)", line):
        raise ValueError(f"{found[1]} has no meaning here; give the whole value with =")
    entry: Entry | None = None
    if found := _ASSIGNMENT.fullmatch(line):
        entry = Entry(_value(found[2].strip()), number)
    elif found := _UNSETTING.fullmatch(line):
        entry = Entry(None, number)
    elif re.fullmatch(_ABSENT + _COMMENT, line, re.IGNORECASE) and section.name:
        section.absent = True
    else:
        meant = hint(line.split()[0], [_ABSENT, _UNSET])
        raise ValueError(f"this is not KEY = VALUE, nor a text's line after `| `{meant}")
    if found and entry:
        key = _unquoted(found[1]) if found[1][0] == '"' else found[1]
        if key in section.entries:
            raise ValueError(f"{key} is already on line {section.entries[key].line}; keep one")
        section.entries[key] = entry
    if section.absent and section.entries:
        raise ValueError(f"a section that is {_ABSENT} can have no other line")


def _value(raw: str) -> str | list[TextLine]:
    """Nothing after the equals sign begins a text, which may stay empty."""
    if raw.startswith(('"', "'")):
        if not (found := _QUOTED_VALUE.fullmatch(raw)):
            raise ValueError("a value that starts with a quote must end with it; quote all of it")
        return _unquoted(found[1]) if raw[0] == '"' else found[1][1:-1]
    if raw.startswith(tuple(_CURLY_QUOTES)):
        raise ValueError(f'{raw[0]} is a curly quote; use "')
    if found := re.search(r"(?:^|\s)([#;])(\S?)", raw):
        if found[2]:
            raise ValueError(
                f"{found[1]} may begin a comment or belong to the value; "
                "put a space after it, or quote the value"
            )
        raw = raw[: found.start()].strip()
    if invisible := _INVISIBLE.search(raw):
        raise ValueError(f"the value has an invisible {invisible[0]!a}; remove it, or use quotes")
    return raw or []


def _add_text_line(section: Section, line: str, number: int) -> None:
    marker, rest = line[0], line[1:]
    lines = next(reversed(section.entries.values()), Entry(None)).value
    if not isinstance(lines, list):
        raise ValueError(f"a line that starts with {marker} must follow `KEY =` with no value")
    if lines and (lines[0].marker == WHOLE) != (marker == WHOLE):
        raise ValueError(f"give either the whole text with {WHOLE}, or edits, but not both")
    if re.fullmatch(_QUOTED, rest):
        text = _unquoted(rest)
    elif rest[:1].strip():
        raise ValueError(f"put a space after {marker}")
    else:
        text = rest[1:] + "\n"
    lines.append(TextLine(marker, text, number))


def _unquoted(quoted: str) -> str:
    try:
        text: str = json.loads(quoted, strict=False)
    except ValueError:
        raise ValueError("between double quotes, a backslash is written \\\\") from None
    if found := _UNSTORABLE.search(text):
        raise ValueError(f"{found[0]!r} is no character")
    return text
