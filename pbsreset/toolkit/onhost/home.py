"""Recognises this host's homes, finds their logs, and clears them, as their Layout describes."""

import os
from typing import Dict, List, Optional, Sequence

from pbsreset.toolkit.onhost import files, logs, paths
from pbsreset.toolkit.onhost.census import Census
from pbsreset.toolkit.onhost.layout import Home, Layout


def core_files(layout: Layout) -> List[str]:
    found = [path for home in layout.homes for path in files.matching(home.path, home.core_files)]
    return [path for path in found if os.path.isfile(path) and paths.is_trusted(path)]


def log_files(layout: Layout) -> Dict[str, str]:
    """The path of each log and core file, and its path in an archive."""
    found = {}
    for home in layout.homes:
        # Do not take all of a folder behind a link: it may be shared with other programs.
        folders = [
            one for one in files.matching(home.path, home.log_folders) if not os.path.islink(one)
        ]
        named = files.matching(home.path, [*home.log_files, *home.core_files])
        # Nor anything from where another user's link leads.
        folders = list(filter(paths.is_trusted, folders))
        named = [one for one in named if paths.is_trusted(os.path.dirname(one))]
        for path in [*logs.files_under(home.path, folders), *filter(os.path.isfile, named)]:
            found[path] = home.archive_prefix + os.path.relpath(path, home.path)
    return {**found, **layout.other_logs()}


def objection(layout: Layout, kept: Sequence[str]) -> Optional[str]:
    """Why the homes must not be replaced, if there is a reason. `kept` has to outlive them."""
    for program in layout.programs:
        if not os.access(program, os.X_OK):
            return f"{program} cannot be run"
    reasons = (_objection(home, [*kept, *layout.programs]) for home in layout.homes)
    return next(filter(None, reasons), None) or layout.objection() or Census(layout).doubt()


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
    for home in layout.homes:
        os.makedirs(home.path, mode=0o755, exist_ok=True)
        for name in home.emptied:
            files.empty(os.path.join(home.path, name))
        for path, name in logs.files_under(home.path, list(home.stripped)).items():
            if name not in home.kept:
                files.remove(path)
