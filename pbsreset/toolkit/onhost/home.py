"""Sorts the files of this host's homes into logs, the site's and the scheduler's, and clears them.

Clearing removes only what the Layout shows to be the scheduler's. A site's scripts and notes, and
output that could not be delivered, cannot be made again, and so stay.
"""

import os
import re
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Dict, Iterator, List, Optional, Sequence, Set

from pbsreset.toolkit.onhost import files, logs, paths
from pbsreset.toolkit.onhost.census import Census
from pbsreset.toolkit.onhost.layout import Home, Layout

# The kernel writes core or core.PID, OpenPBS's init script renames them to core_0001, and HTCondor
# asks for core.DAEMON.PID.
_CORE_NAME = re.compile(r"core([._-]\d+|[.-][\w-]+([.-]\d+)+)?(\.leaving-for-.*)?")
# The magic number of an ELF file, and 16 bytes in, the type ET_CORE in either byte order.
_CORE_HEADER = re.compile(rb"\x7fELF.{12}(\x04\0|\0\x04)", re.DOTALL)


def is_core_dump(path: str) -> bool:
    """By its usual name, or else by its header: a site's core_binding.sh is none."""
    if _CORE_NAME.fullmatch(os.path.basename(path)):
        return os.path.isfile(path)
    with suppress(OSError), paths.reading(path) as file:
        return bool(_CORE_HEADER.match(file.read(18)))
    return False


def core_files(layout: Layout) -> List[str]:
    found = [path for home in layout.homes for path in files.matching(home.path, home.core_files)]
    return [path for path in found if paths.is_trusted(path) and is_core_dump(path)]


def log_files(layout: Layout) -> Dict[str, str]:
    """The path of each log and core file, and its path in an archive."""
    found = {}
    for home in layout.homes:
        # Do not take all of a folder behind a link: it may be shared with other programs.
        folders = [
            one for one in files.matching(home.path, home.log_folders) if not os.path.islink(one)
        ]
        named = files.matching(home.path, home.log_files)
        named += filter(is_core_dump, files.matching(home.path, home.core_files))
        # Nor anything from where another user's link leads.
        folders = list(filter(paths.is_trusted, folders))
        named = [one for one in named if paths.is_trusted(os.path.dirname(one))]
        for path in [*logs.files_under(home.path, folders), *filter(os.path.isfile, named)]:
            found[path] = _archive_name(home, path)
    return {**found, **layout.other_logs()}


def settings_files(layout: Layout) -> Dict[str, str]:
    """The path of each configuration file that a wipe replaces, and its path in an archive."""
    return {
        path: _archive_name(home, path)
        for home in layout.homes
        for path in files.matching(home.path, home.settings)
        if os.path.isfile(path) and paths.is_trusted(os.path.dirname(path))
    }


def site_files(layout: Layout) -> Dict[str, str]:
    """The path of each file that the scheduler cannot make again, and its path in an archive."""
    archived_anyway = set(map(os.path.normpath, log_files(layout)))
    return {
        path: _archive_name(home, path)
        for home in layout.homes
        for entry in site_entries(home)
        for path in _files_at(entry)
        if path not in archived_anyway
    }


def site_entries(home: Home) -> Iterator[str]:
    """The site's files and folders that lie directly in the folders that the scheduler shares."""
    output = set(map(os.path.normpath, files.matching(home.path, home.job_output)))
    for pattern, schedulers_names in home.shared_folders:
        for folder in map(os.path.normpath, files.matching(home.path, [pattern])):
            # Clearing removes a link to a folder, and never looks behind it.
            if pattern and os.path.realpath(folder) != os.path.join(
                os.path.realpath(home.path), os.path.relpath(folder, home.path)
            ):
                continue
            for name in files.names(folder):
                path = os.path.join(folder, name)
                spellings = [name, name + "/"] if os.path.isdir(path) else [name]
                is_known = any(fnmatchcase(a, b) for a in spellings for b in schedulers_names)
                is_being_written = path in output and home.holds_job_of(path)
                if not (is_known or is_being_written or files.is_old_home(name)):
                    yield path


def _files_at(path: str) -> Iterator[str]:
    """The file or link itself, or all of those in the folder."""
    if os.path.islink(path) or not os.path.isdir(path):
        yield path
    else:
        for name in files.names(path):
            yield from _files_at(os.path.join(path, name))


def _archive_name(home: Home, path: str) -> str:
    return home.archive_prefix + os.path.relpath(path, home.path)


def objection(layout: Layout, kept: Sequence[str]) -> Optional[str]:
    """Why the homes must not be replaced, if there is a reason. `kept` has to outlive them."""
    for program in layout.programs:
        if not os.access(program, os.X_OK):
            return f"{program} cannot be run"
    reasons = (_objection(home, [*kept, *layout.programs]) for home in layout.homes)
    return (
        next(filter(None, reasons), None)
        or layout.objection()
        or Census(layout).unidentified_process()
    )


def _objection(home: Home, kept: List[str]) -> Optional[str]:
    if os.path.exists(home.path) and not os.path.isdir(home.path):
        return f"{home.path} is not a folder"
    names = set(files.names(home.path)) - {"lost+found"}
    # One that holds an old home was recognised before a reset began to replace it.
    is_known = any(map(files.is_old_home, names)) or all(names & set(one) for one in home.landmarks)
    if (names or not home.can_be_made) and not is_known:
        needs = ", and ".join(" or ".join(group) for group in home.landmarks)
        return f"{home.path} is not recognisably the scheduler's home: it needs {needs}"
    for name in [*home.emptied, *home.stripped]:
        folder = os.path.join(home.path, name).rstrip("/")
        if name and os.path.islink(folder):
            return f"{folder} is a link, and what it leads to may not be the scheduler's alone"
        for point in files.mount_points_under(folder):
            return f"a file system is mounted at {point}, inside {home.path}; unmount it first"
    return files.would_be_lost(kept, home.path)


def clear(layout: Layout) -> None:
    """Remove the jobs' files and the configuration. No daemon may run, and no log be left."""
    if log_files(layout):
        raise OSError(f"will not empty {layout.homes[0].path}: it still holds logs")
    layout.discard_jobs()
    spared = set(site_files(layout))
    holding_spared = {str(folder) for path in spared for folder in Path(path).parents}
    for home in layout.homes:
        os.makedirs(home.path, mode=0o755, exist_ok=True)
        for name in home.emptied:
            _empty(os.path.normpath(os.path.join(home.path, name)), spared, holding_spared)
        for path, name in logs.files_under(home.path, list(home.stripped)).items():
            if name not in home.kept and os.path.normpath(path) not in spared:
                files.remove(path)


def _empty(folder: str, spared: Set[str], holding_spared: Set[str]) -> None:
    if folder not in holding_spared:
        files.empty(folder)
        return
    for name in files.names(folder):
        path = os.path.join(folder, name)
        if path in holding_spared:
            _empty(path, spared, holding_spared)
        elif path not in spared and not files.is_old_home(name):
            files.remove(path)
