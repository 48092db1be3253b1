"""Reads a site's Slurm configuration, from an export or from a slurm.conf and its fellows."""

from __future__ import annotations

import glob
import json
import os
import posixpath
import re
import stat
from collections.abc import Mapping
from pathlib import Path

from pbsreset.plugin import Refused, hint
from pbsreset.plugin.sites import Typed
from pbsreset.schedulers.slurm import definitions
from pbsreset.schedulers.slurm.accounts import sections
from pbsreset.schedulers.slurm.definitions import Definitions, Finder, Values, bare
from pbsreset.schedulers.slurm.onhost.conf import pairs_in
from pbsreset.schedulers.slurm.private import site_keys as keys
from pbsreset.toolkit.configuration import kind_of, name_of

MAIN = "slurm.conf"
_LARGEST_MB = 16


class SiteFiles:
    """The site's files: those in an export, or else those beside a slurm.conf."""

    def __init__(self, file: Path, exported: Typed | None, here: str) -> None:
        self.is_export, self._folder = exported is not None, file.parent
        self._records: dict[str, Mapping[str, str]] = {}
        self._names = {MAIN: file.name}
        if exported is None:
            self._find: Finder = self._on_disk
            return
        prefix = f"file {here} "
        for section, record in exported.items():
            if section.startswith(prefix) and record is not None:
                self._records[section.removeprefix(prefix)] = {k.lower(): record[k] for k in record}
        self._find = definitions.among({n: r.get("content", "") for n, r in self._records.items()})
        self._names = {}
        if not self.has(MAIN):
            raise Refused(f"there is no [file {{{{host}}}} {MAIN}]; start from an export")

    def has(self, name: str) -> bool:
        return bool(self._find(self._names.get(name, name), ""))

    def lines(self, name: str) -> list[str]:
        def find(included: str, includer: str) -> Mapping[str, str]:
            if not (found := self._find(included, includer)) and "*" not in included:
                raise Refused(f"{includer} includes {included:.200}, which is not there")
            return found

        texts = self._find(self._names.get(name, name), "")
        return [line for path in texts for line in definitions.inlined(path, texts[path], find)]

    def plugstack(self) -> list[str]:
        texts = self._find("plugstack.conf", "")
        return [line for one in texts for line in definitions.inlined(one, texts[one], self._find)]

    def record(self, name: str, owner: str) -> Values:
        """If not every user may read the site's file, only the private Slurm's owner reads this."""
        ((path, text),) = self._find(name, "").items()
        if self.is_export:
            is_public = self._records[path].get("mode", "0644")[-1:] in "4567"
        else:
            real = (self._folder / path).resolve()
            is_public = bool(real.stat().st_mode & stat.S_IROTH)
            is_public &= all(one.stat().st_mode & stat.S_IXOTH for one in real.parents)
        return {"content": text} | ({} if is_public else {"mode": "0600", "owner": owner})

    def _on_disk(self, name: str, includer: str) -> dict[str, str]:
        for place in definitions.places_of(name, includer):
            pattern = glob.escape(str(self._folder / place)).replace("[*]", "*")
            if paths := sorted(filter(os.path.isfile, glob.glob(pattern))):
                return {posixpath.relpath(path, self._folder): _text(Path(path)) for path in paths}
        return {}


def _text(file: Path) -> str:
    try:
        with file.open("rb") as opened:
            content = opened.read((_LARGEST_MB << 20) + 1)
        if len(content) > _LARGEST_MB << 20:
            raise Refused(f"{file} is over {_LARGEST_MB} MB")
        return content.decode(json.detect_encoding(content), "surrogateescape")
    except OSError as error:
        raise Refused(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise Refused(f"{file} is no text") from None


def checked(lines: list[str]) -> list[str]:
    if not any(map(bare, lines)):
        raise Refused("it has no setting")
    for line in filter(None, map(bare, lines)):
        named = {key for key, _ in pairs_in(line)}
        # What is left out may be a template's placeholder, and may be a password.
        if named and named <= keys.MACHINE.keys() | keys.PROGRAMS.keys():
            continue
        if re.sub(r'\b\w+\s*=\s*("[^"]*"|\S*)', "", line).strip():
            raise Refused(f"{line!r:.120} is not KEY=VALUE")
    return lines


def fold_in(exported: Typed, site: Definitions) -> None:
    """Write into the definitions what scontrol had changed, or what was typed into an export."""
    for section, typed in exported.items():
        kind, name = kind_of(section), name_of(section)
        values = {key.lower(): value for key, value in (typed or {}).items()}
        if kind == "controller":
            site.settings |= {key: values[key] for key in values if key in keys.KEPT}
        elif kind in ("node", "partition") and typed is None:
            (site.nodes if kind == "node" else site.partitions).pop(name, None)
        elif kind == "node":
            if "availablefeatures" in values:
                values["features"] = values["availablefeatures"]
            site.nodes[name] = site.nodes.get(name, {}) | {
                key: values[key] for key in values if key in keys.KEPT_OF_A_NODE
            }
        elif kind == "partition":
            values |= dict(pairs_in(values.pop("jobdefaults", "").replace(",", " ")))
            values = {key: "" if value == "NONE" else value for key, value in values.items()}
            values |= {key: "" for key in values if "memper" in key and values[key] == "UNLIMITED"}
            values.pop("nodesets", None)
            merged = site.partitions.get(name, {}) | values
            site.partitions[name] = {key: value for key, value in merged.items() if value}
        elif kind not in sections.KINDS:
            kinds = ("controller", "file", "node", "partition", *sections.KINDS)
            raise Refused(f"{kind!r:.60} is no kind of section{hint(kind, kinds)}")
