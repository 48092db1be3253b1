"""Which copy of a test runs."""

from pathlib import Path

import pytest

from pbsreset.ptl import arguments
from pbsreset.ptl.sources import Sources, written_waits


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


@pytest.fixture(autouse=True)
def trees(tmp_path, monkeypatch):
    monkeypatch.delenv("PTL_TESTS_DIR", raising=False)
    for tree in ("installed", "checkout/test/tests", "copy"):
        write(tmp_path / tree / "functional/__init__.py", "class TestFunctional(PBSTestSuite): ...")
        write(tmp_path / tree / "functional/pbs_a.py", "class TestA(TestFunctional): ...")
    write(tmp_path / "checkout/src/server/main.c", "")
    write(tmp_path / "loose/mine.py", "class TestMine(TestFunctional): ...")
    write(tmp_path / "edited/pbs_a.py", "class TestA(TestFunctional): ...")


def found(top, here, *words):
    """The tree that `import tests` means, and the files to load."""
    sources = Sources(arguments.parse(words), top / here, top / "installed")
    paths = [sources.tree, *sources.choice()[-1].split(",")]
    return [str(Path(path).relative_to(top)) for path in paths]


@pytest.mark.parametrize(
    ("here", "tree"),
    [
        ("checkout/test/tests/functional", "checkout/test/tests"),
        ("checkout/test", "checkout/test/tests"),
        ("checkout", "checkout/test/tests"),
        ("checkout/src/server", "checkout/test/tests"),
        ("copy", "copy"),
        ("loose", "installed"),
    ],
)
def test_a_class_comes_from_the_tree_that_the_developer_is_in(tmp_path, here, tree):
    assert found(tmp_path, here, "-t", "TestA.test_x") == [tree, f"{tree}/functional/pbs_a.py"]


def test_a_file_in_no_tree_comes_before_the_installed_tests_and_imports_them(tmp_path):
    assert found(tmp_path, "loose", "-t", "TestMine") == ["installed", "loose/mine.py"]
    assert found(tmp_path, "edited", "-t", "TestA") == ["installed", "edited/pbs_a.py"]


def test_the_waits_in_a_tests_text_add_up(tmp_path):
    write(
        tmp_path / "pbs_w.py",
        "class TestA(Base):\r\n    def test_x(self):\r\n        def inner(): time.sleep(5)\r\n"
        "        self.server.expect(JOB, wanted, offset=30, interval=2)\r\n"
        "    def test_y(self):\r\n        job.set_sleep_time(1000)\r\n"
        "class TestB(Base):\r\n    def test_y(self):\r\n        time.sleep(7)\r\n",
    )
    assert written_waits(str(tmp_path / "pbs_w.py"), "TestA") == {"test_x": 35}


def test_a_named_file_imports_its_own_tree(tmp_path):
    file = "copy/functional/pbs_a.py"
    assert found(tmp_path, "checkout", "-f", str(tmp_path / file)) == ["copy", file]
