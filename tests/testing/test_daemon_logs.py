import pytest

import pbsreset
from pbsreset.plugin.model import Request
from pbsreset.testing.daemon_logs import MOST_LINES, Bookmark

pytestmark = pytest.mark.openpbs

TODAY, TOMORROW = "server_logs/20990101", "server_logs/20990102"


@pytest.fixture
def write(lab):
    def append(name, text):
        lab.undo.callback((lab.home / name).unlink, missing_ok=True)
        with (lab.home / name).open("ab") as file:
            file.write(text)

    return append


def test_only_new_lines_across_midnight_and_no_core_file(write):
    write(TODAY, b"old\n")
    bookmark = Bookmark(Request())
    write(TODAY, b"evening \xff\n")
    write(TOMORROW, b"morning\n")
    write("server_logs/core", b"\x7fELF\0\0")
    found = bookmark.lines_since()
    assert (found[TODAY], found[TOMORROW]) == (["evening \ufffd"], ["morning"])
    assert "server_logs/core" not in found


def test_a_flood_is_cut_to_its_end(write):
    bookmark = Bookmark(Request())
    write(TODAY, b"".join(b"line %d\n" % number for number in range(100_000)))
    write(TOMORROW, b"x" * 1_000_000)
    found = bookmark.lines_since()
    assert found[TODAY] == ["...", *(f"line {n}" for n in range(100_000 - MOST_LINES, 100_000))]
    assert 0 < len(found[TOMORROW][-1]) < 50_000


def test_lines_are_followed_into_an_archive(write):
    pbsreset.save_baseline("frameworks")
    write(TODAY, b"old\n")
    bookmark = Bookmark(Request())
    write(TODAY, b"before\n")
    assert pbsreset.reset("restore", baseline="frameworks").archive
    pbsreset.delete_baseline("frameworks")
    write(TODAY, b"after, and longer than all before\n")
    found = bookmark.lines_since()
    assert found[TODAY] == ["before", "after, and longer than all before"]
    assert not [name for name in found if "config" in name]
