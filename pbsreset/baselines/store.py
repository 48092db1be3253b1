"""Keeps each baseline as a JSON document, and beside it the cold copy that the document names."""

from __future__ import annotations

import hashlib
import json
import os
import re
import socket
import time
from pathlib import Path

from pbsreset.errors import Refused, UsageError
from pbsreset.plugin.model import Baseline, Configuration, SiteFacts
from pbsreset.plugin.scheduler import Restore, Scheduler
from pbsreset.spelling import hint
from pbsreset.storage import make_private, read_document, state_directory, write_document

DEFAULTS = "_defaults"
"""The baseline that the first wipe saves. A user's baseline cannot start with an underscore."""

_FORMAT = 1
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
_FORMAT_LINE = re.compile(rb"(?im)^\W*format\s*=")
_BYTES_SEARCHED = 1 << 16
_KEYS = {
    "saved": str,
    "host": str,
    "version": str,
    "home": str,
    "fingerprint": str,
    "other_hosts": list,
    "configuration": dict,
    "configuration_sha256": str,
    "copy": (dict, type(None)),
}
_REMEDY = "save the baseline again"


def check_copy(baseline: Baseline) -> None:
    if baseline.copy and _file_digest(baseline.copy) != baseline.copy_sha256:
        raise Refused(f"{baseline.copy} is damaged (wrong checksum); {_REMEDY}")


def checked_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise UsageError(
            f"{name!r} is not a baseline name: use up to 100 letters, digits, '.', '_' and '-', "
            "starting with a letter or digit"
        )
    return name


class Baselines:
    def __init__(self, site: SiteFacts) -> None:
        self._site = site
        self._directory = state_directory(site.home) / "baselines"

    def names(self) -> list[str]:
        stems = (path.stem for path in self._directory.glob("*.json"))
        return sorted(stem for stem in stems if _NAME.fullmatch(stem))

    def save(
        self, name: str, scheduler: Scheduler | None, configuration: Configuration, hosts: list[str]
    ) -> None:
        make_private(self._directory)
        copy = self._directory / f"{name}@{time.time_ns()}.copy"
        described = None
        try:
            copy.touch(mode=0o600)
            if isinstance(scheduler, Restore) and scheduler.save_copy(copy):
                with copy.open("rb") as file:
                    os.fsync(file.fileno())
                size = copy.stat().st_size
                described = {"file": copy.name, "bytes": size, "sha256": _file_digest(copy)}
            content = {
                "saved": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
                **self._identity(),
                "fingerprint": self._site.fingerprint,
                "other_hosts": hosts,
                "configuration": configuration,
                "configuration_sha256": _digest(configuration),
                "copy": described,
            }
            write_document(self._document(name), _FORMAT, content)
        except BaseException:
            copy.unlink(missing_ok=True)
            raise
        self.drop_copies(name, keep=copy if described else None)

    def load(self, name: str) -> Baseline:
        path = self._existing(name)
        content = read_document(path, _FORMAT, _KEYS, _REMEDY)
        if _digest(content["configuration"]) != content["configuration_sha256"]:
            raise Refused(f"{path} is damaged (wrong checksum); {_REMEDY}")
        expected = self._identity()
        if name == DEFAULTS:
            expected["fingerprint"] = self._site.fingerprint
        for key, ours in expected.items():
            if content[key] != ours:
                raise Refused(
                    f"baseline {name} was made for {key} {content[key]}, not {ours}; {_REMEDY}"
                )
        described = content["copy"] or {}
        copy = self._directory / Path(str(described.get("file"))).name
        # Ignore a copy that is missing or truncated: the live routes need only the configuration.
        if not copy.is_file() or copy.stat().st_size != described.get("bytes"):
            return Baseline(name, content["configuration"], content["other_hosts"])
        return Baseline(
            name,
            content["configuration"],
            content["other_hosts"],
            copy,
            str(described.get("sha256")),
        )

    def saved_at(self, name: str) -> float:
        """The document's mtime, which is finer than `saved` and comparable with files' times."""
        return self._existing(name).stat().st_mtime

    def defaults(self, other_hosts: list[str]) -> Baseline | None:
        """The recorded defaults. Unusable ones are no error: the next wipe records them anew."""
        try:
            recorded = self.load(DEFAULTS)
        except Refused:
            return None
        return recorded if recorded.other_hosts == other_hosts else None

    def delete(self, name: str) -> None:
        self._existing(name).unlink()
        self.drop_copies(name)

    def _identity(self) -> dict[str, str]:
        homes = filter(None, (self._site.home, self._site.second_home))
        home = " and ".join(str(path.resolve()) for path in homes)
        return {"host": socket.gethostname(), "version": self._site.version, "home": home}

    def _document(self, name: str) -> Path:
        return self._directory / f"{name}.json"

    def _existing(self, name: str) -> Path:
        if not self._document(name).exists():
            saved = ", ".join(self.names()) or "none"
            advice = f"make one with: pbsreset baseline save {name}{hint(name, self.names())}"
            if Path(name).suffix[1:].isalpha() or os.path.isfile(name):
                advice = f"if it is an exported file, check its path, or import it; else {advice}"
            raise Refused(f"there is no baseline {name} (saved: {saved}); {advice}")
        return self._document(name)

    def drop_copies(self, name: str, keep: Path | None = None) -> None:
        for copy in self._directory.glob(f"{name}@*.copy"):
            if copy != keep:
                copy.unlink()


def _digest(configuration: Configuration) -> str:
    return hashlib.sha256(json.dumps(configuration, sort_keys=True).encode()).hexdigest()


def _file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 18):
            digest.update(block)
    return digest.hexdigest()


def name_or_file(baseline: str | os.PathLike[str], folder: Path = Path()) -> str | Path:
    """A valid name, or the absolute path of a file that exists. A relative one is in `folder`."""
    file = (folder / baseline).absolute()
    if isinstance(baseline, str) and "/" not in baseline and not _looks_exported(file):
        return checked_name(baseline)
    if not os.path.isfile(file):
        raise UsageError(f"there is no baseline file {folder / baseline}")
    return file


def _looks_exported(file: Path) -> bool:
    """A saved baseline may share its name with some other file, such as a script."""
    if not (os.path.isfile(file) and os.access(file, os.R_OK)):
        return False
    with file.open("rb") as content:
        return bool(file.suffix or _FORMAT_LINE.search(content.read(_BYTES_SEARCHED)))
