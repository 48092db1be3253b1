"""Reads the plugin's settings, and makes messages name them in place of the command's flags."""

from __future__ import annotations

import re
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, cast

import pytest

from pbsreset.core import registry
from pbsreset.errors import UsageError
from pbsreset.plugin.context import SchedulerContext
from pbsreset.plugin.model import Request
from pbsreset.testing.clean import CleanPbs
from pbsreset.testing.pytest_plugin import SETTINGS, SWITCHES, is_on

_QUOTED = re.compile(r"""(["'])((?:(?!\1).)*)\1""")
_FORMAT_LINE = re.compile(rb"(?im)^\W*format\s*=")
_COMMENT = re.compile(r"(^|\s+)[#;].*")
_COMMAND_OR_FLAG = re.compile(
    r"pbsreset (?:--|baseline )[^;`\n]*"
    r"|(?P<add>add )?(?<![\w-])--(?P<flag>[a-z][a-z-]*)(?(add) (?P<value>[^\s;,]+)|)"
)
_ARGUMENTS = {
    'scope="own"': "pbsreset_scope = own",
    "sudo=True": "pbsreset_sudo = true",
    "add --sudo": "set pbsreset_sudo = true",
}


class Settings:
    """Raises UsageError for a value that it cannot read."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self.sudo, self.private = is_on(config, "pbsreset_sudo"), is_on(config, "pbsreset_private")
        self.keep = bool(config.getoption("pbsreset_keep"))
        self.scope = cast(Literal["all", "own"], self._choice("scope", "all", "own"))
        self.missing = self._choice("missing", "error", "skip", "run")
        self.scheduler = self._text("scheduler")
        self.baseline = self._baseline()
        self.cpus = self._number("private_cpus", int, "a whole number")
        self._timeout = self._number("timeout", float, "a number of seconds")
        if self.keep and self.private:
            raise UsageError(
                "a private scheduler goes with its run, so --pbsreset-keep cannot keep it; use "
                "--pdb, or run pytest in the shell of `pbsreset private`"
            )

    @property
    def timeout(self) -> dict[str, Any]:
        return {} if self._timeout is None else {"timeout": self._timeout}

    @cached_property
    def scheduler_is_missing(self) -> bool:
        """A mistyped name is not a missing scheduler. It is left to fail."""
        plugins = registry.schedulers(lambda warning: None)
        if self.private:
            from pbsreset.private import choice

            present = choice.installed(SchedulerContext(Request()))[0]
        else:
            present = [name for name, plugin in plugins.items() if plugin.detect()]
        return self.scheduler in set(plugins) - set(present) if self.scheduler else not present

    def clean_pbs(self) -> CleanPbs:
        strategy = self._text("strategy") or "auto"
        if self.private:
            # It has started from the baseline, is all on this host, and may have needed sudo.
            sudo = self.sudo and self.scope == "all"
            return CleanPbs(strategy, scope=self.scope, sudo=sudo, **self.timeout)
        target = {name: self._text(name) for name in ("scheduler", "server", "remote_command")}
        server_only = is_on(self._config, "pbsreset_server_only")
        options: dict[str, Any] = {**target, **self.timeout, "server_only": server_only}
        return CleanPbs(
            strategy, baseline=self.baseline, scope=self.scope, sudo=self.sudo, **options
        )

    def _text(self, name: str) -> str | None:
        """Without the comment and the quotes, which an ini file passes on as part of the value."""
        try:
            text = str(self._config.getini(f"pbsreset_{name}")).strip()
        except TypeError as error:
            raise pytest.UsageError(f"{error}; put it in quotes") from None
        if name == "remote_command":
            return text or None  # It is shell words, in which both mean something.
        quoted = _QUOTED.match(text)
        return (quoted[2] if quoted else _COMMENT.sub("", text)) or None

    def _choice(self, name: str, *choices: str) -> str:
        text = self._text(name) or choices[0]
        if text.lower() not in choices:
            raise UsageError(f"pbsreset_{name} takes {' or '.join(choices)}, not {text!r}")
        return text.lower()

    def _number(self, name: str, kind: type, described: str) -> Any:
        text = self._text(name)
        try:
            return None if text is None else kind(text)
        except ValueError:
            raise UsageError(f"pbsreset_{name} takes {described}, not {text!r}") from None

    def _baseline(self) -> str | Path | None:
        """A file is found from pytest's root folder, wherever pytest was started."""
        if (text := self._text("baseline")) is None:
            return None
        file = self._config.rootpath / text
        if "/" in text or not file.is_file():
            return file if "/" in text else text
        # A saved baseline may share its name with some other file, such as a script.
        with file.open("rb") as content:
            return file if file.suffix or _FORMAT_LINE.search(content.read(1 << 16)) else text


def in_terms_of_settings(message: str) -> str:
    """A whole pbsreset command, which the user is told to run, keeps its flags."""

    def renamed(found: re.Match[str]) -> str:
        name = f"pbsreset_{found['flag'] or ''}".replace("-", "_")
        if name not in {**SETTINGS, **SWITCHES}:
            return found[0]
        return f"set {name} = {found['value']}" if found["add"] else name

    for argument, setting in _ARGUMENTS.items():
        message = message.replace(argument, setting)
    return _COMMAND_OR_FLAG.sub(renamed, message.replace("--cpus", "--private-cpus"))
