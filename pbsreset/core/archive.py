"""The folder that takes what cannot be made again, such as logs, before a home is replaced."""

from __future__ import annotations

import shutil
from datetime import datetime, timezone
from pathlib import Path

from pbsreset.errors import Refused
from pbsreset.plugin.context import SchedulerContext
from pbsreset.plugin.model import SiteFacts
from pbsreset.storage import (
    make_private,
    read_document,
    resolved,
    state_directory,
    write_document,
)
from pbsreset.toolkit.onhost import logs
from pbsreset.toolkit.onhost.files import would_be_lost, write

_FORMAT = 1
_MANIFEST = "manifest.json"


def archive_root(site: SiteFacts, chosen: Path | None) -> Path:
    return resolved(chosen or state_directory(site.home) / "archives")


class Archive:
    def __init__(self, context: SchedulerContext, site: SiteFacts) -> None:
        self._context = context
        self._site = site
        self._sizes: dict[str, dict[str, int]] = {}
        self._created = datetime.now(timezone.utc)
        root = archive_root(site, context.request.archive_dir)
        self.path = root / f"{self._created:%Y%m%dT%H%M%S.%fZ}"
        self.kept = [str(root), str(state_directory(site.home))]
        """What must outlive the home."""

    def check(self, files: dict[str, dict[str, str]], with_room: bool = True) -> None:
        """Refuse while the daemons still run, if the logs could not be kept."""
        if objection := would_be_lost(self.kept, str(self._site.home)):
            raise Refused(objection)
        if not with_room:
            return
        hosts = self._context.hosts
        asked = {host: (list(files.get(host, {})), str(self.path)) for host in hosts.reachable()}
        for host, objection in hosts.each(logs.objection, asked).items():
            if objection:
                raise Refused(f"on {host}, {objection}; choose another place with --archive-dir")

    def add_configuration(self, text: str) -> None:
        self._write_manifest()
        write(str(self.path / "configuration.txt"), text.encode(errors="surrogateescape"), 0o600)

    def move_in(self, files: dict[str, dict[str, str]]) -> None:
        self._add(files, keep_originals=False)
        self._write_manifest(is_complete=not self._context.hosts.uninspected)

    def copy_in(self, files: dict[str, dict[str, str]]) -> None:
        self._add(files, keep_originals=True)

    def _add(self, files: dict[str, dict[str, str]], keep_originals: bool) -> None:
        self._write_manifest()
        arguments = {host: (files[host], str(self.path), host, keep_originals) for host in files}
        for host, sizes in self._context.hosts.each(logs.move_to_archive, arguments).items():
            self._sizes.setdefault(host, {}).update(sizes)

    def _write_manifest(self, is_complete: bool = False) -> None:
        make_private(self.path)
        content = {
            "created": self._created.isoformat(),
            "server": self._site.server,
            "version": self._site.version,
            "home": str(self._site.home),
            "host": self._context.hosts.here,
            "complete": is_complete,
            "files": self._sizes,
        }
        write_document(self.path / _MANIFEST, _FORMAT, content)


def prune(root: Path, keep: int) -> list[Path]:
    """Delete all but the newest archives. A folder without our manifest is not an archive."""
    archives = sorted(manifest.parent for manifest in root.glob(f"????????T*Z/{_MANIFEST}"))
    doomed = archives[: max(0, len(archives) - keep)]
    for archive in doomed:
        read_document(archive / _MANIFEST, _FORMAT, {"files": dict}, "delete it by hand")
    for archive in doomed:
        shutil.rmtree(archive)
    return doomed
