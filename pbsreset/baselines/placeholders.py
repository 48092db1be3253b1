"""Puts `{{host}}`, `{{home}}` and the like in the place of what differs between hosts, and back."""

from __future__ import annotations

import re
from collections.abc import Mapping

from pbsreset.toolkit.configuration import kind_of

_FULL = ".full"
# A host is often called `pbs`, `slurm` or `master`. So its name counts as one only in the names of
# these sections, after an @, at the start of a line, and in a setting whose name has such a word.
_NAMED_AFTER_HOSTS = ("node", "daemons")
_ABOUT_HOSTS = re.compile(
    "host|node|mom|server|addr|machine|usecp|restricted|allow|deny|domain", re.IGNORECASE
)
_SETTING = re.compile(r"([\w.$]+)\s*=")
# Look this far back for the name of the setting, so that a huge line takes no quadratic time.
_CONTEXT = 500


def short_name(host: str) -> str:
    """The name without its domain. An IP address stays whole."""
    return host if re.fullmatch(r"[\d.]+", host) else host.partition(".")[0]


class Placeholders:
    def __init__(
        self, hosts: Mapping[str, str], full_names: Mapping[str, str], places: Mapping[str, str]
    ) -> None:
        """Each maps the name of a placeholder to what it stands for.

        `hosts` has the names that sections use, `full_names` those with a domain, `places` folders.
        """
        self._hosts, self.places = dict(hosts), dict(places)
        self._names = {key: short_name(host) for key, host in hosts.items()}
        self._names |= {key + _FULL: full_names.get(key, host) for key, host in hosts.items()}
        self._values = self._names | dict(places)
        # If two placeholders stand for the same text, an export writes the earlier one.
        self._key_for = {value: key for key, value in reversed(self._values.items())}
        values = "|".join(map(re.escape, sorted(self._key_for, key=len, reverse=True)))
        self._value = re.compile(rf"(?<![\w./-])(?:{values})(?![\w-]|\.\w)")
        self._value_for = {key.lower(): value for key, value in self._values.items()}
        known = "|".join([r"host\d*(?:\.full)?", *map(re.escape, places)])
        self._placeholder = re.compile(rf"\{{\{{(\\*)( *(?:{known}) *)\}}\}}", re.IGNORECASE)

    def hide_in_name(self, section: str) -> str:
        if kind_of(section) != "file":
            kind, space, name = section.partition(" ")
            return kind + space + self.hide(name, "host" if kind in _NAMED_AFTER_HOSTS else None)
        _, host, path = section.split(" ", 2)
        key = next(key for key, name in self._hosts.items() if name == host)
        return f"file {{{{{key}}}}} {self.hide(path, None)}"

    def fill_name(self, section: str) -> str:
        kind, *rest = self.fill(section).split(" ", 2)
        if kind.lower() in ("file", "daemons") and rest:
            spellings = {
                name: self._hosts[key.removesuffix(_FULL)] for key, name in self._names.items()
            }
            rest[0] = (
                rest[0] if rest[0] in self._hosts.values() else spellings.get(rest[0], rest[0])
            )
        return " ".join([kind.lower(), *rest])

    def hide(self, text: str, key: str | None) -> str:
        """Put placeholders into the value of `key`, or into a file's line if `key` is empty.

        With None, only folders are replaced, and no host's name.
        """
        escaped = self._placeholder.sub(r"{{\\\1\2}}", text)

        def hidden(found: re.Match[str]) -> str:
            name = self._key_for[found[0]]
            before = escaped[max(0, found.start() - _CONTEXT) : found.start()]
            is_safe = not before.endswith(("{", "\\"))
            if is_safe and (name not in self._names or _means_a_host(key, before)):
                return f"{{{{{name}}}}}"
            return found[0]

        return self._value.sub(hidden, escaped)

    def fill(self, text: str) -> str:
        """Replace the placeholders. Raises ValueError for a host that the file does not name."""

        def filled(found: re.Match[str]) -> str:
            if found[1]:
                return "{{" + found[1][1:] + found[2] + "}}"
            key = found[2].strip().lower()
            if key not in self._value_for:
                name = key.removesuffix(_FULL)
                raise ValueError(f"{found[0]} needs a line `{name} = NAME` at the top of the file")
            return self._value_for[key]

        return self._placeholder.sub(filled, text)


def _means_a_host(key: str | None, before: str) -> bool:
    if key is None:
        return False
    if before.endswith("@") or not (key or before.strip()):
        return True
    setting = key or (_SETTING.findall(before) or before.split()[:1])[-1]
    return bool(_ABOUT_HOSTS.search(setting))
