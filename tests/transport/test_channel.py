"""One channel to another Python, whatever starts it."""

import ast
import json
import os
import pickle
import shlex
import signal
import sys
from contextlib import closing
from pathlib import Path
from random import Random

import pytest

from pbsreset.toolkit.onhost import logs
from pbsreset.transport import far_end
from pbsreset.transport.channel import CallFailed, Channel, ChannelLost, own_python, wait


@pytest.fixture
def channel():
    with closing(Channel(own_python("test"), json)) as opened:
        yield opened


def test_a_message_is_read_whole_or_not_at_all():
    random = Random(1)
    for size in range(40):
        content = random.randbytes(size)
        line = far_end.pack(size, "result", content).strip()
        assert far_end.unpack(line + b"\r") == (size, "result", content)
        assert not any(far_end.unpack(line[:end]) for end in range(len(line)))


def test_a_failed_call_leaves_it_working(channel):
    with pytest.raises(CallFailed, match=r"^ValueError: invalid literal"):
        channel.call(int, "x")
    assert channel.call(int, "7") == 7


def test_a_program_at_the_far_end_can_neither_read_requests_nor_forge_results(channel):
    forged = shlex.quote(far_end.pack(1, far_end.RESULT, b"42").decode())
    assert channel.call(os.system, f"cat; echo {forged}") == 0


def test_the_answer_to_an_abandoned_call_is_not_taken_for_the_next(channel):
    channel.send((str, ["x" * 1_000_000]))
    channel.send((str, ["first"]))
    assert channel.call(str, "second") == "second"


def test_a_far_end_that_dies_is_reported(channel):
    with pytest.raises(ChannelLost, match="exit status -9"):
        channel.call(os.kill, channel.call(os.getpid), signal.SIGKILL)


def test_a_wait_ends_on_time_and_the_call_can_be_killed(channel):
    pid = channel.call(os.getpid)
    channel.send((signal.pause, ()))
    assert wait([channel], 0.05) == []
    channel.kill()
    assert not Path(f"/proc/{pid}").exists()


def test_what_was_put_off_is_done_when_it_closes(channel, tmp_path):
    channel.call(far_end.call_when_gone, "os", "mkdir", [str(tmp_path / "made")])
    assert not (tmp_path / "made").exists()
    channel.close(seconds=None)
    assert (tmp_path / "made").is_dir()


def test_a_far_end_cannot_have_its_answer_unpickled():
    answer = far_end.pack(1, far_end.RESULT, pickle.dumps("unpickled")).decode()
    with closing(Channel(["sh", "-c", 'echo "$0"; cat >/dev/null', answer], json)) as channel:
        channel.send((os.getpid, ()))
        with pytest.raises(CallFailed, match="cannot be read"):
            channel.receive()


def test_a_python_of_another_version_gets_source(monkeypatch, tmp_path):
    (tmp_path / "log").write_text("a line\n")
    monkeypatch.setattr(sys, "hexversion", 0)
    with closing(Channel([sys.executable, "-ISBqi"], json, sends_modules=True)) as channel:
        assert channel.call(logs.last_lines, str(tmp_path / "log")) == ["a line"]


def test_the_far_end_is_written_for_python_3_6():
    tree = ast.parse(Path(far_end.__file__).read_text(), feature_version=(3, 6))
    assert not [node for node in tree.body if isinstance(node, ast.ImportFrom)]
