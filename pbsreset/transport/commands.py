"""Runs programs on this host."""

from __future__ import annotations

import codecs
import logging
import os
import shlex
import shutil
import signal
import subprocess
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from pbsreset.errors import Refused, SchedulerError
from pbsreset.toolkit.onhost import processes
from pbsreset.transport.deadline import Deadline

_WORDS_SHOWN = 6
# Every exit status, and every signal, which sh gives as a negative number and accepts from 2.2.2.
_EVERY_EXIT_CODE = list(range(-64, 256))

# Give sh an encoding that treats words as Python treats file names. With its own, it fails on a
# path that is not UTF-8.
_FILE_NAMES = codecs.CodecInfo(
    lambda text, errors="": (os.fsencode(text), len(text)),
    lambda raw, errors="": (os.fsdecode(bytes(raw)), len(raw)),
    name="pbsreset_file_names",
)
codecs.register({_FILE_NAMES.name: _FILE_NAMES}.get)

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    code: int
    out: str
    err: str


def find(program: str) -> str | None:
    """Search the caller's PATH, then the default one, since cron and `env -i` set little."""
    return shutil.which(program) or shutil.which(program, path=os.defpath)


@contextmanager
def _quiet_forks() -> Iterator[None]:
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
    """Run any program, also one that starts a daemon. `check` makes a failure an error."""
    import sh  # Imported late: it takes 30 ms or more, and many resets run no program.

    program = sh.Command(_executable(words, deadline, user))
    with _quiet_forks():
        running = program(
            *words[1:],
            _in=stdin.encode(errors="surrogateescape") or iter(()),
            _env=_merged_environment(environment),
            _encoding=_FILE_NAMES.name,
            _cwd="/",
            _preexec_fn=processes.switch_to(user),
            _ok_code=_EVERY_EXIT_CODE,
            _tty_out=False,
            _out_bufsize=1 << 16,
            _new_session=True,
            _bg=True,
            _bg_exc=False,
            _return_cmd=True,
        )
    try:
        for _ in deadline.poll(_abbreviated(words)):
            if not running.is_alive():
                break
    except BaseException:
        # Kill the whole group, since sh's own timeout would leave grandchildren alive.
        with suppress(ProcessLookupError):
            running.kill_group()
        raise
    finally:
        running.wait()
    return _result(words, running.exit_code, running.stdout, running.stderr, check)


def query(
    words: list[str], deadline: Deadline, environment: Mapping[str, str | None], check: bool
) -> Result:
    """Run a program that takes no input and leaves no process behind, without sh.

    sh copies the whole caller and starts threads, which takes longer than such a program runs.
    """
    return query_all([words], deadline, environment, check)[0]


def query_all(
    queries: list[list[str]], deadline: Deadline, environment: Mapping[str, str | None], check: bool
) -> list[Result]:
    """Like `query`, for several that run side by side."""
    # With SIGCHLD ignored the kernel discards exit codes, and subprocess would report success.
    if signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN:
        raise Refused("this process ignores SIGCHLD; call pbsreset from its main thread")
    with ExitStack() as stack:
        started, results, merged = [], [], _merged_environment(environment)
        for words in queries:
            running = subprocess.Popen(
                [_executable(words, deadline, None), *words[1:]],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=merged,
                cwd="/",
                start_new_session=True,
            )
            started.append(stack.enter_context(running))
            stack.callback(_kill_unless_ended, running)
        for words, running in zip(queries, started):
            try:
                out, err = running.communicate(timeout=deadline.remaining())
            except subprocess.TimeoutExpired:
                raise deadline.expired(_abbreviated(words)) from None
            results.append(_result(words, running.returncode, out, err, check))
    return results


def _kill_unless_ended(running: subprocess.Popen[bytes]) -> None:
    if running.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(running.pid, signal.SIGKILL)


def _executable(words: list[str], deadline: Deadline, user: str | None) -> str:
    """Find the program and log the command. Raises if it is missing, or time is already up."""
    if not deadline.remaining():
        raise deadline.expired(_abbreviated(words))
    if not (path := find(words[0])):
        raise SchedulerError(f"cannot run {words[0]}: no such program")
    _log.debug("running %s%s", shlex.join(words), f" as {user}" if user else "")
    return os.path.abspath(path)


def _abbreviated(words: list[str]) -> str:
    return shlex.join(words[:_WORDS_SHOWN]) + (" ..." if len(words) > _WORDS_SHOWN else "")


def _merged_environment(environment: Mapping[str, str | None]) -> dict[str, str]:
    merged = {**os.environ, **environment}
    return {name: value for name, value in merged.items() if value is not None}


def _result(words: list[str], code: int, raw_out: bytes, raw_err: bytes, check: bool) -> Result:
    out, err = (raw.decode(errors="surrogateescape") for raw in (raw_out, raw_err))
    if check and code:
        raise SchedulerError(f"{_abbreviated(words)} exited with {code}: {(err or out).strip()}")
    return Result(code, out, err)
