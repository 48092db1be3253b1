"""From a configuration to the sections of a baseline file, and back, for any scheduler."""

from __future__ import annotations

import grp
import os
import pwd
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from difflib import SequenceMatcher

from pbsreset.baselines import secrecy, text_edits
from pbsreset.baselines.placeholders import Placeholders
from pbsreset.baselines.syntax import BadLine, Entry, Section, TextLine
from pbsreset.plugin.model import Configuration
from pbsreset.plugin.portability import Mistake, Portability
from pbsreset.spelling import hint
from pbsreset.toolkit.configuration import (
    TEXT_KEYS,
    host_of,
    hosts_of,
    in_order_of,
    kind_of,
    of_kind,
    on_hosts,
    title_of,
)

_FILE_KEYS = ("content", "mode", "owner", "link")
_PATH = re.compile(r"[\w.~ -]*[/\\][\w./\\ -]*|[\w. -]+\.(py|json|cf|ini|ya?ml|txt)", re.IGNORECASE)
_LONGEST_PATH = 4096


class Translation:
    def __init__(
        self,
        portability: Portability,
        placeholders: Placeholders,
        present: Configuration,
        is_confined: bool = False,
        text_at: Callable[[str], str | None] = lambda path: None,
    ) -> None:
        """`is_confined` is for a private scheduler, which must not write the machine's files.

        `text_at` reads a file that the baseline file names. It gives None if there is none.
        """
        self._text_at, self._given_anyway = text_at, portability.installed
        self._is_confined = is_confined
        self._portability, self._placeholders, self._present = portability, placeholders, present
        self._local = _LocalLines(portability, present)

    def _installed(self, section: str) -> dict[str, str]:
        """The values that a section has unless the baseline file gives others."""
        if section in self._given_anyway:
            return self._local.without(section, self._given_anyway[section])
        blank = {}
        if kind_of(section) == "file":
            blank["mode"] = "0755" if section.endswith("/") else "0644"
            blank["owner"] = f"{os.geteuid()}:{os.getegid()}"
        return blank | dict(self._portability.new_section(section))

    def to_sections(self, configuration: Configuration) -> list[Section]:
        installed = self._portability.installed | self._portability.implied(configuration)
        sections, self._given_anyway = [], installed
        ordered = [k for k in self._portability.ordered_kinds if len(of_kind(configuration, k)) > 1]
        for name, values in configuration.items():
            entries = dict(self._entries(name, self._local.without(name, values)))
            if entries or name not in installed or kind_of(name) in ordered:
                sections.append(Section(self._placeholders.hide_in_name(name), entries))
        # Mark no file as absent on a host that was not inspected when the baseline was saved.
        recorded = on_hosts(installed, hosts_of(configuration))
        gone = [name for name in recorded if name not in configuration]
        return sections + [Section(self._placeholders.hide_in_name(n), absent=True) for n in gone]

    def secrets_in(self, configuration: Configuration) -> list[str]:
        """The names of the sections for which `to_sections` gives a secret text."""
        closed = self._portability.in_closed_folders(of_kind(configuration, "file"))
        closed |= secrecy.closed_files(configuration)
        return [
            name
            for name, values in configuration.items()
            if any(
                secrecy.is_secret(name, key, closed) and value != self._installed(name).get(key, "")
                for key, value in self._local.without(name, values).items()
            )
        ]

    def _entries(self, section: str, values: dict[str, str]) -> Iterator[tuple[str, Entry]]:
        hide, installed = self._placeholders.hide, self._installed(section)
        # Put texts last, so that a section's short lines stay together.
        for key in sorted(values | installed, key=lambda key: "\n" in values.get(key, "")):
            value = values.get(key)
            if value == installed.get(key):
                continue
            if value is None:
                yield key, Entry(None)
            elif "\n" in value or _may_be_a_path(key, value):
                # In a script, a word that equals the host's name is more likely a command.
                is_settings = key == "content" and not value.startswith("#!")
                lines = [
                    line._replace(text=hide(line.text, "" if is_settings else None))
                    for line in text_edits.written(value, installed.get(key, ""))
                ]
                yield key, Entry(lines)
            elif (kind_of(section), key) == ("file", "owner"):
                yield key, Entry(_owner_by_name(value))
            else:
                yield key, Entry(hide(value, key))

    def to_configuration(
        self,
        sections: list[Section],
        hosts: list[str],
        unseen: Collection[str] = (),
        is_public: bool = True,
    ) -> Configuration:
        """Raises BadLine, which quotes a text's line only from a file that `is_public`.

        The files of `unseen` hosts are left out, as in a baseline saved with --server-only.
        """
        wanted = {name: self._installed(name) for name in self._portability.installed}
        given: dict[str, Section] = {}
        for section in sections:
            with _blaming(section.line):
                name = self._placeholders.fill_name(section.name)
                if name in given:
                    raise ValueError(f"[{name}] is already on line {given[name].line}; keep one")
                self._check_name(name, hosts, section.absent)
            given[name] = section
        # Take the files first, since other sections may follow from them.
        files = {name: one for name, one in given.items() if kind_of(name) == "file"}
        self._take(files, wanted, unseen)
        implied = self._portability.implied(wanted)
        self._given_anyway, wanted = self._portability.installed | implied, implied | wanted
        self._take({name: one for name, one in given.items() if name not in files}, wanted, unseen)
        try:
            wanted = on_hosts(wanted, self._hosts_described(wanted, given, hosts))
            wanted = self._portability.check(self._local.added_to(wanted))
        except Mistake as mistake:
            may_quote = is_public and mistake.section not in secrecy.closed_files(wanted)
            raise _bad_line(mistake, given.get(mistake.section, Section("")), may_quote) from None
        return in_order_of(wanted, given, *self._portability.ordered_kinds)

    def as_typed(self, sections: list[Section]) -> dict[str, dict[str, str] | None]:
        """Only what the sections say, for whichever site they describe. Raises BadLine."""
        found: dict[str, dict[str, str] | None] = {}
        for section in sections:
            with _blaming(section.line):
                if (name := self._placeholders.fill_name(section.name)) in found:
                    raise ValueError(f"[{name}] is there twice; keep one")
            values = {}
            for key, (value, line) in section.entries.items():
                with _blaming(line):
                    values[key] = "" if value is None else self._filled(key, value, "")
            found[name] = None if section.absent else values
        return found

    def _take(
        self, given: dict[str, Section], wanted: Configuration, unseen: Collection[str]
    ) -> None:
        for name, section in given.items():
            if section.absent:
                wanted.pop(name, None)
            elif host_of(name) not in unseen:
                wanted[name] = self._values(name, section)

    def _hosts_described(
        self, wanted: Configuration, given: dict[str, Section], hosts: list[str]
    ) -> list[str]:
        """The hosts whose files the import replaces. Each needs the scheduler's main file."""
        main = self._portability.main_file
        if main is None:
            return hosts_of(wanted)
        described = [host for host in hosts if f"file {host} {main}" in wanted]
        for host in (hosts[0], *filter(None, map(host_of, wanted.keys() & given.keys()))):
            if host not in described:
                section = f"file {host} {main}"
                why = f"there is no [{self._placeholders.hide_in_name(section)}]"
                raise Mistake(f"{why}, which the daemons need; start from an export", section)
        return described

    def _check_name(self, section: str, hosts: list[str], absent: bool) -> None:
        kind, all_kinds = kind_of(section), self._portability.kinds
        known = {"file", *(all_kinds or map(kind_of, self._present))}
        if kind not in known and (all_kinds or hint(kind, known)):
            listed = f"; there are {', '.join(sorted(known))}"
            raise ValueError(f"{kind!r:.60} is no kind of section{hint(kind, known) or listed}")
        if kind in ("file", "daemons"):
            words = section.split(" ", 2)
            if len(words) != (3 if kind == "file" else 2):
                raise ValueError(f"write [{kind} {{{{host}}}}{' PATH' if kind == 'file' else ''}]")
            if host_of(section) not in hosts:
                raise ValueError(f"{words[1]} is no host of this installation; write {{{{host}}}}")
            if ".." in words[-1].split("/") or "\0" in section:
                raise ValueError(f"{words[-1]!r:.80} is no plain path")
            if self._is_confined and not absent and self._leads_outside(words[-1], section):
                why = f"{words[-1]:.80} is outside the private scheduler's folder"
                raise ValueError(why + "; use a path below {{home}}")
        installed = self._portability.installed
        is_unknown = absent and kind != "file" and section not in installed
        if is_unknown and (meant := hint(section, installed)):
            raise ValueError(f"a new installation has no [{section}]{meant}")

    def _leads_outside(self, path: str, section: str) -> bool:
        places = self._placeholders.places
        is_inside = any(path.startswith(f"{places[home]}/") for home in ("home", "second_home"))
        return os.path.isabs(path) and not is_inside and section not in self._present

    def _values(self, name: str, section: Section) -> dict[str, str]:
        values = self._installed(name)
        is_file, seen = kind_of(name) == "file", set()
        spelled = {key.lower(): key for key in [*self._present.get(name, ()), *values]}
        spelled |= {key: key for key in _FILE_KEYS if is_file}
        for typed, (value, line) in section.entries.items():
            is_exact = typed in values or typed in self._present.get(name, ())
            key = typed if is_exact else spelled.get(typed.lower(), typed)
            with _blaming(line):
                if key in seen:
                    raise ValueError(f"{key} is given twice; keep one")
                seen.add(key)
                if value is None:
                    if values.pop(key, None) is None and (meant := hint(key, values)):
                        raise ValueError(f"there is no {key} to unset{meant}")
                    continue
                values[key] = self._filled(key, value, values.get(key, ""))
                if is_file:
                    values[key] = _file_value(key, values[key])
        if is_file and not name.endswith("/"):
            values.setdefault("content", "")
        if self._is_confined and values.get("link") != self._present.get(name, {}).get("link"):
            # Make it a plain file: a reset would write through the link, to the site's own file.
            values.pop("link", None)
        return values

    def _filled(self, key: str, value: str | list[TextLine], installed: str) -> str:
        if isinstance(value, str):
            return self._text_or_file(key, self._placeholders.fill(value))
        lines = []
        for one in value:
            with _blaming(one.line):
                lines.append(one._replace(text=self._placeholders.fill(one.text)))
        return text_edits.applied(lines, installed)

    def _text_or_file(self, key: str, value: str) -> str:
        """A text of one line is a path if that file exists, or if it can be nothing else."""
        if not _may_be_a_path(key, value):
            return value
        text = self._text_at(value)
        if text is None and _PATH.fullmatch(value):
            raise ValueError(f"there is no file {value:.200}; a path starts at this file's folder")
        return value if text is None else text


def _may_be_a_path(key: str, value: str) -> bool:
    # A file's whole content may be a name or an absolute path, so its source must begin with a dot.
    is_source = value.startswith(("./", "../")) if key == "content" else key in TEXT_KEYS
    return is_source and 0 < len(value) < _LONGEST_PATH and value.isprintable()


class _LocalLines:
    """The lines of a file that belong to its host: an export omits them, an import keeps them."""

    def __init__(self, portability: Portability, present: Configuration) -> None:
        self._portability, self._present = portability, present
        self._split = portability.logical_lines or text_edits.lines_of

    def without(self, section: str, values: dict[str, str]) -> dict[str, str]:
        if "content" not in values or not (local := self._pattern(section)):
            return dict(values)
        shared = [line for line in self._split(values["content"]) if not local.match(line)]
        return values | {"content": "".join(shared)}

    def added_to(self, wanted: Configuration) -> Configuration:
        """Add the present local lines. In a file that has any, they replace those of `wanted`."""
        result, hosts = dict(wanted), hosts_of(wanted)
        # Take the wanted files first, since the main one may get lines of the others.
        for section in sorted(self._present, key=lambda section: section not in wanted):
            local, record = self._pattern(section), self._present[section]
            lines = self._split(record.get("content", ""))
            if not (local and host_of(section) in hosts and any(map(local.match, lines))):
                continue
            own = list(filter(local.match, lines))
            if section in wanted:
                shared = self._split(self.without(section, wanted[section])["content"])
                content = _with_local_lines(shared, lines, local.match)
            elif self._portability.is_only_included(section):
                section = f"file {host_of(section)} {self._portability.main_file}"
                content = _joined([*self._split(result[section]["content"]), *own])
            else:
                content = "".join(own)
            result[section] = result.get(section, record) | {"content": content}
        return result

    def _pattern(self, section: str) -> re.Pattern[str] | None:
        name = section.split(" ", 2)[-1] if kind_of(section) == "file" else None
        rules = self._portability.local_lines
        found = (re.compile(rules[files]) for files in rules if name and re.fullmatch(files, name))
        return next(found, None)


def _with_local_lines(
    shared: list[str], present: list[str], is_local: Callable[[str], object]
) -> str:
    """Put the present local lines among others, each after the line that it follows now."""
    new, old, local = list(shared), list[str](), list[tuple[int, str]]()
    for line in present:
        if is_local(line):
            local.append((len(old), line))
        else:
            old.append(line)
    blocks = SequenceMatcher(None, old, new).get_matching_blocks()
    for place, line in reversed(local):
        ends = [one.b + min(place - one.a, one.size) for one in blocks if one.a < place]
        new.insert(max(ends, default=0), line)
    return _joined(new)


def _joined(lines: list[str]) -> str:
    """End every line but the last with a line feed."""
    return "".join(line.removesuffix("\n") + "\n" for line in lines[:-1]) + "".join(lines[-1:])


@contextmanager
def _blaming(line: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise BadLine(line, str(error)) from None


def _bad_line(mistake: Mistake, section: Section, may_quote: bool) -> BadLine:
    entries = {key.lower(): entry for key, entry in section.entries.items()}
    value, number = entries.get((mistake.key or "").lower(), Entry(None, section.line))
    if may_quote or not mistake.line:
        return BadLine(number, str(mistake))
    # Point at the very line, since only its number can show which is meant.
    lines = value if isinstance(value, list) else []
    number = next((one.line for one in lines if mistake.line in one.text), number)
    return BadLine(number, f"a line of {title_of(mistake.section)} {mistake.why}")


def _file_value(key: str, value: str) -> str:
    if key not in _FILE_KEYS:
        raise ValueError(f"a file has only {', '.join(_FILE_KEYS)}{hint(key, _FILE_KEYS)}")
    if key == "mode":
        if not re.fullmatch("[0-7]{3,4}", value):
            raise ValueError(f"a mode is octal, such as 0644, not {value!r:.40}")
        return value.zfill(4)
    return _owner_by_number(value) if key == "owner" else value


def _owner_by_name(owner: str) -> str:
    """An account's number differs between hosts more often than its name."""
    user, _, group = owner.partition(":")
    with suppress(KeyError, ValueError):
        return f"{pwd.getpwuid(int(user)).pw_name}:{grp.getgrgid(int(group)).gr_name}"
    return owner


def _owner_by_number(owner: str) -> str:
    if re.fullmatch("[0-9]{1,9}:[0-9]{1,9}", owner):
        return ":".join(str(int(number)) for number in owner.split(":"))
    user, _, group = owner.partition(":")
    try:
        account = pwd.getpwnam(user)
        return f"{account.pw_uid}:{grp.getgrnam(group).gr_gid if group else account.pw_gid}"
    except KeyError:
        raise ValueError(f"this host has no user or no group as in {owner!r:.60}") from None
