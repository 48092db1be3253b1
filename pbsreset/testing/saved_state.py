"""The baselines that a test session keeps. With sudo, this runs as root."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from pbsreset.baselines import differences
from pbsreset.baselines.differences import Difference
from pbsreset.core import inspection
from pbsreset.core.inspection import configurable
from pbsreset.core.installation import opened
from pbsreset.core.journal import Journal
from pbsreset.errors import Refused
from pbsreset.plugin.model import Configuration, Request
from pbsreset.testing import job_lines, watcher
from pbsreset.testing.config import SessionConfig

_PREFIX = "test-run-"
BEGINNING = f"{_PREFIX}0"
"""Holds the configuration that a run began with. It outlives a run that does not end clean.

Those named BEGINNING.SOMETHING are temporary: their session deletes them, or else the next.
"""


def tidy_up(request: Request) -> list[str]:
    """Delete the temporary baselines of killed runs, and return the names of their beginnings."""
    with opened(request) as installation, configurable(installation):
        for name in installation.baselines.names():
            if name.startswith(f"{BEGINNING}."):
                installation.baselines.delete(name)
        return [name for name in installation.baselines.names() if name.startswith(_PREFIX)]


def needs_repair(request: Request) -> bool:
    """Whether the server is down, or a reset was cut off and may have left scheduling off."""
    with opened(request) as installation:
        return Journal.exists(installation.site.home) or not installation.workload_if_known()


def obstacle(request: Request) -> str | None:
    """Why this installation can have no baseline, although its scheduler has them."""
    with opened(request) as installation, configurable(installation) as scheduler:
        try:
            scheduler.configuration()
        except Refused as refusal:
            return str(refusal)
    return None


def configuration(request: Request) -> Configuration:
    with opened(request) as installation, configurable(installation) as scheduler:
        installation.find_hosts()
        return scheduler.configuration()


def save(request: Request, name: str) -> None:
    with opened(request) as installation:
        inspection.save_baseline(installation, name, cold_copy=True)


def save_with_changes(
    request: Request, base_name: str, name: str, changes: Sequence[Difference]
) -> None:
    with opened(request) as installation, configurable(installation):
        base = installation.baselines.load(base_name)
        changed = differences.applied(base.configuration, changes)
        installation.baselines.save(name, None, changed, base.other_hosts)


def delete(request: Request, name: str) -> None:
    """Delete this one if it exists, and those named NAME.SOMETHING."""
    with opened(replace(request, baseline=None)) as installation, configurable(installation):
        for found in installation.baselines.names():
            if f"{found}.".startswith(f"{name}."):
                installation.baselines.delete(found)


def killed_run_left_changes(config: SessionConfig) -> bool:
    """Whether the configuration differs from BEGINNING. Refuses if others may have changed it."""
    with opened(config.request()) as installation:
        seen = watcher.last_seen(installation.site, installation.context.deadline)
        at_its_end = seen.configuration if seen else None
        with configurable(installation) as scheduler:
            try:
                saved = installation.baselines.load(BEGINNING)
            except Refused:
                return False  # It is from another host or version, so there is no way back.
            installation.find_hosts(also=saved.other_hosts)
            if not (drift := list(scheduler.drift(saved.configuration))):
                return False
            # The drift is the killed run's alone if each value is as that run left it, or as it
            # found it. A session fixture of this run may have set some back already.
            if at_its_end is not None and (
                not scheduler.drift(at_its_end)
                or differences.is_a_mix(scheduler.configuration(), at_its_end, saved.configuration)
            ):
                return True
    doubt = "may have been" if at_its_end is None else "has been"
    lines = [
        f"the last test run did not end clean, and the configuration {doubt} changed since. "
        "It differs from that run's beginning:",
        *(f"  {line}" for line in job_lines.first_few(list(map(str, drift)))),
        f"to undo that: {config.command('--baseline', BEGINNING)}",
        f"to keep it:   {config.command('baseline', 'delete', BEGINNING)}",
    ]
    raise Refused("\n".join(lines))
