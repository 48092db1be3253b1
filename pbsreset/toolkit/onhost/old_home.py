"""Keeps this host's homes as they were while they are replaced, and brings them back.

The old home is a tree of hard links in HOME/.pbsreset-old-TOKEN. There it is on the same file
system even if the home is a mount point, and it takes no time or room to speak of. It gets that
name only when whole, and going back only reads it, so a kill at any moment leaves it usable.
"""

import errno
import filecmp
import json
import os
import shutil
import stat
from contextlib import suppress
from fnmatch import fnmatch
from operator import attrgetter
from typing import Callable, List, Optional, Set

from pbsreset.toolkit.onhost import disk_space, file_records, files
from pbsreset.toolkit.onhost.home import log_files
from pbsreset.toolkit.onhost.layout import Home, Layout

# In an old home: its files, and the records of the configuration files outside it.
_TREE, _OUTSIDE = "home", "outside.json"
# What link() says on a file system without hard links, or for a file that is a mount point.
_NO_LINKS = (errno.EPERM, errno.EXDEV, errno.EMLINK, errno.EOPNOTSUPP)

Choice = Callable[[str], bool]
"""Says whether a path is to be mirrored."""


def _replaced(layout: Layout) -> List[Home]:
    """With their real paths: a home may lie behind a link, but no link in it is followed."""
    homes = [home for home in layout.homes if home.emptied or home.stripped or home.set_aside]
    return [home._replace(path=os.path.realpath(home.path)) for home in homes]


def _place(home: Home, token: str) -> str:
    return os.path.join(home.path, files.OLD_HOME + token)


def keep(layout: Layout, token: str) -> Optional[bool]:
    """Say whether there was room for it, or None if there is no home. No daemon may run."""
    drop(layout)
    # Clear the jobs' files first: they are not worth keeping, and may be what fills the disk.
    layout.discard_jobs()
    homes = [home for home in _replaced(layout) if os.path.isdir(home.path)]
    if not homes:
        return None
    if not all(map(disk_space.has_room_for_two, homes)):
        return False
    # Leave out the logs, which go to the archive.
    logs = set(map(_in_real_folder, log_files(layout)))
    linked = tuple(os.path.join(home.path, "") for home in homes if not home.own_names)
    outside = [
        path
        for path in layout.changed_files()
        if _in_real_folder(path) in logs or not os.path.realpath(path).startswith(linked)
    ]
    found = file_records.read({path: path for path in outside})
    records = json.dumps({path: found.get(path) for path in outside}).encode()
    for home in homes:
        draft = _place(home, token + ".draft")
        os.mkdir(draft, 0o700)
        in_scope = _scope(home, home.path)
        _mirror(home.path, f"{draft}/{_TREE}", _without(logs, in_scope), _mounts(home))
        files.write(f"{draft}/{_OUTSIDE}", records, 0o600)
        os.rename(draft, _place(home, token))
    # Give the configuration files in the home inodes of their own. One that outlives the wipe would
    # otherwise look changed, and so unread by its daemon, once the old home's link to it has gone.
    inside = {path: path for path in layout.changed_files() if path not in outside}
    for path, record in file_records.read(inside).items():
        if "link" not in record:
            file_records.write(path, record)
    return True


def bring_back(layout: Layout, token: str) -> bool:
    """Say whether there was a home to bring back. No daemon may run, and no log be left."""
    kept = [home for home in _replaced(layout) if _is_ours(f"{_place(home, token)}/{_OUTSIDE}")]
    for home in kept:
        place = _place(home, token)
        records = json.loads(files.text(f"{place}/{_OUTSIDE}"))
        tree = f"{place}/{_TREE}"
        _mirror(tree, home.path, _scope(home, tree), _mounts(home))
        present = file_records.read({path: path for path in records})
        for path in sorted(records):
            if records[path] != present.get(path):
                file_records.write(path, records[path])
    return bool(kept)


def drop(layout: Layout) -> None:
    for home in _replaced(layout):
        olds = filter(files.is_old_home, files.names(home.path))
        files.remove(*(os.path.join(home.path, name) for name in olds))


def _is_ours(path: str) -> bool:
    """Whether we own the path, and it is no link.

    A home may belong to a service account, which could put something else in this place.
    """
    status = _status(path)
    return bool(status and status.st_uid == os.geteuid() and not stat.S_ISLNK(status.st_mode))


def _in_real_folder(path: str) -> str:
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))


def _without(paths: Set[str], chosen: Choice) -> Choice:
    return lambda path: path not in paths and chosen(path)


def _scope(home: Home, top: str) -> Choice:
    """All under `top`, but of a folder that others share only the scheduler's own names."""

    def chosen(path: str) -> bool:
        folder, name = os.path.split(path)
        return folder != top or any(fnmatch(name, own) for own in home.own_names or ["*"])

    return chosen


def _mounts(home: Home) -> Set[str]:
    return set(filter(os.path.isdir, files.mount_points_under(home.path)))


def _names(folder: str) -> List[str]:
    names = files.names(folder)
    return [name for name in names if name != "lost+found" and not files.is_old_home(name)]


def _mirror(source: str, target: str, chosen: Choice, mounts: Set[str]) -> None:
    """Make `target` the same as `source`, with hard links. What is the same already stays."""
    if source in mounts or target in mounts:
        return
    wanted, present = _status(source), _status(target)
    if wanted is None:
        files.remove(target)
    elif not stat.S_ISDIR(wanted.st_mode):
        if not (present and _is_same(source, target, wanted, present)):
            _link(source, target, wanted, exists=bool(present))
    else:
        if not (present and stat.S_ISDIR(present.st_mode)):
            files.remove(target)
            os.mkdir(target, 0o700)
        for name in {*_names(source), *_names(target)}:
            if chosen(f"{source}/{name}"):
                _mirror(f"{source}/{name}", f"{target}/{name}", chosen, mounts)
        _copy_attributes(source, target, wanted)


def _is_same(source: str, target: str, wanted: os.stat_result, present: os.stat_result) -> bool:
    """Whether `target` is a hard link to `source`, or an equal copy.

    A copy counts since a file that could not be linked, such as a mount, may not be removable.
    """
    facts = attrgetter("st_mode", "st_uid", "st_gid", "st_mtime_ns")
    may_be_copy = stat.S_ISREG(wanted.st_mode) and facts(wanted) == facts(present)
    return os.path.samestat(wanted, present) or (may_be_copy and filecmp.cmp(source, target, False))


def _status(path: str) -> Optional[os.stat_result]:
    with suppress(FileNotFoundError):
        return os.lstat(path)
    return None


def _link(source: str, target: str, status: os.stat_result, exists: bool) -> None:
    if exists:
        files.remove(target)
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
            shutil.copyfile(source, target, follow_symlinks=False)
            _copy_attributes(source, target, status)


def _copy_attributes(source: str, target: str, status: os.stat_result) -> None:
    os.chown(target, status.st_uid, status.st_gid, follow_symlinks=False)
    shutil.copystat(source, target, follow_symlinks=False)
