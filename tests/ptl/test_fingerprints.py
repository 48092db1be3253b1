"""What makes two shards differ, and what does not."""

import shutil
from types import SimpleNamespace

import pytest

from pbsreset.ptl import fingerprints

_MODULES = ["tests/functional/__init__.py", "tests/functional/pbs_a.py", "mine/lib/helper.py"]


def digests(top, parameters=()):
    ptl = SimpleNamespace(pbs_folders=[top / "pbs"], own_folders=[top / "ptl"])
    modules = [str(top / name) for name in (*_MODULES, "python/os.py")]
    return fingerprints.of_subject(ptl, [str(top / "mine/pbs_b.py")], modules, parameters)


def append(file, text="PBSTestSuite\n"):
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("a") as stream:
        stream.write(text)


@pytest.mark.parametrize(
    ("changed", "differing"),
    [
        ("mine/pbs_b.py", ["sources"]),
        ("mine/lib/helper.py", ["sources"]),
        ("tests/functional/__init__.py", ["sources"]),
        ("pbs/sbin/pbs_mom", ["openpbs"]),
        ("ptl/lib/pbs_testlib.py", ["ptl"]),
        ("tests/functional/pbs_not_loaded.py", []),
        ("mine/ptl-results-1/junit.xml", []),
        ("pbs/lib/__pycache__/pbs.pyc", []),
        ("pbs/lib/libpbs.a", []),
        ("python/os.py", []),
    ],
)
def test_a_copy_elsewhere_differs_only_by_what_is_tested(tmp_path, changed, differing):
    for name in (*_MODULES, "mine/pbs_b.py", "pbs/sbin/pbs_mom", "ptl/lib/pbs_testlib.py"):
        append(tmp_path / "here" / name)
    shutil.copytree(tmp_path / "here", tmp_path / "there", copy_function=shutil.copyfile)
    append(tmp_path / "there" / changed)

    here, there = digests(tmp_path / "here"), digests(tmp_path / "there")

    assert [key for key in here if here[key] != there[key]] == differing


def test_parameters_and_the_split_count(tmp_path):
    assert digests(tmp_path, ["a=1"]) != digests(tmp_path, ["a=2"])
    a, b, c = (("A", name) for name in "abc")
    assert fingerprints.of_plan([[a, b], [c]]) == fingerprints.of_plan([[b, a], [c]])
    assert fingerprints.of_plan([[a, b], [c]]) != fingerprints.of_plan([[a], [b, c]])
