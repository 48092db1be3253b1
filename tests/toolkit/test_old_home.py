"""The old home comes back exactly, wherever keeping it or going back was cut off."""

import os
import random
from contextlib import suppress

import pytest

from pbsreset.toolkit.onhost import disk_space, files, home, old_home
from pbsreset.toolkit.onhost.layout import Home, Layout


class Folder(Layout):
    def __init__(self, parent, **fields):
        (parent / "real").mkdir(parents=True)
        self.path, self.outside = parent / "link", parent / "outside.conf"
        self.path.symlink_to("real")
        self.outside.write_text("old")
        self.homes = [Home(str(self.path), emptied=[""], **fields)]

    def changed_files(self):
        return [str(self.outside)]

    def state(self):
        found = {"outside": self.outside.read_text()}
        for path in (path for path in self.path.rglob("*") if files.OLD_HOME not in str(path)):
            text = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_text()
            found[str(path)] = path.lstat().st_mode, text
        return found

    def replace(self, draw):
        home.clear(self)
        grow(self.path, draw)
        files.write(str(self.outside), b"new", 0o644)


def grow(folder, draw, depth=2):
    """The same few names are files, links or folders."""
    for name in draw.sample("abcd", 3):
        kind, path = draw.randrange(4 if depth else 2), folder / name
        if kind == 0:
            path.write_text(str(draw.random()))
            path.chmod(draw.choice([0o600, 0o755]))
        elif kind == 1:
            path.symlink_to(draw.choice(["nowhere", str(folder.parent / "outside.conf")]))
        else:
            path.mkdir(draw.choice([0o700, 0o755]))
            grow(path, draw, depth - 1)


class Killed(BaseException):
    pass


def cut_off(work, after):
    """As if by SIGKILL: from that change to the files on, none succeeds."""
    calls = iter(range(after))

    def guarded(function):
        def call(*arguments, **options):
            if next(calls, None) is None:
                raise Killed
            return function(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch, suppress(Killed):
        for name in ("link", "unlink", "mkdir", "rmdir", "rename", "chown", "chmod"):
            patch.setattr(os, name, guarded(getattr(os, name)))
        work()


def test_the_old_home_comes_back_whatever_was_cut_off(tmp_path):
    for seed in range(60):
        draw, layout = random.Random(seed), Folder(tmp_path / str(seed))
        grow(layout.path, draw)
        before = layout.state()
        cut_off(lambda: old_home.keep(layout, "1"), after=seed)  # noqa: B023
        assert layout.state() == before
        assert old_home.keep(layout, "2")
        layout.replace(draw)
        cut_off(lambda: old_home.bring_back(layout, "2"), after=seed)  # noqa: B023
        old_home.bring_back(layout, "2")
        old_home.drop(layout)
        assert layout.state() == before and not list(layout.path.glob(".*"))


def test_clearing_spares_the_sites_files_even_without_room_for_two_homes(tmp_path):
    shared = [("", ["data", "priv", "*_logs/"]), ("priv", ["state"])]
    layout = Folder(tmp_path, new_bytes=1 << 60, shared_folders=shared)
    sites = ["collect_logs", "priv/own", "site/deep/own"]
    for name in ("data/big", "priv/state", "old_logs/x", *sites):
        (layout.path / name).parent.mkdir(exist_ok=True, parents=True)
        (layout.path / name).write_text(name)
    assert not old_home.keep(layout, "1")
    home.clear(layout)
    assert sorted(path.read_text() for path in layout.path.rglob("*") if path.is_file()) == sites
    assert "no space for a new" in disk_space.shortage(layout)


@pytest.mark.parametrize(
    ("name", "content", "is_core"),
    [
        *((name, b"", True) for name in ("core", "core.12", "core_0001", "core.SCHEDD.7")),
        ("core-of-the-server", b"\x7fELF" + bytes(12) + b"\x04\0", True),
        ("core_affinity", b"\x7fELF" + bytes(12) + b"\x03\0", False),
        *((name, b"#!/bin/sh", False) for name in ("core_binding.sh", "core.py", "cores")),
    ],
)
def test_a_core_dump_is_known_by_its_name_or_its_header(tmp_path, name, content, is_core):
    layout = Folder(tmp_path, core_files=["core*"])
    (layout.path / name).write_bytes(content)
    assert bool(home.core_files(layout)) == bool(home.log_files(layout)) == is_core


def test_in_a_shared_folder_only_the_schedulers_names_go_back(tmp_path):
    layout = Folder(tmp_path, own_names=["state*"])
    (layout.path / "state").write_text("old"), (layout.path / "theirs").write_text("old")
    old_home.keep(layout, "1")
    for name in ("state", "state.new", "theirs", "theirs.new"):
        files.write(str(layout.path / name), b"new", 0o644)
    old_home.bring_back(layout, "1")
    found = {path.name: path.read_text() for path in layout.path.glob("[a-z]*")}
    assert found == {"state": "old", "theirs": "new", "theirs.new": "new"}


def test_only_the_plain_output_of_jobs_in_scope_is_cut(tmp_path, monkeypatch):
    layout = Folder(tmp_path, job_output=["*.OU"])
    monkeypatch.setattr(disk_space, "_free", lambda path: 0)
    for path in (layout.outside, *(layout.path / name for name in ("1.OU", "2.OU", "state"))):
        path.write_bytes(os.urandom(1 << 17))
    os.link(layout.path / "state", layout.path / "3.OU")
    (layout.path / "4.OU").symlink_to(layout.outside)
    assert disk_space.cut_output(layout, None, ["1", "3", "4"], 60) == [str(layout.path / "1.OU")]
    assert [path.name for path in layout.path.iterdir() if not path.stat().st_size] == ["1.OU"]


def test_the_output_of_a_job_that_had_finished_is_not_cut(tmp_path, monkeypatch):
    layout = Folder(tmp_path, job_output=["*/*.OU"], job_spool="spool", job_record="%s.JB")
    monkeypatch.setattr(disk_space, "_free", lambda path: 0)
    # Job 1 runs. An earlier job with its number, and job 2, have finished.
    for name in ("1.JB", "spool/1.OU", "undelivered/1.OU", "spool/2.OU"):
        (layout.path / name).parent.mkdir(exist_ok=True)
        (layout.path / name).write_bytes(os.urandom(1 << 17))
    assert disk_space.cut_output(layout, None, None, 0) == [str(layout.path / "spool/1.OU")]
