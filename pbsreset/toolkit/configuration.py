"""A configuration's sections, and the differences between two configurations as text for people.

A section is named 'KIND', 'KIND NAME', 'file HOST NAME' or 'daemons HOST'. Baselines store these
names, so they may not change.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from pbsreset.plugin import Configuration

Differing = Callable[[str, Mapping[str, str], Mapping[str, str]], list[str]]
"""Given a section, and its wanted and present values, names the keys that differ."""

# The keys that hold a file's text, which is compared line by line.
_TEXTS = {"content", "script", "configuration"}
_MOST_LINES = 3
_LONGEST_VALUE = 70


def kind_of(section: str) -> str:
    return section.partition(" ")[0]


def name_of(section: str) -> str:
    return section.partition(" ")[2]


def of_kind(configuration: Configuration, *kinds: str) -> list[str]:
    """In the order of `kinds`, and within one kind in the configuration's order."""
    return [section for kind in kinds for section in configuration if kind_of(section) == kind]


def host_of(section: str) -> str | None:
    """None for what the server holds."""
    return section.split(" ")[1] if kind_of(section) in ("file", "daemons") else None


def hosts_of(configuration: Configuration) -> list[str]:
    return sorted(set(filter(None, map(host_of, configuration))))


def on_hosts(configuration: Configuration, hosts: list[str]) -> Configuration:
    """Without the sections of any other host."""
    return {name: one for name, one in configuration.items() if host_of(name) in (None, *hosts)}


def file_sections(records: Mapping[str, Configuration]) -> Configuration:
    """From each host's file records, by name."""
    return {f"file {host} {name}": one for host in records for name, one in records[host].items()}


def files_of(configuration: Configuration, host: str) -> Configuration:
    """One host's file records, by name."""
    prefix = f"file {host} "
    return {key[len(prefix) :]: one for key, one in configuration.items() if key.startswith(prefix)}


def stale_files(
    wanted: Configuration, present: Configuration, host: str
) -> dict[str, dict[str, str] | None]:
    """The wanted record of each of one host's files that differ. None for one to remove."""
    was, now = files_of(wanted, host), files_of(present, host)
    return {name: was.get(name) for name in was | now if was.get(name) != now.get(name)}


def differences(wanted: Configuration, present: Configuration, differing: Differing) -> list[str]:
    """One printable line for each."""
    return [_printable(line) for line in _differences(wanted, present, differing)]


def _differences(
    wanted: Configuration, present: Configuration, differing: Differing
) -> Iterator[str]:
    for section in wanted | present:
        was, now = wanted.get(section, {}), present.get(section, {})
        kind, title = kind_of(section), _title(section)
        if kind == "daemons":
            for daemon in differing(section, was, now):
                yield f"{daemon} on {host_of(section)}: {'started' if daemon in now else 'stopped'}"
        elif section not in wanted or section not in present:
            yield f"{title}: {'added' if section in present else 'removed'}"
        else:
            for key in differing(section, was, now):
                if key in _TEXTS:
                    part = "" if kind == "file" else f" {key}"
                    yield f"{title}{part}: {_changed_lines(was.get(key, ''), now.get(key, ''))}"
                else:
                    yield f"{title}: {key} is {_shown(now.get(key))}, was {_shown(was.get(key))}"


def _title(section: str) -> str:
    if kind_of(section) != "file":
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
