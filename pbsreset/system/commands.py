"""Runs programs on this host, through sh."""

from __future__ import annotations

import logging
import os
import shlex
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from pbsreset.errors import SchedulerError
from pbsreset.system.deadline import Deadline
from pbsreset.toolkit.onhost import users

_WORDS_SHOWN = 6
# Every exit status, and every signal, which sh gives as a negative number.
_ANY_ENDING = list(range(-64, 256))

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    code: int
    out: str
    err: str


def find(program: str) -> str | None:
    """In the caller's PATH, and then in the system's: under cron or `env -i` there is none."""
    return shutil.which(program) or shutil.which(program, path=os.defpath)


@contextmanager
def quiet_forks() -> Iterator[None]:
    """Silence Python's warning about a fork beside threads, for a child that only execs."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*multi-threaded.*fork", DeprecationWarning)
        yield


def run(
    words: list[str],
    deadline: Deadline,
    stdin: str,
    user: str | None,
    environment: Mapping[str, str | None],
    check: bool,
) -> Result:
    import sh  # Imported late: it takes 30 ms or more, and many resets run no program.

    shown = shlex.join(words[:_WORDS_SHOWN]) + (" ..." if len(words) > _WORDS_SHOWN else "")
    if not deadline.remaining():
        raise deadline.expired(shown)
    try:
        program = sh.Command(find(words[0]) or words[0])
    except sh.CommandNotFound:
        raise SchedulerError(f"cannot run {words[0]}: no such program") from None
    _log.debug("running %s%s", shlex.join(words), f" as {user}" if user else "")
    variables = {**os.environ, **environment}
    with quiet_forks():
        running = program(
            *words[1:],
            _in=stdin.encode(errors="surrogateescape") or iter(()),
            _env={name: value for name, value in variables.items() if value is not None},
            _cwd="/",
            _preexec_fn=users.switch_to(user),
            _ok_code=_ANY_ENDING,
            _tty_out=False,
            _out_bufsize=1 << 16,
            _new_session=True,
            _bg=True,
            _bg_exc=False,
            _return_cmd=True,
        )
    try:
        for _ in deadline.poll(shown):
            if not running.is_alive():
                break
    except BaseException:
        # Kill the whole group, since sh's own timeout would leave grandchildren alive.
        with suppress(ProcessLookupError):
            running.kill_group()
        raise
    finally:
        running.wait()
    out, err = (raw.decode(errors="surrogateescape") for raw in (running.stdout, running.stderr))
    if check and running.exit_code:
        raise SchedulerError(f"{shown} exited with {running.exit_code}: {(err or out).strip()}")
    return Result(running.exit_code, out, err)
