"""The command `private`: its options, and its results."""

from __future__ import annotations

import logging
from argparse import REMAINDER, ArgumentParser
from collections.abc import Callable, Sequence
from typing import Any

from pbsreset.cli.commands import Output
from pbsreset.errors import ResetFailed, UsageError
from pbsreset.private import shape

OPTIONS = {
    *("words", "scheduler", "baseline", "archive_dir", "timeout", "stock_timing"),
    *shape.OPTIONS,
    *("isolate", "hosts", "share", "list", "sudo"),
}


def add_options(parser: ArgumentParser, folder: Callable[[str], str]) -> None:
    add = parser.add_argument
    add("--scheduler", metavar="NAME", help="if several are installed; with --isolate also none")
    add("--baseline", metavar="NAME|FILE", type=folder, help="start from this, not the defaults")
    for name, option in shape.OPTIONS.items():
        if option.kind is not bool:
            add(f"--{name}", metavar=option.metavar, type=option.kind, help=option.meaning)
        elif option.default:
            add(f"--no-{name}", dest=name, action="store_false", help=f"without {option.meaning}")
        else:
            add(f"--{name}", action="store_true", help=option.meaning)
    add("--stock-timing", action="store_true", help="do not shorten the daemons' pauses")
    add("--archive-dir", metavar="DIR", type=folder, help="keep its logs there")
    add("--timeout", metavar="SECONDS", type=float, help="for the start, not for the command")
    add("--sudo", action="store_true", help="start it through sudo -n; the command stays yours")
    add("--isolate", action="store_true", help="on a throw-away host, in the standard places")
    add("--hosts", metavar="N", type=int, help="with --isolate: N more hosts, so N+1 in all")
    add(
        "--share",
        metavar="DIR",
        type=folder,
        action="append",
        help="with --isolate: writes to DIR are real, like those to the current folder",
    )
    add("--list", action="store_true", help="show what is running")
    add("words", metavar="-- COMMAND", nargs=REMAINDER, help="default: a shell")


def private(words: Sequence[str] = (), list: bool = False, **options: Any) -> Output:
    words = words[1:] if words and words[0] == "--" else words
    if list:
        if words or options:
            raise UsageError("--list takes no command and no other option")
        return _listing()
    from pbsreset.private import command

    if not logging.getLogger("pbsreset").handlers:
        logging.basicConfig(format="pbsreset: %(message)s")
    try:
        code = command.run(words, **options)
    except KeyboardInterrupt:
        # Replace the usual advice: to run pbsreset again would reset the machine's scheduler.
        raise ResetFailed("interrupted; the machine's own scheduler was not touched") from None
    return Output({"ok": code == 0, "exit_code": code}, [])


def _listing() -> Output:
    from pbsreset.private import folders

    keys = ("folder", "scheduler", "owner", "started", "ports", "abandoned", "environment")
    found = [{key: one[key] for key in keys} for one in folders.listing()]
    lines = [
        f"{one['folder']}  {one['scheduler'] or 'starting'}  since {one['started']}  "
        + ("abandoned; the next run removes it" if one["abandoned"] else f"for pid {one['owner']}")
        for one in found
    ]
    return Output({"ok": True, "private": found}, lines)
