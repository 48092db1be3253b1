"""Decides which files pbs_benchpress loads tests from, and reads what their text tells.

By itself it imports the current folder and then all installed tests. That takes seconds, and the
installed package `tests` then replaces the developer's own of that name.
"""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from pbsreset.ptl.arguments import Arguments

# The files and folders that pbs_benchpress has nose look into, besides packages.
_TEST_NAME = re.compile(r"^\w*Test|pbs_|^test_")
_SOURCE_FOLDERS = ("lib", "src")
_CLASS = re.compile(rb"^class\s+(\w+)", re.MULTILINE)
# A class, a function, or a wait: time.sleep(SECONDS), or PTL's expect(offset=SECONDS).
_LANDMARK = re.compile(
    rb"^class\s+(\w+)|^(?: {0,4}|\t)def\s+(\w+)|\b(?:sleep\(|offset ?= ?)(\d{1,6})\b", re.MULTILINE
)


class Sources:
    def __init__(self, arguments: Arguments, here: Path, installed: Path) -> None:
        self._arguments = arguments
        named = [(here / os.path.expanduser(one.partition(":")[0])) for one in arguments.files]
        extra = [here / one for one in [os.environ.get("PTL_TESTS_DIR", "")] if os.path.isdir(one)]
        trees = [*map(tree_around, named), _tree_for(here), *map(tree_around, extra)]
        self.tree = next(filter(None, trees), installed)
        """The folder that `import tests` is to mean."""
        # Search the current folder first, since the first class of a name wins.
        outside = [one for one in (here, *extra) if not tree_around(one)]
        self._here, self._folders = here, [one for one in (*outside, self.tree) if one.is_dir()]

    def choice(self) -> list[str]:
        """pbs_benchpress's words for the chosen tests."""
        paths = self._arguments.files or self._files_of(self._arguments.classes) or self._folders
        return [*self._arguments.choosing, "-f", ",".join(map(str, paths))]

    def everything(self) -> list[str]:
        """The words for all files. -L and its like follow a class into its subclasses."""
        return [] if self._arguments.files else ["-f", ",".join(map(str, self._folders))]

    def _files_of(self, classes: Sequence[str]) -> list[Path]:
        """The files that define these classes. None unless the text shows all of them."""
        missing, found = set(classes), []
        for folder in self._folders:
            for file in _test_files(folder, any_name=folder == self._here) if missing else ():
                with suppress(OSError):
                    if defined := missing & set(
                        map(os.fsdecode, _CLASS.findall(file.read_bytes()))
                    ):
                        missing -= defined
                        found.append(file)
        return [] if missing else found


def tree_around(path: Path) -> Path | None:
    """The copy of OpenPBS's test/tests that this file or folder is in."""
    path = path.resolve()
    return next(filter(_is_tree, (path, *path.parents)), None)


def origins(files: Iterable[str]) -> list[str]:
    """The trees that these files are in, and the files that are in none."""
    return sorted({str(tree_around(Path(file)) or file) for file in set(files)})


def written_waits(file: str, suite: str) -> Counter[str]:
    """The seconds that each method of this class waits, as far as its text shows them."""
    waits, owner, method = Counter[str](), "", ""
    with suppress(OSError):
        for new_class, new_method, seconds in _LANDMARK.findall(Path(file).read_bytes()):
            if not seconds:
                owner, method = new_class.decode() or owner, new_method.decode()
            elif owner == suite:
                waits[method] += int(seconds)
    return waits


def _tree_for(here: Path) -> Path | None:
    """The tree that the user is in, or else that of the checkout of OpenPBS that they are in."""
    nearby = [here / "tests", *(folder / "test/tests" for folder in (here, *here.parents))]
    return tree_around(here) or next(filter(_is_tree, nearby), None)


def _is_tree(folder: Path) -> bool:
    try:
        return b"PBSTestSuite" in (folder / "functional/__init__.py").read_bytes()
    except OSError:
        return False


def _test_files(folder: Path, any_name: bool = False) -> Iterator[Path]:
    """Those that nose would import. With `any_name`, then the folder's other Python files."""
    others = []
    with suppress(OSError):
        for path in sorted(folder.iterdir()):
            if path.name.startswith((".", "_")):
                continue
            is_wanted = _TEST_NAME.search(path.name)
            if path.suffix == ".py" and path.is_file():
                if is_wanted:
                    yield path
                else:
                    others.append(path)
            elif not path.is_symlink() and (
                is_wanted or path.name in _SOURCE_FOLDERS or os.path.exists(path / "__init__.py")
            ):
                yield from _test_files(path)
    yield from others if any_name else ()
