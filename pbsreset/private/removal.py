"""Removes a private scheduler, in any state. It changes the environment, so it runs in a fork."""

from __future__ import annotations

import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pbsreset.core.archive import Archive, archive_root
from pbsreset.core.enclosing import read_record
from pbsreset.core.installation import readable_errors
from pbsreset.errors import PbsResetError, Refused
from pbsreset.plugin import Mark, PrivatePlace, Rebuild, SchedulerContext
from pbsreset.plugin.model import Request
from pbsreset.private import choice, firewall, folders, starting
from pbsreset.toolkit.onhost import killing, private_tags, processes

_SECONDS = 120.0


def remove(
    folder: folders.Folder, keeper: int | None, failure: str | None = None
) -> dict[str, Any]:
    """`keeper` is the pid from which the daemons descend, if it still lives.

    With a `failure`, the logs are kept even if nobody asked. If something cannot be ended, or the
    logs cannot be kept, the folder stays for the next run to try again.
    """
    record, archive = read_record(folder.path), None
    warnings: list[str] = []
    if sshd := record.get("sshd"):
        # sshd overwrites its environment, so once a keeper has died only the record ties it to us.
        killing.kill_jobs([Mark("the private sshd", "", [], processes=[tuple(sshd)])], _SECONDS)
    if record.get("environment"):
        starting.aim_at(record)
        place = starting.place_of(folder.path, record)
        keep = record["archive_dir"] or (failure and folders.part("failed"))
        # Skip the clean-up on an isolated host, whose processes and files vanish with it, unless
        # logs must be kept. The first host collects the others' logs.
        if place.hosts and not (failure or (keep and not place.is_execution_host)):
            return {"archive": None}
        # What the plugin cannot stop is ended with the keeper's other descendants.
        with _tolerated(warnings if keeper else None):
            _stop_jobs_and_daemons(place)
        setup = choice.setup_of(record["scheduler"], SchedulerContext(Request(timeout=_SECONDS)))
        _kill_the_rest(folder.path, keeper, getattr(setup, "shared_processes", ()))
        setup.clean_up(place)
        archive = _keep_logs(Path(keep), place, failure) if keep else None
    if record.get("is_firewalled"):
        firewall.reopen_ports(record["ports"])
    folder.remove()
    return {"archive": archive and str(archive), "warnings": warnings}


@contextmanager
def _tolerated(warnings: list[str] | None) -> Iterator[None]:
    try:
        with readable_errors():
            yield
    except Refused:
        # The plugin finds no installation, so the start did not get as far as any daemon.
        pass
    except PbsResetError as error:
        if warnings is None:
            raise
        warnings.append(f"could not stop the private scheduler in the ordinary way: {error}")


def _stop_jobs_and_daemons(place: PrivatePlace) -> None:
    with starting.opened_private(place, _SECONDS) as installation:
        scheduler, jobs = installation.scheduler, installation.processes

        def kill_jobs() -> None:
            # Record the jobs' processes if possible. That may need the server, which may be down.
            with suppress(PbsResetError), installation.short_timeout():
                jobs.record()
            jobs.kill()

        kill_jobs()
        if isinstance(scheduler, Rebuild):
            scheduler.stop()
            # A job may have started between the first round and the daemons' end.
            kill_jobs()


def _kill_the_rest(folder: Path, keeper: int | None, shared: Collection[str]) -> None:
    def rest() -> list[tuple[int, int]]:
        # An orphan becomes the keeper's child, unless a reset has restarted the daemon above it.
        # Then only its tag is left to go by.
        ours = (
            one
            for one in processes.scan()
            if one.parent == keeper or private_tags.is_tagged_for(folder.name, one.pid)
        )
        others = (one for one in ours if one.pid != os.getpid() and one.name not in shared)
        return [(one.pid, one.started) for one in others]

    def none_left() -> bool:
        secret = f"{starting.HELPER_VARIABLE}={folder}"
        mark = Mark("the private scheduler", "", [secret], processes=rest())
        killing.kill_jobs([mark], _SECONDS)
        return not rest()

    processes.wait_for(none_left, _SECONDS, lambda: "the private scheduler's processes to end")


def _keep_logs(root: Path, place: PrivatePlace, failure: str | None) -> Path:
    """ROOT/NAME gets an archive of the last logs, and those that wipes have made meanwhile."""
    folder = place.folder.parent
    target = root / folder.name
    target.mkdir(parents=True, exist_ok=True)
    if failure:
        (target / "error.txt").write_text(failure + "\n", errors="backslashreplace")
    with suppress(Refused), starting.opened_private(place, _SECONDS, target) as installation:
        for earlier in archive_root(installation.site, None).glob("*"):
            shutil.move(str(earlier), target)
        if isinstance(installation.scheduler, Rebuild):
            installation.context.hosts.include(place.hosts[1:])
            archive = Archive(installation.context, installation.site)
            archive.move_in(installation.scheduler.log_files())
    _hand_over(target, read_record(folder))
    return target


def _hand_over(target: Path, record: Mapping[str, Any]) -> None:
    """Logs that root has kept for an ordinary user are that user's to read and delete."""
    if (owner := record.get("for_user")) and os.geteuid() == 0:
        for path in [*target.rglob("*"), target]:
            os.chown(path, *owner, follow_symlinks=False)
