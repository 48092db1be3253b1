"""The lines of a file that belong to its host: an export omits them, and an import keeps them."""

from __future__ import annotations

import re

from pbsreset.core.portable import texts
from pbsreset.plugin.model import Configuration
from pbsreset.plugin.portability import Portability
from pbsreset.toolkit.configuration import host_of, hosts_of, kind_of


class LocalLines:
    def __init__(self, portability: Portability, present: Configuration) -> None:
        self._portability, self._present = portability, present
        self._split = portability.logical_lines or texts.lines_of

    def without(self, section: str, values: dict[str, str]) -> dict[str, str]:
        if "content" not in values or not (local := self._pattern(section)):
            return dict(values)
        shared = [line for line in self._split(values["content"]) if not local.match(line)]
        return values | {"content": "".join(shared)}

    def added_to(self, wanted: Configuration) -> Configuration:
        """Local lines that `wanted` gives count only in a file that has none of its own."""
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
                content = texts.woven(shared, lines, local.match)
            elif self._portability.is_only_included(section):
                section = f"file {host_of(section)} {self._portability.main_file}"
                content = texts.joined([*self._split(result[section]["content"]), *own])
            else:
                content = "".join(own)
            result[section] = result.get(section, record) | {"content": content}
        return result

    def _pattern(self, section: str) -> re.Pattern[str] | None:
        name = section.split(" ", 2)[-1] if kind_of(section) == "file" else None
        rules = self._portability.local_lines
        found = (re.compile(rules[files]) for files in rules if name and re.fullmatch(files, name))
        return next(found, None)
