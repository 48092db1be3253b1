"""Where pbsreset keeps its own files, and how it writes them: versioned, private and atomic."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from pbsreset.errors import Refused
from pbsreset.toolkit.onhost import files, paths, private_tags
from pbsreset.toolkit.onhost.processes import user_name


def state_directory(home: Path) -> Path:
    """By default beside the home, where it outlives a wipe and logs get there by a rename."""
    chosen = os.environ.get("PBSRESET_STATE_DIR")
    directory = resolved(chosen or f"{home.resolve()}.pbsreset")
    # An ordinary user may look at an installation whose state is someone else's.
    for folder in (directory, directory / "baselines") if os.geteuid() == 0 else ():
        if os.path.lexists(folder):
            _check_folder(folder)
    return directory


def resolved(path: str | Path) -> Path:
    """Refuse a path that leads through another user's link."""
    try:
        return Path(paths.resolve(str(path)))
    except paths.Untrusted as refusal:
        raise Refused(str(refusal)) from None


def make_private(directory: Path) -> None:
    if not directory.parent.exists():
        make_private(directory.parent)
    with paths.made(str(directory), 0o700):
        _check_folder(directory)


def _check_folder(folder: Path) -> None:
    """Refuse one in which another user could put a link, or swap our files."""
    status = resolved(folder).stat()
    # Our own group may write: many systems give each user one, and a umask of 002.
    others = 0o002 if status.st_gid == os.getegid() else 0o022
    if not paths.is_ours(status.st_uid):
        fault = f"belongs to {user_name(status.st_uid)}"
    elif status.st_mode & others:
        fault = "can be changed by other users"
    else:
        return
    raise Refused(
        f"{folder} {fault}, so pbsreset will not keep its files there; fix its owner and mode, "
        "or name another folder in PBSRESET_STATE_DIR"
    )


def check_trusted(path: Path) -> None:
    """Refuse a file that others can change: as root, its content gets processes killed."""
    status = resolved(path).stat()
    if not paths.is_ours(status.st_uid) or status.st_mode & 0o022:
        raise Refused(f"{path} can be changed by other users; fix its owner and mode, or remove it")


def write_document(path: Path, version: int, content: dict[str, Any]) -> None:
    make_private(path.parent)
    text = json.dumps({"format": version, **content}) + "\n"
    # A private scheduler does not outlive a crash of the machine, so its files need not either.
    files.write(str(path), text.encode(), 0o600, durable=not private_tags.tag_of(str(path.parent)))


def read_document(path: Path, version: int, keys: dict[str, Any], remedy: str) -> dict[str, Any]:
    """Read a document, and require each of `keys` to hold a value of the type given for it."""
    check_trusted(path)
    try:
        with paths.reading(str(path)) as file:
            content: dict[str, Any] = json.load(file)
        found = content["format"]
    except (ValueError, KeyError, TypeError, RecursionError, paths.Untrusted) as error:
        raise Refused(f"{path} is damaged ({error}); {remedy}") from error
    if found != version:
        raise Refused(
            f"{path} has format {found!r} and this pbsreset reads {version}; upgrade, or {remedy}"
        )
    for key, kind in keys.items():
        if key not in content or not isinstance(content[key], kind):
            raise Refused(f"{path} is damaged (no valid {key!r}); {remedy}")
    return content
