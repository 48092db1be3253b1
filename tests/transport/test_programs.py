"""A plugin's two ways to run a program give the same results."""

import os
import signal

import pytest

from pbsreset.plugin import Refused, SchedulerContext, SchedulerError, TimedOut
from pbsreset.plugin.model import Request
from pbsreset.testing.contract.lab import is_alive, wait_until


@pytest.fixture
def context():
    return SchedulerContext(Request())


@pytest.fixture(params=["command", "query"])
def run(request, context):
    return getattr(context, request.param)


def test_words_stay_text_whatever_their_bytes(run):
    words = ["$(id) `id`", "a\nb", "", os.fsdecode(b"\xff\xfe")]
    assert run("printf", "%s|", *words).out.split("|")[:-1] == words


def test_a_program_may_lie_in_a_folder_of_any_name(run, tmp_path):
    folder = tmp_path / os.fsdecode(b"caf\xe9 caf\xc3\xa9")
    folder.mkdir()
    (folder / "pwd").symlink_to("/bin/pwd")
    assert run(folder / "pwd").out == "/\n"


def test_much_output_on_both_streams_comes_whole(run):
    result = run("sh", "-c", "seq 100000 >&2; seq 100000; cat")
    assert result.out == result.err == "".join(f"{number + 1}\n" for number in range(100_000))


def test_variables_are_added_and_taken_away(run, monkeypatch):
    monkeypatch.setenv("KEPT", "1")
    monkeypatch.setenv("DROPPED", "2")
    script = 'echo "$KEPT ${DROPPED-unset} $ADDED"'
    assert run("sh", "-c", script, environment={"DROPPED": None, "ADDED": "3"}).out == "1 unset 3\n"


@pytest.mark.parametrize(("ending", "code"), [("exit 7", 7), ("kill -9 $$", -9)])
def test_a_failure_is_an_error_unless_it_is_expected(run, ending, code):
    words = ["sh", "-c", f"echo it broke >&2; {ending}"]
    assert run(*words, check=False).code == code
    with pytest.raises(SchedulerError, match=f"exited with {code}: it broke"):
        run(*words)


def test_a_lost_exit_code_is_never_taken_for_a_success(context):
    earlier = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        with pytest.raises(Refused, match="ignores SIGCHLD"):
            context.query("false")
    finally:
        signal.signal(signal.SIGCHLD, earlier)


def test_what_cannot_be_run_is_named(run, tmp_path):
    (tmp_path / "plain").touch()
    for program in (tmp_path, tmp_path / "plain", tmp_path / "missing", "no-such-program"):
        with pytest.raises(SchedulerError, match=f"cannot run {program}: no such program"):
            run(program)


def test_a_program_that_hangs_is_named_and_ends_with_its_children(run, context, tmp_path):
    child = tmp_path / "child"
    child.touch()
    with context.deadline.limited(1), pytest.raises(TimedOut, match="waiting for sh -c"):
        run("sh", "-c", 'sleep 600 & echo $! >"$0"; wait', child)
    wait_until(lambda: not any(map(is_alive, map(int, child.read_text().split()))), "it to end")
