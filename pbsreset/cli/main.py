"""Runs one command, prints its result, and gives the exit code."""

from __future__ import annotations

import gc
import json
import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import asdict
from itertools import takewhile
from typing import Any

from pbsreset.cli import arguments, commands, private, ptl, terminal
from pbsreset.cli.commands import Output
from pbsreset.core.engine import INTERRUPTED
from pbsreset.errors import PbsResetError, Refused, ResetFailed, UsageError
from pbsreset.results import Report
from pbsreset.transport import signals


def main(words: list[str] | None = None) -> int:
    words = sys.argv[1:] if words is None else words
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    terminal.replace_closed_streams()
    as_json = "--json" in takewhile(lambda word: word != "--", words)
    failure: PbsResetError | None = None
    try:
        options = arguments.parse(words)
        # Take --json from the parsed options now: in the raw words it may belong to a command to
        # run.
        as_json = options.pop("json", False)
        # Send what a plugin prints to stderr, where it cannot spoil the JSON.
        with redirect_stdout(sys.stderr if as_json else sys.stdout), signals.awaitable_children():
            output = _dispatch(options, words)
    except PbsResetError as error:
        failure = error
    except KeyboardInterrupt as interrupt:
        failure = ResetFailed(INTERRUPTED)
        failure.report = vars(interrupt).get("report")
    except Exception as error:
        logging.getLogger(__name__).debug("a bug", exc_info=True)
        place = traceback.extract_tb(error.__traceback__)[-1]
        failure = ResetFailed(
            f"a bug in {place.filename}, line {place.lineno}: {type(error).__name__}: {error}"
            "; --verbose shows the traceback"
        )
    if failure:
        output = Output(asdict(failure.report or Report(error=str(failure))), [])
    _show(output, failure, as_json)
    # Skip Python's last collection of garbage, which would be a tenth of an idle reset's time.
    gc.freeze()
    return (
        failure.exit_code
        if failure
        else int(output.fields.get("exit_code", not output.fields["ok"]))
    )


def _dispatch(options: dict[str, Any], words: list[str]) -> Output:
    if options.pop("verbose", False):
        terminal.show_log()
    if options.pop("version", False):
        return commands.version()
    name = options.pop("command", None)
    # Leave --sudo to `private`, which runs only its scheduler as root.
    if name != "private" and options.pop("sudo", False) and os.geteuid():
        from pbsreset.transport import sudo

        raise SystemExit(sudo.run_as_root(sudo.python_command("pbsreset", *words)))
    if name is None:
        return commands.reset(**options)
    known: dict[str, tuple[Callable[..., Output], set[str]]] = {
        **commands.COMMANDS,
        "private": (private.private, private.OPTIONS),
        "ptl": (ptl.ptl, ptl.OPTIONS),
    }
    command, allowed = known[name]
    if stray := sorted(set(options) - allowed - {"yes"}):
        raise UsageError(f"--{stray[0].replace('_', '-')} does not go with {name}")
    return command(**{key: value for key, value in options.items() if key in allowed})


def _show(output: Output, failure: PbsResetError | None, as_json: bool) -> None:
    for heading, key in {
        "repaired": "repaired",
        "warning": "warnings",
        "left alone, since it cannot be tied to a job": "suspects",
    }.items():
        for line in output.fields.get(key, ()):
            terminal.say(f"pbsreset: {heading}: {line}")
    if failure:
        terminal.say(
            f"pbsreset: {'refused' if isinstance(failure, Refused) else 'error'}: {failure}"
        )
    # Let a reader that leaves early end the process: the work is done by now.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    terminal.show([json.dumps(output.fields)] if as_json else output.lines)
