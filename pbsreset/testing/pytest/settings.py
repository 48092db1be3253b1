"""Reads the plugin's settings, and words the options that messages name as such settings."""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from pbsreset.baselines.store import name_or_file
from pbsreset.core import registry
from pbsreset.core.options import Target
from pbsreset.errors import Option, UsageError, as_flag
from pbsreset.plugin.context import SchedulerContext
from pbsreset.plugin.model import DEFAULT_TIMEOUT, Request
from pbsreset.private import shape
from pbsreset.testing.config import SessionConfig
from pbsreset.testing.pytest.options import SETTINGS, SWITCHES, is_on, text_of

_QUOTED = re.compile(r"""(["'])((?:(?!\1).)*)\1""")
_COMMENT = re.compile(r"(^|\s+)[#;].*")
_TRUTHS = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}


@dataclass(frozen=True)
class Settings:
    target: Target
    strategy: str
    baseline: str | Path | None
    scope: str
    sudo: bool
    missing: str
    session_jobs: tuple[str, ...]
    private: dict[str, Any] | None
    """With pbsreset_private, the arguments for PrivateScheduler."""

    @classmethod
    def read(cls, config: pytest.Config) -> Settings:
        """Raises UsageError for a value that it cannot read."""
        timeout = _value(config, "timeout", float, "a number of seconds")
        target = Target(
            scheduler=_text(config, "scheduler"),
            server=_text(config, "server"),
            # These are shell words, in which quotes and comment signs mean something.
            remote_command=text_of(config, "pbsreset_remote_command") or None,
            server_only=is_on(config, "pbsreset_server_only"),
            timeout=DEFAULT_TIMEOUT if timeout is None else timeout,
        )
        named = _text(config, "baseline")
        baseline = None if named is None else name_or_file(named, config.rootpath)
        sudo = is_on(config, "pbsreset_sudo")
        private = {
            "scheduler": target["scheduler"],
            "timeout": target["timeout"],
            "baseline": baseline,
            "sudo": sudo,
            "stock_timing": is_on(config, "pbsreset_stock_timing"),
            **_shape(config),
        }
        return cls(
            target=target,
            strategy=_text(config, "strategy") or "auto",
            baseline=baseline,
            scope=_choice(config, "scope", "all", "own"),
            sudo=sudo,
            missing=_choice(config, "missing", "error", "skip", "run"),
            session_jobs=_words(config, "session_jobs"),
            private=private if is_on(config, "pbsreset_private") else None,
        )

    def session_config(self, private_folder: Path | None = None) -> SessionConfig:
        if private_folder is None:
            return SessionConfig(
                self.target,
                self.strategy,
                self.baseline,
                self.scope,
                self.sudo,
                session_jobs=self.session_jobs,
            )
        # A private scheduler has started from the baseline, and is all on this host.
        return SessionConfig(
            Target(timeout=self.target["timeout"]),
            self.strategy,
            scope=self.scope,
            sudo=self.sudo and self.scope == "all",
            private_folder=private_folder,
            session_jobs=self.session_jobs,
        )

    def scheduler_is_missing(self) -> bool:
        """A mistyped name is not a missing scheduler. It is left to fail."""
        plugins, named = registry.schedulers(lambda warning: None), self.target["scheduler"]
        if self.private:
            from pbsreset.private import choice

            present = choice.installed(SchedulerContext(Request()))[0]
        else:
            present = [name for name, plugin in plugins.items() if plugin.detect()]
        return named in set(plugins) - set(present) if named else not present


def as_setting(option: Option) -> str:
    """An option that has no setting is one of the command's, and keeps its flag."""
    is_private = option.name in shape.OPTIONS
    name = f"pbsreset_{'private_' * is_private}{option.name}"
    if name not in SETTINGS and name not in SWITCHES:
        return as_flag(option)
    if option.value is None:
        return name
    return f"set {name} = {'true' if option.value is True else option.value}"


def _text(config: pytest.Config, name: str) -> str | None:
    """Without the comment and the quotes, which an ini file passes on as part of the value."""
    text = text_of(config, f"pbsreset_{name}")
    quoted = _QUOTED.match(text)
    return (quoted[2] if quoted else _COMMENT.sub("", text)) or None


def _words(config: pytest.Config, name: str) -> tuple[str, ...]:
    """Parted by spaces, commas or line ends, unless in quotes."""
    reader = shlex.shlex(text_of(config, f"pbsreset_{name}"), posix=True)
    reader.whitespace, reader.whitespace_split, reader.commenters = " \t\r\n,", True, "#;"
    try:
        return tuple(reader)
    except ValueError as error:
        raise UsageError(f"cannot read pbsreset_{name}: {str(error).lower()}") from None


def _choice(config: pytest.Config, name: str, *choices: str) -> str:
    text = _text(config, name) or choices[0]
    if text.lower() not in choices:
        raise UsageError(f"pbsreset_{name} takes {' or '.join(choices)}, not {text!r}")
    return text.lower()


def _shape(config: pytest.Config) -> dict[str, Any]:
    """The arguments of PrivateScheduler that a setting pbsreset_private_NAME gives."""
    given = {}
    for name, option in shape.OPTIONS.items():
        setting = f"private_{name}"
        if option.kind is not bool:
            given[name] = _value(config, setting, option.kind, "a whole number")
        elif text := _text(config, setting):
            if text.lower() not in _TRUTHS:
                raise UsageError(f"pbsreset_{setting} takes true or false, not {text!r}")
            given[name] = _TRUTHS[text.lower()]
    return given


def _value(config: pytest.Config, name: str, kind: type, described: str) -> Any:
    text = _text(config, name)
    try:
        return None if text is None else kind(text)
    except ValueError:
        raise UsageError(f"pbsreset_{name} takes {described}, not {text!r}") from None
