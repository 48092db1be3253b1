"""Records the scheduler's state at the moment when a test run dies, from outside that run.

The next run can then tell the dead run's changes from those that someone made afterwards.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from pbsreset.baselines.store import Baselines
from pbsreset.core.inspection import configurable
from pbsreset.core.installation import opened
from pbsreset.core.options import Target, request_for
from pbsreset.errors import Refused
from pbsreset.plugin.model import Configuration, SiteFacts
from pbsreset.plugin.scheduler import ListJobs
from pbsreset.storage import read_document, state_directory
from pbsreset.toolkit.locks import try_lock
from pbsreset.transport import far_end
from pbsreset.transport.channel import Channel, own_python
from pbsreset.transport.deadline import Deadline

_FORMAT = 1


class LastSeen(NamedTuple):
    """The state at the moment when a test run was killed.

    These things cannot carry a tag, so only this record shows that they were that run's.
    """

    configuration: Configuration
    reservations: Sequence[str] = ()
    triggers: int = 0


def _record_file(site: SiteFacts) -> Path:
    return state_directory(site.home) / "test-run-end.json"


@contextmanager
def watching(site: SiteFacts, baseline: str, target: Target) -> Iterator[None]:
    """Have the record made if this process dies, or if the baseline is still there at the end."""
    path = _record_file(site)
    path.unlink(missing_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as record:
        # The watcher inherits this lock, and so holds it until its record is complete.
        try_lock(record.fileno())
        watcher = Channel(own_python("pbsreset-watcher"), json, pass_fds=[record.fileno()])
        order = (__name__, _record.__name__, [record.fileno(), baseline, target])
        watcher.send((far_end.call_when_gone, order))
    try:
        yield
    finally:
        if baseline in Baselines(site).names():
            watcher.close(seconds=None)
        else:
            path.unlink(missing_ok=True)
            watcher.kill()


def last_seen(site: SiteFacts, deadline: Deadline) -> LastSeen | None:
    """As the last run left it. None if the watcher died with it, or failed."""
    path = _record_file(site)
    with suppress(FileNotFoundError, Refused), path.open("rb") as record:
        for _ in deadline.poll("the record of how the last test run ended"):
            if try_lock(record.fileno()):
                break
        content = read_document(path, _FORMAT, {"configuration": dict}, "")
        return LastSeen(**{key: content[key] for key in LastSeen._fields if key in content})
    return None


def _record(descriptor: int, baseline: str, target: Target) -> None:
    with opened(request_for(target)) as installation, configurable(installation) as scheduler:
        if baseline not in installation.baselines.names():
            # The run died while saving it. Drop the part of the cold copy that was written.
            installation.baselines.drop_copies(baseline)
            return
        installation.find_hosts()
        listed = scheduler.list_jobs() if isinstance(scheduler, ListJobs) else []
        reservations = [one.id for one in listed if one.is_reservation]
        triggers = installation.scheduler.look().triggers
        seen = LastSeen(scheduler.configuration(), reservations, triggers)
        with open(descriptor, "w", closefd=False) as record:
            json.dump({"format": _FORMAT, **seen._asdict()}, record)
