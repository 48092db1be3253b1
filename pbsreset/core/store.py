"""Where pbsreset keeps its own files, and how it writes them: versioned, private and atomic."""

import json
import os
from pathlib import Path
from typing import Any

from pbsreset.errors import Refused
from pbsreset.toolkit.onhost import files


def state_directory(home: Path) -> Path:
    """By default beside the home, where it outlives a wipe and logs get there by a rename."""
    chosen = os.environ.get("PBSRESET_STATE_DIR")
    return Path(chosen or f"{home.resolve()}.pbsreset").resolve()


def make_private(directory: Path) -> None:
    if not directory.parent.exists():
        make_private(directory.parent)
    directory.mkdir(mode=0o700, exist_ok=True)


def check_trusted(path: Path) -> None:
    """Refuse a file that others can change: as root, its content gets processes killed."""
    status = path.stat()
    if status.st_uid not in (0, os.geteuid()) or status.st_mode & 0o022:
        raise Refused(f"{path} can be changed by other users; fix its owner and mode, or remove it")


def write_document(path: Path, version: int, content: dict[str, Any]) -> None:
    make_private(path.parent)
    text = json.dumps({"format": version, **content}) + "\n"
    files.write(str(path), text.encode(), 0o600, durable=True)


def read_document(path: Path, version: int, keys: dict[str, Any], remedy: str) -> dict[str, Any]:
    """Read a document, and require each of `keys` to hold a value of the type given for it."""
    check_trusted(path)
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        found = content["format"]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise Refused(f"{path} is damaged ({error}); {remedy}") from error
    if found != version:
        raise Refused(
            f"{path} has format {found!r} and this pbsreset reads {version}; upgrade, or {remedy}"
        )
    for key, kind in keys.items():
        if key not in content or not isinstance(content[key], kind):
            raise Refused(f"{path} is damaged (no valid {key!r}); {remedy}")
    return content
