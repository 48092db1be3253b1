"""The plugin's options and settings, and which tests they make it cover.

Every pytest run loads this, so it stays light, and uses nothing that pytest 6 lacks.
"""

from __future__ import annotations

import pytest

from pbsreset.private import shape

SWITCHES = {
    "pbsreset": "reset the batch scheduler around every test",
    "pbsreset_sudo": "reset through `sudo -n`, which grants root; the tests stay your own",
    "pbsreset_server_only": "reset through the server, and do not inspect other hosts",
    "pbsreset_private": "give each pytest process a scheduler of its own",
    "pbsreset_stock_timing": "do not shorten the pauses of a private scheduler's daemons",
}
SETTINGS = {
    "pbsreset_scope": "all (default), or own: only the jobs that the tests submit",
    "pbsreset_baseline": "a baseline or exported file to start from (default: the run's beginning)",
    "pbsreset_strategy": "the strategy of each reset (default: auto)",
    "pbsreset_missing": "with no scheduler installed: error (default), skip, or run",
    "pbsreset_scheduler": "which scheduler to reset (default: the one installed)",
    "pbsreset_server": "the server's name; lets a run remove older jobs, and reach other hosts",
    "pbsreset_remote_command": "how to reach other execution hosts (default: ssh)",
    "pbsreset_timeout": "the seconds allowed for each reset",
    "pbsreset_session_jobs": "patterns for the names of jobs that stay until the run ends",
    **{f"pbsreset_private_{name}": option.meaning for name, option in shape.OPTIONS.items()},
}
LAYER_FIXTURES = frozenset({"clean_pbs_session", "clean_pbs_module", "clean_pbs_class"})
FIXTURES = LAYER_FIXTURES | {"clean_pbs"}


def add_to(parser: pytest.Parser) -> None:
    for name, meaning in SWITCHES.items():
        parser.addini(name, meaning, "bool", default=False)
    for name, meaning in SETTINGS.items():
        parser.addini(name, meaning)
    add = parser.getgroup("pbsreset", "resetting a batch scheduler").addoption
    add("--pbsreset", action="store_true", default=None, help="reset around every test")
    add("--no-pbsreset", action="store_false", default=None, dest="pbsreset", help="never reset")
    add("--pbsreset-keep", action="store_true", help="stop at the first failure, and do not reset")


def asks(item: pytest.Item) -> bool:
    return not is_exempt(item) and bool(
        FIXTURES.intersection(getattr(item, "fixturenames", ()))
        or item.get_closest_marker("pbsreset")
        or item.config.getoption("pbsreset")
        or is_on(item.config, "pbsreset")
    )


def is_exempt(item: pytest.Item) -> bool:
    marker = item.get_closest_marker("pbsreset")
    return item.config.getoption("pbsreset") is False or bool(marker and marker.args == (False,))


def is_on(config: pytest.Config, switch: str) -> bool:
    try:
        return bool(config.getini(switch))
    except (TypeError, ValueError) as error:
        raise pytest.UsageError(f"the setting {switch} takes true or false: {error}") from None


def text_of(config: pytest.Config, setting: str) -> str:
    try:
        return str(config.getini(setting)).strip()
    except TypeError as error:
        raise pytest.UsageError(f"{error}; put it in quotes") from None
