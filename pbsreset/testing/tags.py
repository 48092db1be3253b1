"""The tag that shows a job to be a test run's, and the record by which a killed run's tag is known.

A record is an empty file named TAG.NUMBER. Its run keeps it locked, and deletes it once its jobs
have gone. So a record that nobody has locked was left by a run that did not end clean.
"""

from __future__ import annotations

import os
import re
import time
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from pbsreset.core.installation import opened, readable_errors
from pbsreset.plugin.model import Job, Request, SiteFacts
from pbsreset.plugin.scheduler import TagJobs
from pbsreset.storage import make_private, state_directory
from pbsreset.toolkit import locks

_PREFIX = "pbsreset-"
ANY = _PREFIX + "([0-9a-f]{16}|canary-)"
"""A pattern for the tag of any test run, and for the name of a canary job."""
_VARIABLE = "PBSRESET_TAG"


class Tagging(NamedTuple):
    variables: dict[str, str]
    record: Path


def of_this_process() -> str:
    """This process's tag.

    All its sessions share it, since a client library may read the environment only once.
    """
    return _of_process(os.getpid())


@cache
def _of_process(_pid: int) -> str:
    return _PREFIX + os.urandom(8).hex()


def is_in(text: str, wanted: Collection[str]) -> bool:
    return any(re.search(tag, text) for tag in wanted)


def carries(job: Job, wanted: Collection[str]) -> bool:
    """Whether the job has one of these tags.

    Its name counts too, for programs that build their own requests and read no variable.
    """
    return is_in(job.tagged_with, wanted) or is_in(job.name, wanted)


@contextmanager
def recorded(
    request: Request, tag: str, environment: Mapping[str, str], keeps_by_name: bool = False
) -> Iterator[Tagging | None]:
    """Hold a record of the tag. None if jobs get no tag, since all may go or none can have one.

    Where jobs are kept by name, it takes a tag to tell that one of them is a killed run's.
    """
    with opened(request) as installation:
        scheduler, site = installation.scheduler, installation.site
        if request.own_scope:
            installation.require(TagJobs)
    if not isinstance(scheduler, TagJobs) or (
        may_remove_anything(request, site) and not keeps_by_name
    ):
        yield None
        return
    record = _folder(site) / f"{tag}.{time.time_ns()}"
    # Give it its name only once it is locked, or another run could take it for a killed run's.
    draft = record.with_name(f".{record.name}")
    with ExitStack() as exits:
        with readable_errors():
            make_private(record.parent)
            file = exits.enter_context(draft.open("xb"))
            locks.try_lock(file.fileno())
            draft.rename(record)
        # A child that a test forks would keep the lock, and so hide this process's death.
        os.register_at_fork(after_in_child=file.close)
        yield Tagging({**scheduler.tag_variables(tag, environment), _VARIABLE: tag}, record)


def may_remove_anything(request: Request, site: SiteFacts) -> bool:
    """Whether the user has named the server, or it was made for tests."""
    return not request.own_scope and (request.server is not None or site.is_private)


def left_by_killed_runs(request: Request) -> list[Path]:
    """Their records, whose stems are the tags."""
    with opened(request) as installation:
        folder = _folder(installation.site)
        if not folder.exists():
            return []
        make_private(folder)  # This refuses one in which another user could have put a record.
        records = list(folder.glob(f"{_PREFIX}*"))
        live = {record.stem for record in records if _is_held(record)}
        return [record for record in records if record.stem not in live]


def forget(records: Sequence[Path]) -> None:
    for record in records:
        record.unlink(missing_ok=True)


@contextmanager
def in_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Afterwards, a variable that the tests have set for themselves keeps its value."""
    earlier = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in earlier.items():
            if os.environ.get(name) == variables[name]:
                os.environ.pop(name)
                os.environ.update({} if value is None else {name: value})


def _is_held(record: Path) -> bool:
    with suppress(FileNotFoundError), record.open("rb") as file:
        return not locks.try_lock(file.fileno())
    # The record has gone, so its run has just ended normally, and was not killed.
    return True


def _folder(site: SiteFacts) -> Path:
    if site.privileged:
        return state_directory(site.home) / "test-run-tags"
    installation = zlib.crc32(os.fsencode(f"{site.server} {site.home}"))
    return Path(f"/tmp/pbsreset-{os.geteuid()}-tags-{installation:08x}")
