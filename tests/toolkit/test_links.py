"""Root reads and writes nothing through a link, hard link or FIFO of another user's."""

import os
from pathlib import Path

import pytest

from pbsreset.toolkit.onhost import file_records, files, home, logs, paths
from pbsreset.toolkit.onhost.census import lock_holder, pid_in
from pbsreset.toolkit.onhost.layout import Home, Layout

STRANGER = 54321
SECRET = "1234 for root's eyes\n"
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can make another user's files")


@pytest.fixture
def private(tmp_path):
    """A folder of root's, which must be the same after the test."""
    folder = tmp_path / "private"
    folder.mkdir(0o700)
    for name in ("secret", "20240101"):
        (folder / name).write_text(SECRET)
        (folder / name).chmod(0o600)

    def state():
        found = {path: path.stat() for path in [folder, *folder.iterdir()]}
        return {path: (one.st_mode, one.st_uid, one.st_mtime_ns) for path, one in found.items()}

    before = state()
    yield folder
    assert state() == before


@pytest.fixture
def theirs(tmp_path):
    folder = tmp_path / "theirs"
    folder.mkdir()
    os.chown(folder, STRANGER, STRANGER)
    return folder


def their_link(link, target):
    link.symlink_to(target)
    os.lchown(link, STRANGER, STRANGER)
    return link


def through_our_link(link, target):
    link.symlink_to(their_link(link.with_name("hop"), target))


@as_root
@pytest.mark.parametrize("plant", [their_link, through_our_link, lambda at, to: os.link(to, at)])
def test_a_planted_file_is_not_read_and_a_baseline_replaces_it(private, theirs, plant):
    file = theirs / "holidays"
    file.write_text("YEAR 2024\n")
    saved = file_records.read({"": str(file)})[""]
    file.unlink()
    plant(file, private / "secret")

    found = file_records.read({"": str(file)})[""]
    assert found != saved and "eyes" not in str(found)
    assert (logs.last_lines(str(theirs)), pid_in(str(file))) == ([], None)
    with pytest.raises(paths.Untrusted, match=r"holidays|hop"):
        files.text(str(file))

    file_records.write(str(file), saved)
    assert file_records.read({"": str(file)})[""] == saved


@as_root
def test_nothing_is_done_in_a_folder_behind_their_link(private, theirs):
    link = their_link(theirs / "folder", private)
    record = {"mode": "0666", "owner": f"{STRANGER}:0", "content": ""}
    for attempt in (
        lambda: files.write(f"{link}/secret", b"", 0o666),
        lambda: files.remove(f"{link}/secret"),
        lambda: files.empty(str(link)),
        lambda: file_records.write(f"{link}/new/file", record),
        lambda: logs.move_to_archive({f"{link}/secret": "log"}, f"{theirs}/archive", "host"),
    ):
        with pytest.raises(paths.Untrusted, match="chown -h"):
            attempt()
    assert "eyes" not in str(file_records.read({"": f"{link}/secret"}))

    file_records.write(f"{link}/", record)
    assert link.is_dir() and not link.is_symlink()


@as_root
def test_no_log_is_taken_from_behind_their_link(private, theirs):
    their_link(theirs / "accounting", private)
    layout = Layout()
    layout.homes = [Home(str(theirs.parent), log_files=["*/accounting/2*"])]
    assert home.log_files(layout) == {}


@as_root
def test_a_link_to_their_own_file_is_followed(theirs):
    (theirs / "real").write_text("text")
    os.chown(theirs / "real", STRANGER, STRANGER)
    assert files.text(str(their_link(theirs / "link", "real"))) == "text"


def test_a_fifo_blocks_no_reader(tmp_path):
    os.mkfifo(fifo := str(tmp_path / "fifo"))
    assert file_records.read({"": fifo}) == {}
    assert (logs.last_lines(fifo), logs.last_lines(str(tmp_path))) == ([], [])
    assert (pid_in(fifo), lock_holder(fifo)) == (None, None)
    with pytest.raises(OSError, match="not a regular file"):
        files.text(fifo)


def test_a_logs_name_cannot_send_it_out_of_the_archive(tmp_path):
    name = f"x.leaving-for-{tmp_path}/outside/y"
    (log := tmp_path / "home" / name).parent.mkdir(parents=True)
    log.write_text("line")
    logs.move_to_archive({str(log): name}, f"{tmp_path}/archives/A", "host")
    assert (tmp_path / "archives/A/host" / name).read_text() == "line"
    assert not (tmp_path / "outside").exists()


def test_our_own_links_resolve_as_the_system_does(tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    for name, target in {"up": "a/b/..", "far": tmp_path / "up/b", "gone": "a/no/where"}.items():
        (tmp_path / name).symlink_to(target)
    for route in ("up", "far/..", "far/new/deeper", "gone", "gone/x", "a//b/./", "up/../far"):
        assert paths.resolve(f"{tmp_path}/{route}") == os.path.realpath(f"{tmp_path}/{route}")
    (tmp_path / "loop").symlink_to("loop")
    assert not paths.is_trusted(f"{tmp_path}/loop")


def test_a_link_in_proc_leads_where_the_kernel_says(tmp_path):
    with open(tmp_path / "file", "w+") as file:
        print("deleted", file=file, flush=True)
        (tmp_path / "file").unlink()
        (tmp_path / "file (deleted)").write_text("another")
        assert files.text(f"/proc/self/fd/{file.fileno()}") == "deleted\n"


def test_an_error_names_the_path_that_was_given(tmp_path):
    (tmp_path / "folder/inside").mkdir(parents=True)
    with pytest.raises(IsADirectoryError, match=f"{tmp_path}/folder"):
        files.write(f"{tmp_path}/folder", b"", 0o600)


@as_root
@pytest.mark.parametrize("fault", ["owner", "mode", "link", "subfolder"])
def test_a_state_directory_that_others_control_is_refused(toy, private, fault):
    state = Path(f"{toy.home}.pbsreset")
    if fault == "link":
        their_link(state, private)
    else:
        (state / "baselines").mkdir(parents=True)
        their_link(state / "events-accepted", private / "secret")
        their_link(state / "journal.json.pbsreset", private / "secret")
        state.chmod(0o1777 if fault == "mode" else 0o755)
        if fault != "mode":
            os.chown(state if fault == "owner" else state / "baselines", STRANGER, STRANGER)

    outcome = toy.run("--yes")

    assert outcome.code == 3 and str(state) in outcome.err
    assert toy.state() == (3, "on")
