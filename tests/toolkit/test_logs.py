"""Moving logs into an archive leaves each line in exactly one place."""

import errno
import itertools
import os
from pathlib import Path

import pytest

from pbsreset.toolkit.onhost import logs

CONTENT = {"a_logs/day 1": b"one\n\xff\n", "a_logs/deep/day2": b"two\n", "b_logs/day 1": b"three\n"}


@pytest.fixture
def home(tmp_path):
    for name, content in {**CONTENT, "config": b""}.items():
        (tmp_path / "home" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "home" / name).write_bytes(content)
    return tmp_path / "home"


@pytest.fixture(params=["same file system", "another file system"])
def root(request, tmp_path, monkeypatch):
    rename = os.rename

    def within_one_file_system(source, target):
        if not target.startswith(f"{tmp_path}/home/"):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        rename(source, target)

    if request.param == "another file system":
        monkeypatch.setattr(os, "rename", within_one_file_system)
    return tmp_path / "archives"


def move(home, archive):
    return logs.move_to_archive(
        logs.files_under(str(home), ["a_logs", "b_logs"]), str(archive), "h"
    )


def files(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in found}


def test_files_keep_their_names_bytes_modes_and_times(home, root):
    (home / "b_logs/day 1").chmod(0o640)
    os.utime(home / "b_logs/day 1", (1000, 1000))
    assert move(home, root / "A") == {name: len(content) for name, content in CONTENT.items()}
    assert files(root / "A/h") == CONTENT and files(home) == {"config": b""}
    status = (root / "A/h/b_logs/day 1").stat()
    assert (status.st_mode & 0o777, status.st_mtime) == (0o640, 1000)
    assert (root / "A").stat().st_mode & 0o077 == 0


def test_a_link_is_moved_and_its_target_left_alone(home, root, tmp_path):
    (tmp_path / "outside").write_text("kept")
    (home / "a_logs/link").symlink_to(tmp_path / "outside")
    move(home, root / "A")
    assert (root / "A/h/a_logs/link").readlink() == tmp_path / "outside"
    assert (tmp_path / "outside").read_text() == "kept"


@pytest.mark.parametrize("survives", [True, False], ids=["disk full", "killed"])
def test_after_an_interruption_anywhere_the_next_move_completes_it(home, root, survives):
    def interrupted_at(moment):
        calls = itertools.count()

        def failing(function):
            def call(*arguments, **options):
                if next(calls) == moment:
                    if survives:
                        raise OSError(errno.ENOSPC, "No space left on device")
                    os._exit(1)
                return function(*arguments, **options)

            return call

        if not (child := os.fork()):
            try:
                for name in ("rename", "unlink", "sendfile", "fsync", "lchown", "mkdir"):
                    setattr(os, name, failing(getattr(os, name)))
                move(home, root / f"{moment}-first")
                os._exit(0 if next(calls) <= moment else 1)
            finally:
                os._exit(1)
        return os.waitpid(child, 0)[1] != 0

    for moment in itertools.count():
        for name, content in CONTENT.items():
            (home / name).write_bytes(content)
        if not interrupted_at(moment):
            break
        # A restarted daemon writes on, in the old file or in a new one.
        with open(home / "a_logs/day 1", "ab") as log:
            log.write(b"later\n")
        move(home, root / f"{moment}-second")
        kept = [text for name, text in files(root).items() if name.startswith(f"{moment}-")]
        assert sorted(b"".join(kept).split()) == [b"later", b"one", b"three", b"two", b"\xff"]
        assert files(home) == {"config": b""}
    assert moment > len(CONTENT)


def test_only_files_on_another_file_system_need_room(home):
    paths = [*logs.files_under(str(home), ["a_logs", "b_logs"]), str(home / "gone")]
    assert logs.bytes_to_copy(paths, str(home)) == 0
    assert logs.bytes_to_copy(paths, "/proc") == sum(map(len, CONTENT.values()))


def test_the_last_lines_come_from_the_newest_file(tmp_path):
    Path(tmp_path, "new").write_bytes(b"x\n" * 100_000 + b"bad \xff\nend")
    Path(tmp_path, "old").write_text("old\n")
    os.utime(tmp_path / "old", (0, 0))
    assert logs.last_lines(str(tmp_path), 2) == ["bad \ufffd", "end"]
    assert logs.last_lines(str(tmp_path / "missing")) == []


def test_an_archive_behind_a_link_that_leads_nowhere_is_objected_to(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "nowhere")

    assert "cannot be written" in logs.objection([], f"{tmp_path}/link/archive")
    assert logs.objection([], f"{tmp_path}/new/archive") is None
