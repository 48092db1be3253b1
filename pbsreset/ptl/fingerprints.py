"""Digests of what a shard has tested, by which a merge tells a folder of an earlier run.

Shards run on different machines, so a digest goes by content alone: no path, time or host counts.
"""

from __future__ import annotations

import hashlib
import sysconfig
from collections.abc import Iterable, Sequence
from pathlib import Path

from pbsreset.ptl.installation import Ptl
from pbsreset.ptl.results import Test
from pbsreset.ptl.sources import tree_around

# Static libraries may hold the time of their build, and nothing runs them.
_STATIC_LIBRARIES = (".a", ".la")


def of_plan(parts: Sequence[Iterable[Test]]) -> str:
    return _digest([sorted(part) for part in parts])


def of_subject(
    ptl: Ptl, test_files: Iterable[str], modules: Iterable[str], parameters: Sequence[str]
) -> dict[str, str]:
    """`modules` are the files of all that was imported to load the tests."""
    return {
        "sources": _of_files(_own_sources(test_files, modules)),
        "parameters": _digest(parameters),
        "openpbs": _of_files(_installed_in(ptl.pbs_folders)),
        "ptl": _of_files(_installed_in(ptl.own_folders)),
    }


def _own_sources(test_files: Iterable[str], modules: Iterable[str]) -> set[Path]:
    """The tests' files, and what they import from their tree or their folder."""
    tests = {Path(file).resolve() for file in test_files}
    folders = {file.parent for file in tests}
    # Python's own libraries may lie below the tests, as in a .venv, and differ between machines.
    libraries = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    return tests | {
        file
        for file in (Path(module).resolve() for module in modules)
        if tree_around(file)
        or (
            folders.intersection(file.parents)
            and not any(file.is_relative_to(Path(one).resolve()) for one in libraries)
        )
    }


def _installed_in(folders: Iterable[Path]) -> set[Path]:
    found = (path for folder in folders for path in folder.rglob("*"))
    return {
        path.resolve()
        for path in found
        if path.suffix not in _STATIC_LIBRARIES and "__pycache__" not in path.parts
    }


def _of_files(files: Iterable[Path]) -> str:
    contents = ((file.name, file.read_bytes()) for file in files if file.is_file())
    return _digest(sorted((name, hashlib.sha256(data).hexdigest()) for name, data in contents))


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
