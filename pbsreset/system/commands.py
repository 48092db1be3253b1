"""Runs programs on this host, through sh."""

import os
import pwd
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from pbsreset.core.deadline import Deadline
from pbsreset.errors import SchedulerError


@dataclass(frozen=True)
class Result:
    code: int
    out: str
    err: str


def run(
    words: list[str],
    deadline: Deadline,
    stdin: str,
    user: str | None,
    environment: Mapping[str, str],
    check: bool,
) -> Result:
    import sh  # 30 ms or more, and many resets run no program.

    shown = shlex.join(words[:6]) + (" ..." if len(words) > 6 else "")
    if not deadline.remaining():
        raise deadline.expired(shown)
    try:
        program = sh.Command(words[0])
    except sh.CommandNotFound:
        raise SchedulerError(f"cannot run {words[0]}: no such program") from None
    uid = os.geteuid() if user is None else pwd.getpwnam(user).pw_uid
    running = program(
        *words[1:],
        _in=stdin.encode(errors="surrogateescape") or iter(()),
        _env={**os.environ, **environment},
        _cwd="/",
        _preexec_fn=None if uid == os.geteuid() else lambda: _become(uid),
        _ok_code=list(range(-64, 256)),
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
        # The whole group: sh's own timeout would leave grandchildren alive.
        with suppress(ProcessLookupError):
            running.kill_group()
        raise
    finally:
        running.wait()
    out, err = (raw.decode(errors="surrogateescape") for raw in (running.stdout, running.stderr))
    if check and running.exit_code:
        raise SchedulerError(f"{shown} exited with {running.exit_code}: {(err or out).strip()}")
    return Result(running.exit_code, out, err)


def _become(uid: int) -> None:
    account = pwd.getpwuid(uid)
    os.initgroups(account.pw_name, account.pw_gid)
    os.setgid(account.pw_gid)
    os.setuid(uid)
