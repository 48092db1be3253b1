"""A configuration, and the differences between two, as text for people."""

from collections import Counter
from collections.abc import Iterator

from pbsreset.plugin import Configuration
from pbsreset.schedulers.openpbs.configuration import sections

_TEXTS = {"content", *sections.HOOK_TEXTS}
_MOST_LINES = 3
_LONGEST_VALUE = 70


def differences(wanted: Configuration, present: Configuration) -> list[str]:
    """One printable line for each."""
    return [_printable(line) for line in _differences(wanted, present)]


def _differences(wanted: Configuration, present: Configuration) -> Iterator[str]:
    for section in wanted | present:
        was, now = wanted.get(section, {}), present.get(section, {})
        kind, title = sections.kind_of(section), _title(section)
        if kind == "daemons":
            for daemon in sections.differing(section, was, now):
                change = "started" if daemon in now else "stopped"
                yield f"{daemon} on {sections.host_of(section)}: {change}"
        elif section not in wanted or section not in present:
            yield f"{title}: {'added' if section in present else 'removed'}"
        else:
            for key in sections.differing(section, was, now):
                if key in _TEXTS:
                    part = "" if kind == "file" else f" {key}"
                    yield f"{title}{part}: {_changed_lines(was.get(key, ''), now.get(key, ''))}"
                else:
                    yield f"{title}: {key} is {_shown(now.get(key))}, was {_shown(was.get(key))}"


def _title(section: str) -> str:
    if sections.kind_of(section) != "file":
        return section
    _, host, name = section.split(" ", 2)
    return f"{name} on {host}"


def _changed_lines(was: str, now: str) -> str:
    old, new = Counter(was.split("\n")), Counter(now.split("\n"))
    parts = []
    for verb, lines in (("added", new - old), ("removed", old - new)):
        if shown := [_shown(line) for line in lines if line]:
            more = f" and {len(shown) - _MOST_LINES} more" if len(shown) > _MOST_LINES else ""
            parts.append(f"{verb} {', '.join(shown[:_MOST_LINES])}{more}")
    return "; ".join(parts) or "the order of lines or the blank lines changed"


def _shown(value: str | None) -> str:
    if value is None:
        return "unset"
    return repr(value[:_LONGEST_VALUE]) + ("..." if len(value) > _LONGEST_VALUE else "")


def _printable(line: str) -> str:
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in line)


def dump(configuration: Configuration) -> str:
    lines = []
    for section, values in configuration.items():
        lines.append(f"[{_title(section)}]")
        lines += [f"{key} = {value}" for key, value in values.items() if key not in _TEXTS]
        for key in sorted(_TEXTS & values.keys()):
            lines += [f"--- {key}", values[key].removesuffix("\n"), f"--- end of {key}"]
        lines.append("")
    return "\n".join(lines)
