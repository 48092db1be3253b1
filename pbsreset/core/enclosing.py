"""Finds the private scheduler below which this process runs, and aims a call at it.

The environment is not enough for that: tox, sudo and many tests drop it. A call that lost its
way would reset the machine's own scheduler.
"""

from __future__ import annotations

import filecmp
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pbsreset.core.registry import SCHEDULER_VARIABLE
from pbsreset.errors import Refused
from pbsreset.plugin.model import ISOLATION_MARKER, Request, SiteFacts
from pbsreset.storage import read_document
from pbsreset.toolkit.onhost import files, private_tags, processes

BASE_VARIABLE = "PBSRESET_PRIVATE_DIR"
FOLDER_VARIABLE = "PBSRESET_PRIVATE"
"""Tells the user's command the `site` folder of its private scheduler."""
# Some schedulers reject a home below a folder that others can write to, such as /tmp.
ROOTS_BASE = Path("/var/spool/pbsreset")
RECORD_FILE, RECORD_FORMAT = "private.json", 1
COMMANDS_FOLDER = "commands"
"""In a private scheduler's folder, and first on the PATH of what runs below it."""
_RECORD_KEYS = {"scheduler": str, "owner": int, "started": str, "ports": list, "environment": dict}


def base_folder() -> Path:
    """Where this user's private schedulers keep their files."""
    default = ROOTS_BASE if os.geteuid() == 0 else f"/var/tmp/pbsreset-{os.geteuid()}"
    return Path(os.environ.get(BASE_VARIABLE) or default).resolve()


def read_record(folder: Path) -> dict[str, Any]:
    """Empty if the folder is being made or removed."""
    try:
        return read_document(folder / RECORD_FILE, RECORD_FORMAT, _RECORD_KEYS, f"delete {folder}")
    except FileNotFoundError:
        return {}


def client_variables(record: Mapping[str, Any]) -> dict[str, str]:
    """Those that lead the scheduler's own commands to it."""
    return {
        name: value
        for name, value in record["environment"].items()
        if name != "PATH" and not name.startswith("PBSRESET_")
    }


def aimed_environment(record: Mapping[str, Any], environment: Mapping[str, str]) -> dict[str, str]:
    """The environment, pointed at this private scheduler and at no other."""
    prefixes = tuple(name for name in record["dropped"] if name.endswith("_"))
    kept = {
        name: value
        for name, value in environment.items()
        if name not in record["dropped"] and not name.startswith(prefixes)
    }
    return {**kept, **record["environment"]}


def switch_environment(wanted: Mapping[str, str]) -> Callable[[], None]:
    """Set `os.environ` to `wanted`. Returns a function that undoes just these changes."""

    def assign(values: Mapping[str, str]) -> None:
        for name in changed:
            if name in values:
                os.environ[name] = values[name]
            else:
                os.environ.pop(name, None)

    earlier = dict(os.environ)
    changed = [name for name in {*earlier, *wanted} if earlier.get(name) != wanted.get(name)]
    assign(wanted)
    return lambda: assign(earlier)


@dataclass(frozen=True)
class Enclosing:
    """The private scheduler below which this process runs."""

    name: str
    record: Mapping[str, Any]
    """Empty if it has ended, or is another user's."""

    def check(self, site: SiteFacts, request: Request) -> None:
        if site.is_private or request.server is not None:
            return
        where = f"server {site.server} with home {site.home}"
        if self.record:
            names = " and ".join(client_variables(self.record))
            cause = f"the environment leads to {where}, which is not the private scheduler"
            remedy = f"leave {names} as pbsreset set it"
        else:
            cause = (
                f"this runs below {self.name}, which has ended or is another user's, "
                f"and {where} is not the private scheduler"
            )
            remedy = "run it as the owner of a private scheduler"
        raise Refused(f"{cause}; {remedy}, or if you mean that server, add --server {site.server}")

    def environment(self) -> Mapping[str, str]:
        """This process's environment, with the private scheduler's variables put back.

        An environment that points at another server is returned unchanged.
        """
        if not self.record:
            return os.environ
        variables = {SCHEDULER_VARIABLE: self.record["scheduler"], **client_variables(self.record)}
        present = [os.environ.get(name) for name in variables]
        if present == list(variables.values()) or not all(
            not value or value == ours or self._is_mounted_over(value)
            for value, ours in zip(present, variables.values())
        ):
            return os.environ
        # The start dropped pbsreset's own variables, so one that is here now was set on purpose.
        own = {name: value for name, value in os.environ.items() if name.startswith("PBSRESET_")}
        return {**own, **aimed_environment(self.record, os.environ)}

    def _is_mounted_over(self, path: str) -> bool:
        """Whether the private scheduler's file is mounted over this standard path, or inside it."""
        for standard, ours in self.record.get("standard_files", {}).items():
            with suppress(OSError):
                if Path(standard).is_relative_to(path) and filecmp.cmp(standard, ours):
                    return True
        return False


@contextmanager
def aimed(scheduler: str | None) -> Iterator[Enclosing | None]:
    """Within the block, the environment leads to the enclosing private scheduler.

    Gives None if there is none, or if the caller has named another kind of scheduler.
    """
    found = _find()
    named = scheduler or os.environ.get(SCHEDULER_VARIABLE)
    if found is None or (named and named != found.record.get("scheduler", named)):
        yield None
        return
    undo = switch_environment(found.environment())
    try:
        yield found
    finally:
        undo()


def _find() -> Enclosing | None:
    """Private schedulers can be nested, so the first clue decides, even if its folder has gone."""
    is_isolated = os.path.exists(ISOLATION_MARKER)
    for name, places in _clues():
        record = _first_record(places)
        # On an isolated host, skip a clue with no record: it was inherited from a private scheduler
        # on the outer machine, which is out of reach.
        if record or not is_isolated:
            return Enclosing(name, record)
    return None


def _first_record(folders: Iterable[Path]) -> dict[str, Any]:
    for folder in folders:
        with suppress(OSError, Refused):
            if (record := read_record(folder)).get("environment"):
                return record
    return {}


def _clues() -> Iterator[tuple[str, list[Path]]]:
    """The name of a private scheduler's folder, and the places where that may be."""
    paths = [os.environ.get(FOLDER_VARIABLE, "")]
    paths += [one for one in os.get_exec_path() if os.path.basename(one) == COMMANDS_FOLDER]
    for folder in (Path(path).parent for path in paths):
        if private_tags.tag_of(folder.name):
            yield folder.name, [folder]
    # Look at the ancestors too, since sudo and su put a tag back to the default.
    lineage = list(_lineage())
    for name in filter(None, map(private_tags.folder_name_on, lineage)):
        environments = map(processes.raw_environment, lineage)
        chosen = [processes.variable(one, BASE_VARIABLE) for one in environments]
        bases = [base_folder(), *(Path(one) for one in chosen if one), ROOTS_BASE]
        yield name, [base / "running" / name for base in bases]
    if own := files.text(ISOLATION_MARKER):
        yield os.path.basename(own), [Path(own)]


def _lineage() -> Iterator[int]:
    process = processes.read(os.getpid())
    while process:
        yield process.pid
        process = processes.read(process.parent)
