"""A configuration's sections.

A section is named 'KIND', 'KIND NAME', 'file HOST NAME' or 'daemons HOST'. Baselines store these
names, so they may not change.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from itertools import dropwhile

from pbsreset.plugin import Configuration

TEXT_KEYS = frozenset({"content", "script", "configuration"})
"""The keys that hold a file's text, which is compared line by line."""


def kind_of(section: str) -> str:
    return section.partition(" ")[0]


def name_of(section: str) -> str:
    return section.partition(" ")[2]


def of_kind(configuration: Configuration, *kinds: str) -> list[str]:
    """In the order of `kinds`, and within one kind in the configuration's order."""
    return [section for kind in kinds for section in configuration if kind_of(section) == kind]


def out_of_order(wanted: Configuration, present: Configuration, kind: str) -> list[str]:
    """The present sections that must be created again to get the wanted order, in that order.

    A new object is listed last, so these are all from the first that is missing or misplaced.
    """
    # Each `in` consumes the iterator up to its match.
    listed = iter(of_kind(present, kind))
    rest = dropwhile(lambda section: section in listed, of_kind(wanted, kind))
    return [section for section in rest if section in present]


def in_order_of(wanted: Configuration, model: Collection[str], *kinds: str) -> Configuration:
    """Sort each kind's sections as `model` lists them, unless it lacks one of them."""
    for kind in kinds:
        if all(section in model for section in of_kind(wanted, kind)):
            places = {section: place for place, section in enumerate(model)}
            ordered = iter(sorted(of_kind(wanted, kind), key=places.__getitem__))
            names = [next(ordered) if kind_of(name) == kind else name for name in wanted]
            wanted = {name: wanted[name] for name in names}
    return wanted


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


def title_of(section: str) -> str:
    """The section's name for people."""
    if kind_of(section) != "file":
        return section
    _, host, name = section.split(" ", 2)
    return f"{name} on {host}"


def dump(configuration: Configuration) -> str:
    lines = []
    for section, values in configuration.items():
        lines.append(f"[{title_of(section)}]")
        lines += [f"{key} = {value}" for key, value in values.items() if key not in TEXT_KEYS]
        for key in sorted(TEXT_KEYS & values.keys()):
            lines += [f"--- {key}", values[key].removesuffix("\n"), f"--- end of {key}"]
        lines.append("")
    return "\n".join(lines)
