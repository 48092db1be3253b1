"""The library's functions. docs/library.md describes them."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Literal
from warnings import warn

from pbsreset.baselines.store import checked_name
from pbsreset.core import archive, engine, inspection, registry
from pbsreset.core.installation import opened
from pbsreset.core.options import Target, request_for, with_end_state
from pbsreset.errors import Message, Option, Refused, UsageError
from pbsreset.plugin.scheduler import ENDINGS, EndJobs
from pbsreset.results import Report, Status
from pbsreset.spelling import hint

if TYPE_CHECKING:
    from typing_extensions import Unpack


def reset(
    strategy: str = "auto",
    preserve_state: bool | None = None,
    *,
    baseline: str | None = None,
    user: str | None = None,
    only: Literal["jobs", "reservations"] | None = None,
    threshold: int | None = None,
    kill_rate: float | None = None,
    archive_dir: str | os.PathLike[str] | None = None,
    canary: bool = False,
    dry_run: bool = False,
    confirm: Callable[[str], bool] | None = None,
    progress: Callable[[str], None] | None = None,
    **target: Unpack[Target],
) -> Report:
    """Reach an end state and verify it, or raise a PbsResetError.

    State is preserved unless `preserve_state` is False, a baseline is named, or the strategy
    cannot preserve it. `confirm` is shown what will be destroyed, and may decline.
    """
    request = request_for(
        target,
        strategy=strategy,
        baseline=baseline,
        user=user,
        only=only,
        threshold=threshold,
        kill_rate=kill_rate,
        archive_dir=None if archive_dir is None else Path(archive_dir),
        canary=canary,
        dry_run=dry_run,
    )
    return engine.reset(with_end_state(request, preserve_state), confirm, progress)


def status(**target: Unpack[Target]) -> Status:
    """What is there, and what is unhealthy. Changes nothing."""
    with opened(request_for(target)) as installation:
        return inspection.status(installation)


def wait(
    *,
    canary: bool = False,
    progress: Callable[[str], None] | None = None,
    **target: Unpack[Target],
) -> Status:
    """Block until healthy, and with `canary` until a real job has run."""
    with opened(request_for(target, canary=canary, waits=True), progress) as installation:
        return inspection.wait(installation)


def end_job(job: str | int, how: str, *, grace: float = 1.0, **target: Unpack[Target]) -> None:
    """Make a running job of a private scheduler end as if for that reason.

    `how` is timeout, node-fail, preempted or out-of-memory. A job that handles SIGTERM has
    `grace` seconds for it.
    """
    if how not in ENDINGS:
        meant = hint(str(how), ENDINGS)
        raise UsageError(f"a job can end as {', '.join(ENDINGS)}, but not {how!r:.60}{meant}")
    if not 0 <= grace < math.inf:
        raise UsageError(Message(Option("grace"), " must be 0 or more"))
    with opened(request_for(target)) as installation:
        installation.require(EndJobs)
        assert isinstance(installation.scheduler, EndJobs)
        if not installation.site.is_private:
            raise Refused("jobs can be ended so only on a private scheduler; see pbsreset private")
        with installation.locked():
            # What `sbatch --parsable` prints may be passed as it is.
            installation.scheduler.end_job(str(job).partition(";")[0].strip(), how, grace)


def strategies() -> dict[str, str]:
    """What each installed strategy destroys. A broken plugin gives a warning."""
    return {name: found.destroys for name, found in sorted(registry.strategies(warn).items())}


def save_baseline(name: str, *, cold_copy: bool = True, **target: Unpack[Target]) -> None:
    """Record the configuration, replacing any baseline of that name. Jobs are untouched.

    Without the cold copy this is much quicker, but only the live routes can return to it.
    """
    save_or_replace_baseline(name, cold_copy, **target)


def save_or_replace_baseline(name: str, cold_copy: bool = True, **target: Unpack[Target]) -> bool:
    """For the command: `save_baseline`, which also says whether it replaced one."""
    checked_name(name)
    with opened(request_for(target)) as installation:
        replaces = name in installation.baselines.names()
        inspection.save_baseline(installation, name, cold_copy)
        return replaces


def export_baseline(name: str, file: str | os.PathLike[str], **target: Unpack[Target]) -> None:
    """Write a saved baseline as a text file that suits any host.

    If it holds a text that not every user may read, only its owner may read the file.
    """
    export_and_list_secrets(name, file, **target)


def export_and_list_secrets(
    name: str, file: str | os.PathLike[str], for_private: bool = False, **target: Unpack[Target]
) -> list[str]:
    """Like `export_baseline`, and return the titles of the secret parts. Not public."""
    from pbsreset.core import baseline_files

    checked_name(name)
    with opened(request_for(target)) as installation:
        return baseline_files.export(installation, name, Path(file), for_private)


def import_baseline(name: str, file: str | os.PathLike[str], **target: Unpack[Target]) -> bool:
    """Make such a file a baseline here, and say whether it replaced one. Nothing else changes."""
    from pbsreset.core import baseline_files

    checked_name(name)
    with opened(request_for(target)) as installation:
        return baseline_files.import_(installation, name, Path(file))


def diff_baseline(name: str, **target: Unpack[Target]) -> list[str]:
    """One line for each difference from the baseline."""
    checked_name(name)
    with opened(request_for(target)) as installation:
        return list(map(str, inspection.diff_baseline(installation, name)))


def delete_baseline(name: str, **target: Unpack[Target]) -> None:
    checked_name(name)
    with opened(request_for(target)) as installation:
        inspection.require_privilege(installation)
        with installation.locked():
            installation.baselines.delete(name)


def list_baselines(**target: Unpack[Target]) -> list[str]:
    with opened(request_for(target)) as installation:
        inspection.require_privilege(installation)
        return installation.baselines.names()


def prune_archives(
    keep: int, *, archive_dir: str | os.PathLike[str] | None = None, **target: Unpack[Target]
) -> list[str]:
    """Delete all but the newest `keep` log archives on this host, and return their paths."""
    if keep < 0:
        raise UsageError("--keep must be 0 or more")
    with opened(request_for(target)) as installation, installation.locked():
        root = archive.archive_root(installation.site, Path(archive_dir) if archive_dir else None)
        if not (os.access(root, os.W_OK) or (archive_dir is None and installation.site.privileged)):
            raise Refused(f"{root} does not exist, or is not yours to prune")
        return [str(path) for path in archive.prune(root, keep)]
