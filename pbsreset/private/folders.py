"""Where private schedulers and isolated hosts keep their files, and which of them are running.

Each has a folder with a record in it. Whoever looks after the folder holds a lock on it, so a
folder that nobody has locked was abandoned.
"""

from __future__ import annotations

import json
import os
import secrets
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from pbsreset.core.enclosing import (
    BASE_VARIABLE,
    RECORD_FILE,
    RECORD_FORMAT,
    ROOTS_BASE,
    base_folder,
    read_record,
)
from pbsreset.errors import Refused
from pbsreset.storage import check_trusted
from pbsreset.toolkit import locks
from pbsreset.toolkit.onhost import private_tags


def part(name: str) -> Path:
    """Create and return the folder `running`, `templates` or `failed`.

    All users may enter it, since jobs and datastores run as other users.
    """
    for folder in (base_folder(), base_folder() / name):
        with suppress(FileExistsError):
            folder.mkdir(mode=0o755)
            folder.chmod(0o755)
        check_trusted(folder)
    return folder


class Folder:
    """One folder under `running`, locked until `remove` or `release`, or until the process ends."""

    def __init__(self, path: Path) -> None:
        """Lock the folder. Raises BlockingIOError if its lock is held already."""
        self.path = path
        self._lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        if not locks.try_lock(self._lock):
            self.release()
            raise BlockingIOError(f"{path} is in use")
        # Its owner releases the lock by removing it, and may have done so since it was opened.
        if not path.exists():
            self.release()
            raise FileNotFoundError(f"{path} has been removed")

    @classmethod
    def create(cls, scheduler: str, owner: int) -> Folder:
        running = part("running")
        # Until it is locked, a new folder would look abandoned.
        with locks.exclusive(running):
            path = running / f"{private_tags.PREFIX}{secrets.token_hex(4)}"
            path.mkdir()
            path.chmod(0o755)
            folder = cls(path)
        started = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        folder.write(scheduler=scheduler, owner=owner, started=started, ports=[], environment={})
        return folder

    def write(self, **fields: Any) -> None:
        """Add to the record, which every user may read."""
        draft = self.path / f"{RECORD_FILE}.draft"
        draft.write_text(json.dumps({**read_record(self.path), **fields, "format": RECORD_FORMAT}))
        draft.chmod(0o644)
        draft.replace(self.path / RECORD_FILE)

    def release(self) -> None:
        os.close(self._lock)

    def remove(self) -> None:
        try:
            # A job may have left folders that their owner cannot enter.
            for parent, names, _ in os.walk(self.path) if os.geteuid() else ():
                for inner in (Path(parent, name) for name in names):
                    if not inner.is_symlink():
                        inner.chmod(0o700)
            shutil.rmtree(self.path)
        finally:
            self.release()


def abandoned() -> list[Folder]:
    """Lock and take over the folders whose owners have died."""
    found = []
    running = part("running")
    with locks.exclusive(running):
        # Go by the name, since PBSRESET_PRIVATE_DIR may have had a `running` of the user's own.
        for path in sorted(running.glob(f"{private_tags.PREFIX}*")):
            with suppress(BlockingIOError, FileNotFoundError, NotADirectoryError):
                found.append(Folder(path))
    return found


def listing() -> list[dict[str, Any]]:
    """The records of this user and of root, each with its `name`, `folder` and `abandoned`."""
    found = []
    bases = {base_folder()} if os.environ.get(BASE_VARIABLE) else {base_folder(), ROOTS_BASE}
    for running in sorted(one / "running" for one in bases if (one / "running").is_dir()):
        with locks.exclusive(running):
            for path in sorted(running.iterdir()):
                with suppress(FileNotFoundError, NotADirectoryError, Refused):
                    if fields := read_record(path):
                        del fields["format"]
                        place = {"name": path.name, "folder": str(path)}
                        found.append({**place, **fields, "abandoned": _is_abandoned(path)})
    return found


def _is_abandoned(path: Path) -> bool:
    try:
        Folder(path).release()
    except BlockingIOError:
        return False
    return True
